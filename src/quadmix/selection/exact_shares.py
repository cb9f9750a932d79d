"""Meet a recipe's shares although documents are written whole.

A domain's cut at rank ω leaves it short by part of one document. Where that matters, the next best documents that fit
fill the gap, and a subset sum over the documents around the cut closes what is left.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from quadmix.base.arrays import Floats
from quadmix.recipe.recipe import Recipe

_TOLERANCE = 0.001  # of the budget, over all domains
_WINDOW = 32  # documents on each side of a cut that may be swapped


def share_gaps(recipe: Recipe, tokens: int, selected: NDArray) -> tuple[NDArray[np.int64], Floats]:
    """Per domain: the tokens that `selected` lacks, or 0 if they are too few to matter; and how few that is."""
    assert recipe.shares is not None
    gaps = np.rint(recipe.shares * tokens - selected).astype(np.int64)
    tolerances = np.maximum(_TOLERANCE * tokens * (recipe.shares + 1 / len(gaps)) / 2, 1)
    return np.where(gaps > tolerances, gaps, 0), tolerances


def near_cuts(recipe: Recipe, gaps: NDArray, ranks: Floats, domain: NDArray, tokens: NDArray) -> NDArray[np.intp]:
    """Of some of a corpus's documents, the few that `close_gaps` needs to see."""
    near = [np.empty(0, np.intp)]
    for m, inside, beyond in _around_cuts(recipe, gaps, ranks, domain):
        near += [inside[:_WINDOW], beyond[:_WINDOW], beyond[_fill(tokens[beyond], gaps[m], 0)]]
        near.append(beyond[np.argsort(tokens[beyond], kind="stable")[:_WINDOW]])
    return np.unique(np.concatenate(near))


def close_gaps(
    recipe: Recipe, gaps: NDArray, tolerances: Floats, ranks: Floats, domain: NDArray, tokens: NDArray
) -> NDArray[np.int32]:
    """Each document's change in copies: 1 for some beyond their domain's cut, −1 for some inside it, else 0."""
    changes = np.zeros(len(ranks), np.int32)
    for m, inside, beyond in _around_cuts(recipe, gaps, ranks, domain):
        filling = _fill(tokens[beyond], gaps[m], tolerances[m])
        changes[added := beyond[filling]] = 1
        others, shortest = np.delete(beyond, filling), np.argsort(np.delete(tokens[beyond], filling), kind="stable")
        movable = np.unique(
            np.concatenate([inside[:_WINDOW], added[-_WINDOW:], others[:_WINDOW], others[shortest[:_WINDOW]]])
        )
        movable = movable[np.argsort(abs(ranks[movable] - recipe.threshold[m]), kind="stable")]
        signs = np.where((ranks[movable] <= recipe.threshold[m]) | (changes[movable] > 0), -1, 1)
        left = int(gaps[m] - tokens[added].sum(dtype=np.int64))
        moved = _subset_sum((signs * tokens[movable]).tolist(), left, tolerances[m])
        changes[movable[moved]] += signs[moved]
    return changes


def _around_cuts(
    recipe: Recipe, gaps: NDArray, ranks: Floats, domain: NDArray
) -> Iterator[tuple[int, NDArray[np.intp], NDArray[np.intp]]]:
    """Each domain that has a gap, with its documents inside the cut and beyond it, both from the cut outwards."""
    order = np.flatnonzero(gaps[domain])
    order = order[np.lexsort((ranks[order], domain[order]))]
    for members in filter(len, np.split(order, np.flatnonzero(np.diff(domain[order])) + 1)):
        m = int(domain[members[0]])
        cut = np.searchsorted(ranks[members], recipe.threshold[m], side="right")
        yield m, members[:cut][::-1], members[cut:]


def _fill(lengths: NDArray, gap: int, tolerance: float) -> NDArray[np.intp]:
    """The indices of those that fit, taken in order until the gap is within `tolerance`."""
    taken, rest = [np.empty(0, np.intp)], np.arange(len(lengths))
    while gap > tolerance and len(rest := rest[lengths[rest] <= gap]):
        fitting, rest = np.split(rest, [np.searchsorted(np.cumsum(lengths[rest], dtype=np.int64), gap, side="right")])
        gap -= lengths[fitting].sum(dtype=np.int64)
        taken.append(fitting)
    return np.concatenate(taken)


def _subset_sum(values: list[int], goal: int, tolerance: float) -> list[int]:
    """The indices of values whose sum is within `tolerance` of `goal`, from the shortest prefix; else the nearest."""
    # One subset is kept per step of `tolerance`. Further off than twice its own size, a domain cannot come back.
    subsets, bound = {0: (-goal, list[int]())}, 4 * tolerance / _TOLERANCE
    best = subsets[0]
    for index, value in enumerate(values):
        if abs(best[0]) <= tolerance:
            break
        for error, chosen in list(subsets.values()):
            if abs(error + value) <= bound:
                subset = error + value, [*chosen, index]
                subsets.setdefault(round((error + value + goal) / tolerance), subset)
                best = subset if abs(subset[0]) < abs(best[0]) else best
    return best[1]
