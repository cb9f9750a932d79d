"""Bringing a recipe to a token budget."""

from dataclasses import dataclass, replace

import numpy as np
from numba import njit
from numpy.typing import NDArray

from quadmix.errors import QuadmixError
from quadmix.recipe.equations import sampling_curve
from quadmix.recipe.recipe import Recipe
from quadmix.sizes import format_size

TOLERANCE = 0.004  # of the budget; beyond it ε makes up what whole documents leave
_FLAT = 18.0  # where λ(ω − r) passes this, the curve is within 1e-7 of its top
_STEPS = 64  # runs of documents over which a domain's curve is summed
_THRESHOLD, _FLOOR = 1, 3  # rows of `Recipe.curves`


class UnreachableBudget(QuadmixError):
    """The domains that a recipe keeps cannot fill the budget, even repeated as often as allowed."""


@dataclass(frozen=True)
class Ladder:
    """Each domain's ranks in rising order. A rung is one document, or a thin slice of a large domain."""

    ranks: NDArray[np.float64]  # [rungs]
    offsets: NDArray[np.int64]  # [domains + 1]
    domain_tokens: NDArray[np.int64]  # [domains]


def check_budget(corpus_tokens: int, tokens: int, max_repeats: float) -> None:
    largest = int(corpus_tokens * max_repeats)
    if tokens > largest:
        raise UnreachableBudget(
            f"A budget of {format_size(tokens)} tokens does not fit: {format_size(corpus_tokens)} tokens are on offer, "
            f"each at most {max_repeats:g} times. The largest budget that fits is {largest:,}. "
            "Lower --tokens, raise --max-repeats or add data."
        )


def fit_budget(recipe: Recipe, tokens: int, ladder: Ladder) -> Recipe:
    """The recipe whose expected size is `tokens`. One factor on all ω does it; where none can, ε moves too."""
    check_budget(int(ladder.domain_tokens.sum()), tokens, recipe.max_repeats)
    kept = recipe.threshold > 0
    corpus = (ladder.ranks, ladder.offsets, ladder.domain_tokens, recipe.max_repeats)

    def solve(curves: NDArray[np.float64], row: int, direction: NDArray[np.float64], limit: float) -> tuple:
        return _bracket(curves, row, direction, limit, float(tokens), *corpus)

    curves = recipe.curves
    curves[_THRESHOLD] = 0
    if _size(curves, *corpus) > tokens:
        curves[_FLOOR] = 0
        curves, _ = solve(curves, _FLOOR, recipe.floor, 1.0)
    else:
        below, above = solve(curves, _THRESHOLD, recipe.threshold, _saturating_factor(recipe))
        curves = min(below, above, key=lambda curves: abs(_size(curves, *corpus) - tokens))
        if abs(_size(curves, *corpus) - tokens) > TOLERANCE * tokens:
            _, curves = solve(below, _FLOOR, kept.astype(np.float64), recipe.max_repeats)
    if (size := _size(curves, *corpus)) < (1 - TOLERANCE) * tokens:
        raise UnreachableBudget(
            f"The recipe cannot fill a budget of {format_size(tokens)} tokens from the domains that it keeps. "
            f"The largest budget that fits is {int(size):,}. Lower --tokens, raise --max-repeats or keep more domains."
        )
    return replace(recipe, threshold=curves[_THRESHOLD], floor=curves[_FLOOR])


def reach(recipe: Recipe, tokens: int, domain_tokens: NDArray[np.int64], longest: NDArray[np.int64]) -> NDArray:
    """Per domain, a rank that the fitted ω cannot pass, so that the documents beyond it need no sorting."""
    # A document within ω is taken at least once, and ω falls short of a whole document by less than the longest.
    rate = recipe.threshold * domain_tokens
    order = np.argsort(-recipe.threshold)
    filled = np.cumsum(domain_tokens[order]) - domain_tokens[order]  # domains fill up in this order
    rate_left = np.cumsum(rate[order][::-1])[::-1]
    if rate.any() and tokens + longest.sum() < domain_tokens[rate > 0].sum():
        factors = (tokens + longest.sum() - filled)[rate_left > 0] / rate_left[rate_left > 0]
        return recipe.threshold * factors.max() * 1.001
    return (recipe.threshold > 0).astype(np.float64)


def _saturating_factor(recipe: Recipe) -> float:
    """The factor on ω past which no document gains copies."""
    kept = recipe.threshold > 0
    rising = (recipe.steepness > 0) & (recipe.boost > 0)
    full = 1.001 + rising * _FLAT / np.maximum(recipe.steepness, 1e-9)
    return float((full[kept] / np.maximum(recipe.threshold[kept], 1e-100)).max(initial=0))


@njit(cache=True, nogil=True)
def _bracket(
    start: NDArray[np.float64],
    row: int,
    direction: NDArray[np.float64],
    limit: float,
    tokens: float,
    ranks: NDArray[np.float64],
    offsets: NDArray[np.int64],
    domain_tokens: NDArray[np.int64],
    max_repeats: float,
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Add 0 to `limit` times `direction` to one row. Returns the curves just below and just above `tokens`."""
    below, above, low, high = start.copy(), start.copy(), 0.0, limit
    above[row] += limit * direction
    while high - low > 1e-5 * high and high > 1e-15 * min(limit, 1.0):
        middle = np.sqrt(low * high) if low else high / 16
        trial = start.copy()
        trial[row] += middle * direction
        if _size(trial, ranks, offsets, domain_tokens, max_repeats) < tokens:
            below, low = trial, middle
        else:
            above, high = trial, middle
    return below, above


@njit(cache=True, nogil=True)
def _size(
    curves: NDArray[np.float64],
    ranks: NDArray[np.float64],
    offsets: NDArray[np.int64],
    domain_tokens: NDArray[np.int64],
    max_repeats: float,
) -> float:
    """Expected tokens. A rank is a running share of tokens, so the gap between two ranks is the tokens between."""
    size = 0.0
    for m in range(len(domain_tokens)):
        steepness, threshold, boost, floor = curves[0, m], curves[1, m], curves[2, m], curves[3, m]
        rungs = ranks[offsets[m] : offsets[m + 1]]
        stop = np.searchsorted(rungs, threshold, side="right") if threshold > 0 else 0
        flat = np.searchsorted(rungs, threshold - _FLAT / steepness) if steepness * boost > 0 else stop
        first, covered, share = 0, 0.0, 0.0
        for step in range(_STEPS + 1):
            last = flat + (stop - flat) * step // _STEPS
            if last > first:
                rank = (rungs[first] + rungs[last - 1]) / 2
                copies = float(sampling_curve(rank, steepness, threshold, boost, floor, max_repeats))
                share += (rungs[last - 1] - covered) * copies
                first, covered = last, rungs[last - 1]
        size += domain_tokens[m] * (share + (1 - covered) * min(floor, max_repeats))
    return size
