"""Exact ranks over a corpus of any size, by an external sort on (domain, merged quality, tie-break).

A document's rank is the running share of its domain's tokens in that order.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numba import njit
from numpy.typing import NDArray

from quadmix.base.arrays import Floats
from quadmix.execution import Executor
from quadmix.recipe.budget import SortedRanks
from quadmix.recipe.equations import TIE_BITS, merge, tie_breaks
from quadmix.selection.external_sort import Buckets, Chunks, SortFiles, load, save
from quadmix.selection.percentiles import Percentiles, store_percentiles
from quadmix.selection.sorting import stable_order

_DOMAIN_SHIFT = 32 + TIE_BITS  # a sort key is the domain, the quality key and the tie-break
_ENTRY_SHIFT = 52 - 13  # ranks whose mantissas agree in 13 bits share an entry of `SortedRanks`
_TOKENS_AT, _ORDER_AT = 8, 12  # a chunk holds its sorted keys, their tokens and their order; in bytes a document


def rank_corpus(chunks: Chunks, executor: Executor, weights: Floats, seed: int) -> tuple[Buckets, SortedRanks]:
    """Store every document's rank on disk, for `ranks_of`. Also returns the ranks in brief, for `fit_budget`."""
    criteria = store_percentiles(chunks, executor, np.flatnonzero(weights.any(axis=0)).tolist())
    files, totals = SortFiles(chunks.scratch / "quality"), chunks.corpus.domain_tokens
    lengths, samples = zip(*chunks.map(executor, _sort_chunk, files, criteria, weights, seed), strict=True)
    list(executor.map(SortFiles.remove, [criterion.buckets.files for criterion in criteria]))
    edges = chunks.bucket_edges(samples, 2**64 - 1)
    bounds, tokens = zip(*chunks.map(executor, _cut_chunk, files, lengths, edges), strict=True)
    buckets = Buckets(files, np.array(bounds))
    jobs = list(enumerate(np.sum(tokens, axis=0)[:-1].tolist()))
    entries, counts = zip(*executor.map(partial(_rank_bucket, buckets, totals), jobs), strict=True)
    return buckets, SortedRanks(np.concatenate(entries), np.append(0, np.cumsum(sum(counts))), totals)


def ranks_of(buckets: Buckets, chunk: int) -> Floats:
    """In the order of the chunk's tables."""
    length = int(buckets.bounds[chunk, -1])
    order, ranks = load(buckets.files.chunk_file(chunk), np.uint32, length, _ORDER_AT * length), np.empty(length)
    ranks[order.astype(np.intp)] = buckets.collect(chunk, np.float64, np.arange(len(buckets)))
    return ranks


def _sort_chunk(
    chunks: Chunks, files: SortFiles, criteria: list[Percentiles], weights: Floats, seed: int, chunk: int
) -> tuple[int, NDArray[np.uint64]]:
    pieces = [(table.domain, table.tokens, tie_breaks(table.key, seed), table.absent) for table in chunks.tables(chunk)]
    *fields, masks = zip(*pieces, strict=True)
    ends = np.cumsum([len(own) for own in fields[0]])
    domain, tokens, ties = map(np.concatenate, fields)
    del pieces, fields
    percentiles = np.zeros((weights.shape[1], len(domain)))
    for criterion in criteria:
        row, present = percentiles[criterion.criterion], np.ones(len(domain), np.bool_)
        for own, absent in zip(np.split(present, ends[:-1]), masks, strict=True):
            own[:] = True if absent is None else ~absent[:, criterion.criterion]
        criterion.read(chunk, packed := row[: np.count_nonzero(present)])
        if len(packed) < len(row):
            row[present], row[~present] = packed.copy(), np.nan
    keys = _sort_keys(domain, merge(percentiles.T, domain, weights, ties), ties)
    del percentiles
    order = stable_order(keys)
    keys = keys.take(order)
    save(files.chunk_file(chunk), keys, tokens.take(order), order.astype(np.uint32))
    # Chunks have similar keys, so each is sampled at an offset of its own, or the samples would come in clumps.
    return len(keys), keys[chunk * chunks.stride // len(chunks) :: chunks.stride].copy()


@njit(cache=True, nogil=True)
def _sort_keys(domain: NDArray[np.int32], quality: NDArray[np.uint32], ties: NDArray[np.int32]) -> NDArray[np.uint64]:
    keys = np.empty(len(domain), np.uint64)
    for i in range(len(domain)):
        keys[i] = np.int64(domain[i]) << _DOMAIN_SHIFT | np.int64(quality[i]) << TIE_BITS | ties[i]
    return keys


def _cut_chunk(
    chunks: Chunks, files: SortFiles, lengths: Sequence[int], edges: NDArray, chunk: int
) -> tuple[NDArray, list[int]]:
    """A chunk's bounds, and its tokens before each."""
    keys = load(files.chunk_file(chunk), np.uint64, lengths[chunk])
    bounds = np.concatenate([[0], np.searchsorted(keys, edges), [len(keys)]])
    tokens = load(files.chunk_file(chunk), np.int32, lengths[chunk], _TOKENS_AT * lengths[chunk])
    return bounds, np.cumsum([0, *(piece.sum(dtype=np.int64) for piece in np.split(tokens, bounds[1:-1]))]).tolist()


def _rank_bucket(buckets: Buckets, totals: NDArray[np.int64], job: tuple[int, int]) -> tuple[NDArray, NDArray]:
    """Store a bucket's ranks. Returns its entries of `SortedRanks`, and how many of them each domain has."""
    bucket, tokens_before = job
    keys, tokens = buckets.gather(bucket, np.uint64), buckets.gather(bucket, np.int32, _TOKENS_AT)
    starts = np.cumsum(totals) - totals - tokens_before
    ranks, entries, counts = _accumulate(keys, tokens, stable_order(keys), starts, totals)
    save(buckets.files.bucket_file(bucket), ranks)
    return entries.copy(), counts


@njit(cache=True, nogil=True)
def _accumulate(
    keys: NDArray[np.uint64], tokens: NDArray[np.int32], order: NDArray, starts: NDArray, totals: NDArray
) -> tuple[Floats, Floats, NDArray[np.int64]]:
    """`starts` is where each domain's tokens begin, counted from this bucket's first."""
    ranks, entries, counts = np.empty(len(keys)), np.empty(len(keys)), np.zeros(len(totals), np.int64)
    running, filled, last_domain, last_entry = 0, 0, -1, -1
    for j in range(len(order)):
        i = np.uint32(order[j])
        domain = int(np.int32(keys[i] >> np.uint64(_DOMAIN_SHIFT)))
        running += tokens[i]
        ranks[i] = rank = (running - starts[domain]) / max(totals[domain], 1)
        entry = int(np.float64(rank).view(np.int64)) >> _ENTRY_SHIFT
        if entry != last_entry or domain != last_domain:
            filled, last_domain, last_entry = filled + 1, domain, entry
            counts[domain] += 1
        entries[filled - 1] = rank
    return ranks, entries[:filled], counts
