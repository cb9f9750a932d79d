"""One step of the optimiser: under a linearised loss the domains are independent, so all try a change at once.

Each parameter has a signed step, which grows while it helps, and else turns and shrinks. A try costs one rating of
all domains, and a step makes about six more tries than there are criteria.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq

from quadmix.base.arrays import Floats
from quadmix.search.problem import Problem
from quadmix.search.space import Candidate
from quadmix.search.worth import Worth

_CURVE = ("spread", "boost", "sharpness")
_MARGIN = 2.0  # standard errors that a domain must gain for each unit by which its weights differ from the others'
_PROBE = 1.25  # a domain's next tokens are valued between its share over this and its share times this


def best_single_criterion(candidate: Candidate, worth: Worth) -> Candidate:
    """Equal weights or one criterion: the best over all domains, except where another is better beyond noise."""
    criteria = candidate.weights.shape[1]
    options = np.vstack([np.full(criteria, 1 / criteria), np.eye(criteria)])
    worths = np.array(list(map(worth.of_weights(candidate), options)))
    worths[worths.sum(1).argmax()] += _MARGIN * worth.noise
    return replace(candidate, weights=options[worths.argmax(0)])


class Steps:
    """`size` is the largest change of a log share. The other parameters run from 0 to 1, and move a quarter as far."""

    def __init__(self, problem: Problem, least: Floats) -> None:
        """No share falls below `least`, from which it can still grow."""
        self._space, self._documents, self._least = problem.space, problem.unigram.documents, least
        domains, criteria = len(least), len(problem.space.criteria)
        self._together, self._apart = np.full((criteria, 1), 0.2), np.full((criteria, domains), 0.2)
        self._curve, self._shares = np.full((len(_CURVE), domains), 0.5), np.ones(domains)

    def move_weights(self, candidate: Candidate, worth: Worth, size: float, together: bool) -> Candidate:
        """Try each criterion, in each domain or in all `together`: a small domain alone has too little evidence."""
        weights, worth_of, usual = candidate.weights, worth.of_weights(candidate), candidate.shares @ candidate.weights

        def rate(tried: Floats) -> Floats:
            if together:
                return worth_of(tried).sum(keepdims=True)
            return worth_of(tried) - _MARGIN * worth.noise * np.abs(tried - usual).sum(1)

        best = rate(weights)
        for criterion, steps in enumerate(self._together if together else self._apart):
            # The other criteria share the rest in their old ratios, or equally if they had nothing.
            others = (weights + 1e-12) * (np.arange(len(usual)) != criterion)
            moved = _moved(weights[:, criterion], steps, size)
            tried = others * ((1 - moved) / others.sum(1))[:, None]
            tried[:, criterion] = moved
            tried[tried < 1e-6] = 0
            weights = np.where(_keep_better(best, rate(tried), steps)[:, None], tried, weights)
        return replace(candidate, weights=weights)

    def move_amounts(self, candidate: Candidate, worth: Worth, size: float) -> Candidate:
        """Try each parameter of the curve, and then move the shares."""
        space = self._space
        less, more = candidate.shares / _PROBE, np.minimum(candidate.shares * _PROBE, space.supply * space.max_repeats)
        ranking = self._documents.rank_to(candidate.weights, space.rates(more))

        def rate(**changes: Floats) -> Floats:
            return worth.of(ranking, space.curves(replace(candidate, **changes)))

        best = rate()
        for name, steps in zip(_CURVE, self._curve, strict=True) if space.criteria else ():
            tried = _moved(values := getattr(candidate, name), steps, size)
            better = _keep_better(best, rate(**{name: tried}), steps)
            candidate = replace(candidate, **{name: np.where(better, tried, values)})
        marginal = (rate(shares=more) - rate(shares=less)) / np.maximum(more - less, 1e-300)
        return replace(candidate, shares=self._moved_shares(candidate.shares, marginal, size))

    def _moved_shares(self, shares: Floats, marginal: Floats, size: float) -> Floats:
        """A domain grows if its next tokens are worth more than the price at which the shares keep their sum."""
        limits, steps = self._space.limits, np.clip(np.abs(self._shares), size / 8, size)
        free = shares * (limits.low < limits.high)
        if (
            not free.any()
            or (scale := np.average(abs(marginal - free @ marginal / free.sum()), weights=free) / 2) < 1e-9
        ):
            return shares

        def moved(price: float) -> Floats:
            return np.clip(shares * np.exp(steps * np.tanh((marginal - price) / scale)), self._least, limits.high)

        ends = marginal.min() - scale, marginal.max() + scale
        if not moved(ends[0]).sum() > 1 > moved(ends[1]).sum():  # the limits leave no room
            return shares
        price = brentq(lambda price: moved(price).sum() - 1, *ends, xtol=scale * 1e-9, disp=False)
        signs = np.where(marginal > price, 1, -1)
        self._shares = signs * steps * np.where(signs * self._shares > 0, 1.3, 0.5)
        return limits.project(moved(price))


def _moved(values: Floats, steps: Floats, size: float) -> Floats:
    """`values` from 0 to 1, one step on. `steps` are first brought within `size`, and turned inwards at either end."""
    rows = values.reshape(len(steps), -1)  # one step may serve all values
    signs = np.where(rows.max(1) <= 0, 1, np.where(rows.min(1) >= 1, -1, np.sign(steps)))
    steps[:] = signs * np.clip(np.abs(steps), size / 32, size / 4)
    return np.clip(values + steps, 0, 1)


def _keep_better(best: Floats, tried: Floats, steps: Floats) -> NDArray[np.bool_]:
    """Where `tried` is worth more. Updates `best` and `steps`."""
    better = tried > best + 1e-12
    best[better] = tried[better]
    steps *= np.where(better, 1.5, -0.5)
    return better
