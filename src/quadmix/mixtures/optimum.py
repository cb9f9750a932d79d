"""The mixture with the lowest predicted loss, and how far it lies from the measured ones."""

import numpy as np

from quadmix.base.arrays import Floats
from quadmix.mixtures.law import PooledLaw
from quadmix.search.limits import ShareLimits

_MAX_STEPS = 5000
_TOLERANCE = 1e-7  # of the law's slope


def best_mixture(law: PooledLaw, task_weights: Floats, limits: ShareLimits) -> Floats:
    """Exponentiated gradient descent. The law is convex, so the minimum that it finds is the global one."""
    shares = limits.project(np.ones(len(limits.low)))
    value, gradient = law.objective(shares, task_weights)
    scale = float(task_weights @ law.slope)
    rate = 1.0
    for _ in range(_MAX_STEPS):
        # By convexity, no mixture gains more than the tangent plane does.
        if gradient @ (shares - _cheapest(gradient, limits)) <= _TOLERANCE * scale or rate < 1e-12:
            break
        exponent = (rate * (gradient @ shares - gradient) / scale).clip(-5, 5)
        trial = limits.project(np.maximum(shares, 1e-12) * np.exp(exponent))
        trial_value, trial_gradient = law.objective(trial, task_weights)
        if trial_value < value:
            shares, value, gradient, rate = trial, trial_value, trial_gradient, rate * 1.5
        else:
            rate /= 4
    return shares


def _cheapest(prices: Floats, limits: ShareLimits) -> Floats:
    """The mixture within the limits that minimises a linear cost."""
    order = np.argsort(prices)
    room = (limits.high - limits.low)[order]
    shares = limits.low.copy()
    shares[order] += np.clip(1 - limits.low.sum() - (np.cumsum(room) - room), 0, room)
    return shares


def distances(mixture: Floats, shares: Floats) -> Floats:
    """The part of its tokens that each run [N, M] would have to move to another domain to become `mixture`."""
    return np.abs(shares - mixture).sum(axis=1) / 2


def usual_distance(shares: Floats) -> float:
    """The median distance from a measured mixture to its nearest neighbour, over at most 256 of them."""
    distinct = np.unique(shares, axis=0)
    probes = distinct[:: -(-len(distinct) // 256)]
    return float(np.median([np.partition(distances(probe, distinct), 1)[1] for probe in probes]))
