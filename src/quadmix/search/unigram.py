"""A cheap stand-in for a proxy: the loss of a smoothed unigram model fitted to what a recipe selects.

Rating a recipe costs a pass over the word counts of the documents that it selects by rank. The loss's gradient, which
gives every document a value, costs a pass over all of them.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from quadmix.base.arrays import Floats
from quadmix.recipe.budget import SortedRanks, UnreachableBudget
from quadmix.recipe.equations import sampling_curve
from quadmix.recipe.recipe import Recipe
from quadmix.search.counts import Rows, count_words
from quadmix.selection.in_memory import Documents
from quadmix.valset.valset import ValSet

Ranking = tuple[NDArray[np.uint32], SortedRanks]  # documents by domain, best first, and their ranks

_SMOOTHING = 0.3  # added to each token's count


@dataclass(frozen=True)
class SelectionStats:
    """What a recipe takes. Amounts are shares of the budget."""

    shares: Floats  # [domains]
    quality: Floats  # [domains, criteria], the share times its mean percentile's distance from one half
    repeated: Floats  # [domains], the share that is second or later copies
    counts: NDArray[np.float32]  # [words], the expected count of each
    log_missed: NDArray[np.float32]  # [words], the log chance that the draw holds it nowhere


class UnigramModel:
    """Rates recipes on a sample of the pool. It keeps no state between calls, so threads can share it."""

    def __init__(
        self,
        documents: Documents,
        store: NDArray[np.unsignedinteger],
        starts: NDArray[np.int64],
        valsets: Sequence[ValSet],
        *,
        supply: Floats,
        tokens: int,
        vocabulary: int,
        max_repeats: float,
    ) -> None:
        """`starts` are the offsets of `documents` in `store`. `supply` is each domain's tokens in the corpus over the
        budget. The model counts a draw of `tokens`, or of as many as the sample's part of the budget."""
        order = np.flatnonzero(documents.tokens)[np.argsort(documents.domain[documents.tokens > 0], kind="stable")]
        self.documents = documents = documents.take(order)  # domain by domain
        self._rows, self._items = count_words(store, starts[order], documents.tokens, valsets, vocabulary)
        self.amounts = (supply / np.maximum(documents.domain_tokens, 1))[documents.domain] * documents.tokens
        self._centred = np.nan_to_num(documents.percentiles - 0.5)

        available = documents.domain_tokens.sum() / supply.sum()  # the budget, scaled to the sample
        self._tokens, self._vocabulary = min(tokens, available), vocabulary
        self._kept, self._supply, self._max_repeats = min(self._tokens / available, 0.999), supply, float(max_repeats)
        self._available = round(available)
        self._scale = supply * self._tokens / np.maximum(documents.domain_tokens, 1)  # what one copy adds to a count
        # A whole domain's words, for the part of it that ε draws: their counts, and the documents that hold each.
        self._totals = np.zeros((2, len(supply), self._items.shape[1]), np.float32)
        for domain, (first, stop) in enumerate(pairwise(np.searchsorted(documents.domain, range(len(supply) + 1)))):
            ones = np.ones(stop - first)
            counts, holding = self._totals[:, domain]
            _add_rows(counts, holding, self._rows, np.arange(first, stop, dtype=np.uint32), ones, ones)

    def token_weights(self, item_weights: Any) -> Any:
        """[..., items] to [..., words], dense or sparse, such that a weighted loss is a product with `token_losses`."""
        return item_weights @ self._items

    def token_losses(self, selection: SelectionStats) -> NDArray[np.float32]:
        """Each word's expected loss over the draw: it is either absent, or has its expected count given presence."""
        found = -np.expm1(selection.log_missed)
        gain = found * np.log1p(selection.counts / (_SMOOTHING * found + 1e-20))
        return np.float32(np.log(self._tokens * selection.shares.sum() / _SMOOTHING + self._vocabulary)) - gain

    def take(self, ranking: Ranking, curves: Floats) -> tuple[Floats, Floats]:
        """The copies above ε of each document of the ranking, and how many of those are second or later ones."""
        return _copies(ranking[1].ranks, ranking[1].offsets, curves, self._max_repeats)

    def select(self, weights: Floats, curves: Floats) -> tuple[SelectionStats, Floats]:
        """`weights` is α, and `curves` is λ, ω, η and ε, [domains, 4]. Also returns each document's copies."""
        ranking, floors = self.documents.rank_to(weights, curves[:, 1]), np.minimum(curves[:, 3], self._max_repeats)
        extra, again = self.take(ranking, curves)
        chosen, extra, again = ranking[0][extra > 0], extra[extra > 0], again[extra > 0]
        domain, copies = self.documents.domain[chosen], floors[self.documents.domain]
        copies[chosen] += extra

        missed_floor = np.log1p(-self._kept * np.minimum(floors, 1))
        missed = np.log1p(-self._kept * np.minimum(copies[chosen], 1)) - missed_floor[domain]
        counts = (self._scale * floors).astype(np.float32) @ self._totals[0]
        log_missed = missed_floor.astype(np.float32) @ self._totals[1]
        _add_rows(counts, log_missed, self._rows, chosen, extra * self._scale[domain], missed)
        amounts, quality = extra * self.amounts[chosen], np.zeros(weights.shape)
        np.add.at(quality, domain, amounts[:, None] * self._centred[chosen])
        shares = floors * self._supply + np.bincount(domain, amounts, len(floors))
        repeated = np.maximum(floors - 1, 0) * self._supply
        repeated += np.bincount(domain, again * self.amounts[chosen], len(floors))
        return SelectionStats(shares, quality, repeated, counts, log_missed), copies

    def select_recipe(self, recipe: Recipe) -> SelectionStats:
        """What the recipe selects once it is brought to the budget."""

        def select(recipe: Recipe) -> SelectionStats:
            return self.select(np.ascontiguousarray(recipe.weights), np.ascontiguousarray(recipe.curves.T))[0]

        # A fit counts whole documents, so in a sample with few per domain it would move a recipe that is right.
        if abs((selection := select(recipe)).shares.sum() - 1) > 0.02:
            with suppress(UnreachableBudget):  # near the corpus's limit, a sample may fall a little short
                selection = select(self.documents.fit_budget(recipe, self._available))
        return selection

    def values(self, token_weights: Floats, selection: SelectionStats, copies: Floats) -> tuple[Floats, Floats]:
        """How fast the weighted loss falls with each document's share of the budget, in two parts, each [documents].

        The first comes from higher counts, and any copy brings it. The second comes from words that the draw might
        otherwise miss, and only the first copy brings it.
        """
        found = -np.expm1(selection.log_missed)
        given = (selection.counts + 1e-9) / (found + 1e-9)  # a word that is absent would come once
        by_count = 1 / (_SMOOTHING + given)
        by_presence = np.exp(selection.log_missed) * (np.log1p(given / _SMOOTHING) - given * by_count)
        slopes = (token_weights[:, None] * np.column_stack([by_count, by_presence])).astype(np.float32)
        counted, present = _row_products(self._rows, slopes) / self.amounts
        # The chance that the other documents miss a word does not depend on this one's copies.
        alone = self._kept / (1 - self._kept * np.minimum(copies, 1))
        return counted * self._scale[self.documents.domain], present * alone


