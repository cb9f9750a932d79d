"""Apply recipes to a pool in memory, as the search does thousands of times.

Percentiles are computed once. A recipe then costs one merge, and a sort of only the documents that it can keep.
"""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
from numba import njit
from numpy.typing import NDArray

from quadmix.base.arrays import Floats
from quadmix.corpus.pool import Pool
from quadmix.corpus.table import DocumentTable
from quadmix.io.storage import holds_array, locked, save_array
from quadmix.recipe.budget import SortedRanks, budget_for_shares, fit_budget, fit_shares, threshold_bound
from quadmix.recipe.equations import expected_copies, merge, tie_breaks
from quadmix.recipe.recipe import Recipe
from quadmix.selection.exact_shares import close_gaps, share_gaps
from quadmix.selection.sorting import INDEX_MASK, doubled_mid_ranks, needs_64_bits, present_keys, sorted_with_indices

_BIN_SHIFT = 24  # 256 bins of merged quality show where each domain can be cut
_FLOAT32_DOCUMENTS = 2**24  # with fewer, float32 tells all percentiles apart


@dataclass(frozen=True, eq=False)
class Documents:
    percentiles: NDArray[np.floating]  # [documents, criteria]; NaN where the document's source lacks the score
    domain: NDArray[np.int32]  # [documents]
    tokens: NDArray[np.int32]  # [documents]
    tie_break: NDArray[np.int32]  # [documents]
    domains: tuple[str, ...]
    criteria: tuple[str, ...]

    @classmethod
    def from_table(cls, table: DocumentTable, seed: int) -> "Documents":
        percentiles = _percentiles(table, slice(None))
        return cls(percentiles, table.domain, table.tokens, tie_breaks(table.key, seed), table.domains, table.criteria)

    @classmethod
    def from_pool(cls, pool: Pool, seed: int, chosen: NDArray[np.bool_] | None = None) -> "Documents":
        """`from_table(pool.table, seed).take(chosen)`, whose percentiles one process saves and all others map."""
        table, rows = pool.table, slice(None) if chosen is None or chosen.all() else chosen
        name = "all" if isinstance(rows, slice) else hashlib.sha256(np.packbits(rows).data).hexdigest()[:20]
        with locked(pool.derived, wait=True):
            if not holds_array(file := pool.derived / f"percentiles-{name}.npy"):
                save_array(file, _percentiles(table, rows))
        fields = table.domain[rows], table.tokens[rows], tie_breaks(table.key[rows], seed)
        return cls(np.asarray(np.load(file, "c")), *fields, table.domains, table.criteria)

    def __len__(self) -> int:
        return len(self.domain)

    @cached_property
    def domain_tokens(self) -> NDArray[np.int64]:
        return np.bincount(self.domain, self.tokens, len(self.domains)).astype(np.int64)

    def take(self, indices: NDArray[np.intp] | NDArray[np.bool_] | slice) -> "Documents":
        """A smaller pool. It keeps these percentiles, and ranks among its own documents."""
        fields = ("percentiles", "domain", "tokens", "tie_break")
        return replace(self, **{name: getattr(self, name)[indices] for name in fields})

    def ranks(self, weights: Floats) -> Floats:
        """The share of its domain's tokens in documents at least as good, for each document."""
        weights = np.broadcast_to(weights, (len(self.domains), len(self.criteria))).astype(np.float64, order="C")
        documents, sorted_ranks = self.rank_to(weights, np.ones(len(self.domains)))
        ranks = np.empty(len(self))
        ranks[documents] = sorted_ranks.ranks
        return ranks

    def expected_copies(self, recipe: Recipe) -> Floats:
        """Under the recipe as it stands. Shares fill the largest budget that repeats nothing."""
        recipe = recipe.match(self.domains, self.criteria)
        if recipe.shares is not None:
            return self.select(recipe, budget_for_shares(recipe, self.domain_tokens, None))[1]
        return self._copies(recipe, *self.rank_to(recipe.weights, recipe.threshold))

    def fit_budget(self, recipe: Recipe, tokens: int) -> Recipe:
        return self._fit(recipe, tokens)[0]

    def select(self, recipe: Recipe, tokens: int) -> tuple[Recipe, Floats]:
        """The recipe brought to `tokens`, and each document's expected copies under it."""
        fitted, documents, sorted_ranks = self._fit(recipe, tokens)
        copies = self._copies(fitted, documents, sorted_ranks)
        if fitted.shares is not None:
            gaps = share_gaps(fitted, tokens, np.bincount(self.domain, copies * self.tokens, len(self.domains)))
            copies[documents] += close_gaps(
                fitted, *gaps, sorted_ranks.ranks, self.domain[documents], self.tokens[documents]
            )
        return fitted, copies

    def _fit(self, recipe: Recipe, tokens: int) -> tuple[Recipe, NDArray[np.uint32], SortedRanks]:
        recipe = recipe.match(self.domains, self.criteria)
        if recipe.shares is not None:
            return fit_shares(recipe, self.domain_tokens, tokens), *self.rank_to(recipe.weights, np.sign(recipe.shares))
        depth = threshold_bound(recipe, tokens, self.domain_tokens, self._longest)
        documents, sorted_ranks = self.rank_to(recipe.weights, depth)
        return fit_budget(recipe, tokens, sorted_ranks), documents, sorted_ranks

    def rank_to(self, weights: Floats, depth: Floats) -> tuple[NDArray[np.uint32], SortedRanks]:
        """Documents by domain, best first, down to rank `depth` [domains] at least, with their ranks."""
        position, by_position = self._tie_order
        quality = merge(self.percentiles, self.domain, weights, self.tie_break)
        wanted = depth * np.maximum(self.domain_tokens, 1)
        keys, offsets = _best_keys(quality, self.domain, self.tokens, position, wanted)
        for start, stop in pairwise(offsets.tolist()):
            keys[start:stop].sort()
        documents, ranks = _accumulate(keys, offsets, by_position, self.domain_tokens)
        return documents, SortedRanks(ranks, offsets, self.domain_tokens)

    def _copies(self, recipe: Recipe, documents: NDArray[np.uint32], sorted_ranks: SortedRanks) -> Floats:
        copies = _by_domain(np.minimum(recipe.floor, recipe.max_repeats), self.domain, np.empty(len(self)))
        domain = np.repeat(np.arange(len(self.domains), dtype=np.int32), np.diff(sorted_ranks.offsets))
        copies[documents] = expected_copies(sorted_ranks.ranks, domain, recipe.curves, recipe.max_repeats)
        return copies

    @cached_property
    def _longest(self) -> NDArray[np.int64]:
        longest = np.zeros(len(self.domains), np.int32)
        np.maximum.at(longest, self.domain, self.tokens)
        return longest.astype(np.int64)

    @cached_property
    def _tie_order(self) -> tuple[NDArray[np.uint32], NDArray[np.uint32]]:
        """Each document's position in tie-break order, and each position's (document, tokens).

        The position breaks ties and names the document at once, so a plain sort does the work of an argsort.
        """
        order = sorted_with_indices(self.tie_break.astype(np.uint32)) & INDEX_MASK
        position = np.empty(len(self), np.uint32)
        position[order] = np.arange(len(self))
        return position, np.stack([order, self.tokens[order]], axis=1).astype(np.uint32)


