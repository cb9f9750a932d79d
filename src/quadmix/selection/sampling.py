"""Round expected copies to whole ones, by the pivotal method (Deville and Tillé, 1998) weighted by tokens.

Each step moves probability between two undecided documents until one of them is at 0 or 1. It keeps both expectations
and their sum in tokens, so a domain's tokens end within one document of their expectation. It takes one pass.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from quadmix.base.arrays import Floats
from quadmix.base.hashing import uniform

Ints = NDArray[np.int32]


def round_copies(
    expected: Floats, tokens: Ints, group: Ints, keys: NDArray[np.uint64], seed: int, purpose: str
) -> tuple[Ints, NDArray[np.int64], Floats]:
    """Whole copies; the documents left undecided, at most one per group; and their probabilities of one more copy."""
    copies = np.zeros(len(expected), np.int32)
    # Per group: the undecided document, its tokens, and how many of them are expected.
    pending = np.full(int(group.max(initial=0)) + 1, -1)
    size, mass = np.zeros((2, len(pending)))
    _pivot(expected, tokens, group, uniform(keys, seed, purpose), copies, pending, size, mass)
    left = np.flatnonzero(mass > 0)
    return copies, pending[left], mass[left] / size[left]


def draw_copies(expected: Floats, tokens: Ints, domain: Ints, keys: NDArray[np.uint64], seed: int) -> Ints:
    """Round within each domain, then across domains; the last undecided document gets an independent draw."""
    copies, left, chance = round_copies(expected, tokens, domain, keys, seed, "copies in a domain")
    extra, last, chance = round_copies(
        chance, tokens[left], np.zeros(len(left), np.int32), keys[left], seed, "copies in all"
    )
    copies[left] += extra
    copies[left[last]] += uniform(keys[left[last]], seed, "last copy") < chance
    return copies


@njit(cache=True, nogil=True)
def _pivot(
    expected: Floats,
    tokens: Ints,
    group: Ints,
    draws: Floats,
    copies: Ints,
    pending: NDArray[np.int64],
    size: Floats,
    mass: Floats,
) -> None:
    for i in range(len(expected)):
        if not tokens[i]:
            continue
        g, copies[i] = np.uint32(group[i]), int(expected[i])
        own_mass = (expected[i] - copies[i]) * tokens[i]
        if own_mass == 0:
            continue
        # The pending document's mass rises to `most` or falls to `least`, with the odds that keep its mean.
        total = mass[g] + own_mass
        most, least = min(total, size[g]), max(total - tokens[i], 0.0)
        if pending[g] >= 0 and draws[i] * (most - least) < mass[g] - least:
            if total < size[g]:
                mass[g] = total
            else:
                copies[pending[g]] += 1
                pending[g], size[g], mass[g] = i, tokens[i], total - size[g]
        elif total < tokens[i]:
            pending[g], size[g], mass[g] = i, tokens[i], total
        else:
            copies[i] += 1
            mass[g] = least