@njit(cache=True, nogil=True)
def _copies(ranks: Floats, offsets: NDArray[np.int64], curves: Floats, max_repeats: float) -> tuple[Floats, Floats]:
    extra, again = np.zeros(len(ranks)), np.zeros(len(ranks))
    for m in range(len(curves)):
        steepness, threshold, boost, floor = curves[m]
        floor, before = min(floor, max_repeats), 0.0
        for i in range(offsets[m], offsets[m + 1]):
            if before >= threshold:
                break
            # The document on the cut counts in part, so that a rating moves smoothly with ω.
            inside = min(threshold, ranks[i]) - before
            copies = float(sampling_curve(before + inside / 2, steepness, threshold, boost, floor, max_repeats))
            part = inside / (ranks[i] - before)
            extra[i], again[i] = part * (copies - floor), part * (max(copies, 1.0) - max(floor, 1.0))
            before = ranks[i]
    return extra, again


@njit(cache=True, nogil=True)
def _add_rows(
    counts: NDArray[np.float32],
    log_missed: NDArray[np.float32],
    rows: Rows,
    chosen: NDArray[np.uint32],
    copies: Floats,
    missed: Floats,
) -> None:
    offsets, word, count = rows
    for index, document in enumerate(chosen):
        times, miss = np.float32(copies[index]), np.float32(missed[index])
        for entry in range(np.uint64(offsets[document]), np.uint64(offsets[document + 1])):
            counts[word[entry]] += times * count[entry]
            log_missed[word[entry]] += miss


@njit(cache=True, nogil=True)
def _row_products(rows: Rows, slopes: NDArray[np.float32]) -> Floats:
    """[2, documents]: each one's counts times `slopes[:, 0]`, and its distinct words times `slopes[:, 1]`."""
    offsets, word, count = rows
    products = np.empty((2, len(offsets) - 1))
    for document in range(len(offsets) - 1):
        counted, present = np.float32(0), np.float32(0)
        for entry in range(np.uint64(offsets[document]), np.uint64(offsets[document + 1])):
            counted += count[entry] * slopes[word[entry], 0]
            present += slopes[word[entry], 1]
        products[0, document], products[1, document] = counted, present
    return products