def _percentiles(table: DocumentTable, rows: NDArray[np.bool_] | slice) -> NDArray[np.floating]:
    """[rows, criteria], among all of the table's documents."""
    dtype = np.float32 if len(table) < _FLOAT32_DOCUMENTS else np.float64
    percentiles = np.empty((len(table.domain[rows]), len(table.criteria)), dtype)
    for n, wide in enumerate(needs_64_bits(table.scores)):
        keys, present = present_keys(table, n, wide), slice(None) if table.absent is None else ~table.absent[:, n]
        column = np.full(len(table), np.nan, dtype)
        column[present] = doubled_mid_ranks(keys) / (2 * len(keys))
        percentiles[:, n] = column[rows]
    return percentiles


def _best_keys(
    quality: NDArray[np.uint32], domain: NDArray, tokens: NDArray, position: NDArray[np.uint32], wanted: Floats
) -> tuple[NDArray[np.uint64], NDArray[np.int64]]:
    """Sort keys, grouped by domain, of the best bins that together hold more than `wanted` tokens."""
    bins = np.zeros((len(wanted), 1 << (32 - _BIN_SHIFT), 2), np.int64)  # tokens, documents
    _histogram(quality, domain, tokens, bins)
    held = bins[:, :, 0]
    taken = (held.cumsum(axis=1) - held <= wanted[:, None]) & (wanted[:, None] > 0)
    offsets = np.append(0, (bins[:, :, 1] * taken).sum(axis=1).cumsum())
    keys = np.empty(offsets[-1], np.uint64)
    _gather(quality, domain, position, taken.sum(axis=1) << _BIN_SHIFT, offsets.copy(), keys)
    return keys, offsets


@njit(cache=True, nogil=True)
def _histogram(quality: NDArray, domain: NDArray, tokens: NDArray, bins: NDArray) -> None:
    for i in range(len(domain)):
        own, b = np.uint32(domain[i]), quality[i] >> np.uint32(_BIN_SHIFT)
        bins[own, b, 0] += tokens[i]
        bins[own, b, 1] += 1


@njit(cache=True, nogil=True)
def _gather(quality: NDArray, domain: NDArray, position: NDArray, cut: NDArray, cursor: NDArray, keys: NDArray) -> None:
    for i in range(len(domain)):
        own = np.uint32(domain[i])
        if quality[i] < cut[own]:
            keys[cursor[own]] = np.uint64(quality[i]) << np.uint64(32) | np.uint64(position[i])
            cursor[own] += 1


@njit(cache=True, nogil=True)
def _accumulate(
    keys: NDArray[np.uint64], offsets: NDArray[np.int64], by_position: NDArray[np.uint32], totals: NDArray[np.int64]
) -> tuple[NDArray[np.uint32], Floats]:
    documents, ranks = np.empty(len(keys), np.uint32), np.empty(len(keys))
    for m in range(len(totals)):
        running = 0
        for j in range(offsets[m], offsets[m + 1]):
            position = np.uint32(keys[j])
            running += by_position[position, 1]
            documents[j], ranks[j] = by_position[position, 0], running / max(totals[m], 1)
    return documents, ranks


@njit(cache=True, nogil=True)
def _by_domain(values: Floats, domain: NDArray[np.int32], out: Floats) -> Floats:
    """`values[domain]`, without NumPy's copy of the indices to 64 bits."""
    for i in range(len(domain)):
        out[i] = values[np.uint32(domain[i])]
    return out
