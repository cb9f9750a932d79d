"""Scale a recipe so that its expected size is a token budget.

One factor multiplies every ω, and is found by bisection. Each step sums the sampling curves over the sorted ranks, in
a time that depends on the number of domains and hardly on that of documents. A recipe of shares needs no search.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numba import njit
from numpy.typing import NDArray

from quadmix.base.arrays import Floats
from quadmix.base.messages import first_few
from quadmix.base.sizes import format_size
from quadmix.errors import QuadmixError
from quadmix.recipe.equations import sampling_curve
from quadmix.recipe.recipe import Recipe
from quadmix.recipe.shares import step_curve

TOLERANCE = 0.004  # of the budget; beyond it ε makes up what whole documents leave
_FLAT = 18.0  # where λ(ω − r) passes this, the curve is within 1e-7 of its top
_STEPS = 48  # groups of documents over which a domain's curve is summed
_WIDEST = 0.4  # λ × the ranks that one group spans
_, _THRESHOLD, _, _FLOOR = np.eye(4)[:, :, None]  # each picks its row of `Recipe.curves`


class UnreachableBudget(QuadmixError):
    """The domains that a recipe keeps cannot fill the budget, even repeated as often as allowed."""


@dataclass(frozen=True)
class SortedRanks:
    """Each domain's ranks in rising order. An entry is one document, or a thin slice of a large domain."""

    ranks: Floats  # [entries], domain by domain
    offsets: NDArray[np.int64]  # [domains + 1]
    domain_tokens: NDArray[np.int64]  # [domains]


def check_budget(corpus_tokens: int, tokens: int, max_repeats: float) -> None:
    largest = int(corpus_tokens * max_repeats)
    if tokens > largest:
        raise UnreachableBudget(
            f"A budget of {format_size(tokens)} tokens does not fit: {format_size(corpus_tokens)} tokens are available,"
            f" each at most {max_repeats:g} times. The largest budget that fits is {largest:,}. "
            "Lower --tokens, raise --max-repeats or add data."
        )


