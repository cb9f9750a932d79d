"""Whole copies from expected ones, by the pivotal method (Deville and Tillé, 1998) weighted by tokens.

Two undecided documents trade probability, keeping their expected tokens fixed, until one is in or out. The trade is
a fair bet, so each document keeps its probability; and a domain's tokens end within one document of their expectation.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from quadmix.base.hashing import uniform


def settle(
    expected: NDArray[np.float64],
    tokens: NDArray[np.int32],
    group: NDArray[np.int32],
    keys: NDArray[np.uint64],
    seed: int,
    purpose: str,
) -> tuple[NDArray[np.int32], NDArray[np.int64], NDArray[np.float64]]:
    """Whole copies, but for one document a group at most: also returns those, and their chances of one more."""
    groups, copies = int(group.max(initial=0)) + 1, np.zeros(len(expected), np.int32)
    # Per group: the undecided document, its tokens, and its expected tokens.
    holder, size, stake = np.full(groups, -1), np.zeros(groups), np.zeros(groups)
    _trade(expected, tokens, group, uniform(keys, seed, purpose), copies, holder, size, stake)
    left = np.flatnonzero(stake > 0)
    return copies, holder[left], stake[left] / size[left]


def draw_copies(
    expected: NDArray[np.float64],
    tokens: NDArray[np.int32],
    domain: NDArray[np.int32],
    keys: NDArray[np.uint64],
    seed: int,
) -> NDArray[np.int32]:
    """Whole copies of all: within each domain, then across domains, and a coin for the last document."""
    copies, left, chance = settle(expected, tokens, domain, keys, seed, "copies in a domain")
    extra, last, chance = settle(chance, tokens[left], np.zeros(len(left), np.int32), keys[left], seed, "copies in all")
    copies[left] += extra
    copies[left[last]] += uniform(keys[left[last]], seed, "last copy") < chance
    return copies


@njit(cache=True, nogil=True)
def _trade(
    expected: NDArray[np.float64],
    tokens: NDArray[np.int32],
    group: NDArray[np.int32],
    draws: NDArray[np.float64],
    copies: NDArray[np.int32],
    holder: NDArray[np.int64],
    size: NDArray[np.float64],
    stake: NDArray[np.float64],
) -> None:
    for i in range(len(expected)):
        if not tokens[i]:
            continue
        g, copies[i] = np.uint32(group[i]), int(expected[i])
        offered = (expected[i] - copies[i]) * tokens[i]
        if offered == 0:
            continue
        # The pot goes first to the holder, who then has `most`, or first to the newcomer, which leaves it `least`.
        pot = stake[g] + offered
        most, least = min(pot, size[g]), max(pot - tokens[i], 0.0)
        if holder[g] >= 0 and draws[i] * (most - least) < stake[g] - least:
            if pot < size[g]:
                stake[g] = pot
            else:
                copies[holder[g]] += 1
                holder[g], size[g], stake[g] = i, tokens[i], pot - size[g]
        elif pot < tokens[i]:
            holder[g], size[g], stake[g] = i, tokens[i], pot
        else:
            copies[i] += 1
            stake[g] = least