def budget_for_shares(recipe: Recipe, domain_tokens: NDArray[np.int64], tokens: int | None) -> int:
    """`tokens`, if every domain can supply its share of them. For None, the largest budget that repeats nothing."""
    assert recipe.shares is not None
    unrepeated = np.divide(domain_tokens, recipe.shares, np.full(len(domain_tokens), np.inf), where=recipe.shares > 0)
    repeats, scarcest = int(recipe.max_repeats), int(unrepeated.argmin())
    largest = int(unrepeated[scarcest] * repeats * (1 + 1e-14))  # 40 / 0.4 must not round down to 99
    if (tokens := tokens or max(largest // repeats, 1)) > largest:
        short = [recipe.domains[m] for m in np.argsort(unrepeated, kind="stable") if unrepeated[m] * repeats < tokens]
        raise UnreachableBudget(
            f"The domain {short[0]!r} has {domain_tokens[scarcest]:,} tokens, too few for its "
            f"{100 * recipe.shares[scarcest]:.3g}% of {format_size(tokens)} with --max-repeats {repeats}. "
            + (f"These fall short too: {first_few(short[1:])}. " if short[1:] else "")
            + f"The largest budget that fits is {largest:,}. Lower --tokens or the share, or raise --max-repeats."
        )
    return tokens


def fit_shares(recipe: Recipe, domain_tokens: NDArray[np.int64], tokens: int) -> Recipe:
    """A recipe of shares, with the curves that give each domain its share of `tokens`."""
    wanted = np.rint(budget_for_shares(recipe, domain_tokens, tokens) * np.asarray(recipe.shares))
    rates = np.minimum(wanted / np.maximum(domain_tokens, 1), int(recipe.max_repeats))
    steepness, threshold, boost, floor = np.transpose([step_curve(rate, recipe.max_repeats) for rate in rates.tolist()])
    return replace(recipe, steepness=steepness, threshold=threshold, boost=boost, floor=floor)


def fit_budget(recipe: Recipe, tokens: int, ranks: SortedRanks) -> Recipe:
    """The recipe whose expected size is `tokens`. One factor does it; where none can, ε moves on its own."""
    check_budget(int(ranks.domain_tokens.sum()), tokens, recipe.max_repeats)
    moments = _moments(ranks.ranks, ranks.offsets)

    def miss(curves: Floats) -> float:
        return _size(curves, ranks.ranks, moments, ranks.offsets, ranks.domain_tokens, recipe.max_repeats) / tokens - 1

    scaled = recipe.curves * (_THRESHOLD + recipe.scale_floor * _FLOOR)
    fixed = recipe.curves - scaled
    if miss(fixed) > 0:
        curves, _ = _bisect(fixed * (1 - _FLOOR), fixed * _FLOOR, 1.0, miss)
    else:
        below, above = _bisect(fixed, scaled, _saturating_factor(recipe), miss)
        curves = min(below, above, key=lambda curves: abs(miss(curves)))
        if abs(miss(curves)) > TOLERANCE:
            _, curves = _bisect(below, _FLOOR * scaled.any(axis=0), recipe.max_repeats, miss)
    if miss(curves) < -TOLERANCE:
        raise UnreachableBudget(
            f"The recipe cannot fill a budget of {format_size(tokens)} tokens from the domains that it keeps. "
            f"The largest budget that fits is {int(round((1 + miss(curves)) * tokens, 3)):,}. "
            "Lower --tokens, raise --max-repeats or keep more domains."
        )
    _, threshold, _, floor = curves
    return replace(recipe, threshold=threshold, floor=floor)


def threshold_bound(recipe: Recipe, tokens: int, domain_tokens: NDArray, longest: NDArray) -> Floats:
    """Per domain, a rank that the fitted ω cannot pass, so that the documents beyond it need no sorting."""
    # At factor f a domain gives at least min(1, f·rate) of its tokens, less one document.
    rate, needed = np.maximum(recipe.threshold, recipe.scale_floor * recipe.floor), tokens + longest.sum()
    if needed >= domain_tokens[rate > 0].sum():
        return (recipe.threshold > 0).astype(np.float64)
    order = np.argsort(-rate)  # domains fill up in this order
    filled = np.cumsum(domain_tokens[order]) - domain_tokens[order]
    rising = np.cumsum((rate * domain_tokens)[order][::-1])[::-1]
    return recipe.threshold * ((needed - filled)[rising > 0] / rising[rising > 0]).max() * 1.001


def _saturating_factor(recipe: Recipe) -> float:
    """The factor past which no document gains copies."""
    sloped = (recipe.steepness > 0) & (recipe.boost > 0)
    full = 1.001 + sloped * _FLAT / np.maximum(recipe.steepness, 1e-9)
    by_floor = recipe.scale_floor & (recipe.floor > 0)
    goal, start = np.where(by_floor, [np.full_like(full, recipe.max_repeats), recipe.floor], [full, recipe.threshold])
    return float((goal / np.maximum(start, 1e-100))[start > 0].max(initial=0))


def _bisect(start: Floats, direction: Floats, limit: float, miss: Callable[[Floats], float]) -> tuple[Floats, Floats]:
    """The curves on either side of `miss` = 0, among `start` plus 0 to `limit` times `direction`."""
    low, high = 0.0, limit
    while high - low > 1e-5 * high and high > 1e-15 * min(limit, 1.0):
        middle = np.sqrt(low * high) if low else high / 16
        low, high = (middle, high) if miss(start + middle * direction) < 0 else (low, middle)
    return start + low * direction, start + high * direction


@njit(cache=True, nogil=True)
def _moments(ranks: Floats, offsets: NDArray[np.int64]) -> Floats:
    """Within each domain, the running sum of rank × share of tokens, which gives any group's mean rank."""
    moments = np.empty(len(ranks))
    for m in range(len(offsets) - 1):
        previous, total = 0.0, 0.0
        for i in range(offsets[m], offsets[m + 1]):
            total += (ranks[i] - previous) * ranks[i]
            moments[i], previous = total, ranks[i]
    return moments


@njit(cache=True, nogil=True)
def _size(
    curves: Floats, ranks: Floats, moments: Floats, offsets: NDArray, domain_tokens: NDArray, max_repeats: float
) -> float:
    """Expected tokens. A rank is a running share of tokens, so the gap between two ranks is the tokens between.

    A group of documents counts at its mean rank by tokens. One that long documents make wide is halved.
    """
    size = 0.0
    for m in range(len(domain_tokens)):
        steepness, threshold, boost, floor = curves[0, m], curves[1, m], curves[2, m], curves[3, m]
        own = ranks[offsets[m] : offsets[m + 1]]
        stop = _count_up_to(own, threshold) if threshold > 0 else 0
        flat = _count_up_to(own[:stop], threshold - _FLAT / steepness) if steepness * boost > 0 else stop
        first, covered, moment, share = 0, 0.0, 0.0, 0.0
        while first < stop:
            last = flat if first < flat else min(first + (stop - flat) // _STEPS + 1, stop)
            while first >= flat and (own[last - 1] - own[first]) * steepness > _WIDEST:
                last = (first + last + 1) // 2
            mass = own[last - 1] - covered
            if mass > 0:
                rank = min((moments[offsets[m] + last - 1] - moment) / mass, own[last - 1])
                share += mass * float(sampling_curve(rank, steepness, threshold, boost, floor, max_repeats))
            first, covered, moment = last, own[last - 1], moments[offsets[m] + last - 1]
        size += domain_tokens[m] * (share + (1 - covered) * min(floor, max_repeats))
    return size


@njit(cache=True, nogil=True)
def _count_up_to(ranks: Floats, rank: float) -> int:
    """`np.searchsorted`, which takes Numba a second to compile."""
    low, high = 0, len(ranks)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if ranks[middle] <= rank else (low, middle)
    return low
