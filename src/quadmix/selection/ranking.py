"""Exact ranks for a corpus of any size: a sort on disk of the merged quality."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numba import njit
from numpy.typing import NDArray

from quadmix.execution import Executor
from quadmix.recipe.budget import SortedRanks
from quadmix.recipe.equations import TIE_BITS, merge, tie_breaks
from quadmix.selection import external_sort as runs
from quadmix.selection.external_sort import Buckets, Column, Plan
from quadmix.selection.percentiles import Percentiles, store_percentiles
from quadmix.selection.sorting import stable_order

_DOMAIN_SHIFT = 32 + TIE_BITS  # a sort key is the domain, the shortfall and the tie-break
_RUNG_SHIFT = 52 - 13  # ranks that agree in 13 bits share a rung of the ladder
_TOKENS_AT, _ORDER_AT = 8, 12  # a run holds its sorted keys, their tokens and their order; in bytes a document


@dataclass(frozen=True)
class Ranking:
    buckets: Buckets
    ladder: SortedRanks


def rank_corpus(plan: Plan, executor: Executor, weights: NDArray[np.float64], seed: int) -> Ranking:
    """Leave every document's rank on disk, for `ranks_of`."""
    criteria = store_percentiles(plan, executor, np.flatnonzero(weights.any(axis=0)).tolist())
    column, totals = Column(plan.scratch / "quality"), plan.corpus.domain_tokens
    lengths, samples = zip(
        *plan.each_run(executor, _sort_qualities, plan, column, criteria, weights, seed), strict=True
    )
    list(executor.map(Column.remove, [criterion.buckets.column for criterion in criteria]))
    edges = plan.divide(samples, 2**64 - 1)
    bounds, tokens = zip(*plan.each_run(executor, _cut_qualities, column, lengths, edges), strict=True)
    buckets = Buckets(column, np.array(bounds))
    jobs = list(enumerate(np.sum(tokens, axis=0)[:-1].tolist()))
    rungs, counts = zip(*executor.map(partial(_rank_bucket, buckets, totals), jobs), strict=True)
    return Ranking(buckets, SortedRanks(np.concatenate(rungs), np.append(0, np.cumsum(sum(counts))), totals))


def ranks_of(buckets: Buckets, run: int) -> NDArray[np.float64]:
    """In the order of the run's tables."""
    length = int(buckets.bounds[run, -1])
    order, ranks = runs.load(buckets.column.run_file(run), np.uint32, length, _ORDER_AT * length), np.empty(length)
    ranks[order.astype(np.intp)] = buckets.collect(run, np.float64, np.arange(len(buckets)))
    return ranks


def _sort_qualities(
    plan: Plan, column: Column, criteria: list[Percentiles], weights: NDArray[np.float64], seed: int, run: int
) -> tuple[int, NDArray[np.uint64]]:
    pieces = [(table.domain, table.tokens, tie_breaks(table.key, seed)) for table in plan.tables(run)]
    domain, tokens, ties = map(np.concatenate, zip(*pieces, strict=True))
    del pieces
    percentiles = np.zeros((weights.shape[1], len(domain)))
    for criterion in criteria:
        criterion.read(run, percentiles[criterion.criterion])
    keys = _sort_keys(domain, merge(percentiles.T, domain, weights), ties)
    del percentiles
    order = stable_order(keys)
    keys = keys.take(order)
    runs.save(column.run_file(run), keys, tokens.take(order), order.astype(np.uint32))
    # Runs are alike, so were they sampled in step, their samples would come in clumps.
    return len(keys), keys[run * plan.stride // len(plan.runs) :: plan.stride].copy()


@njit(cache=True, nogil=True)
def _sort_keys(domain: NDArray[np.int32], shortfall: NDArray[np.uint32], ties: NDArray[np.int32]) -> NDArray[np.uint64]:
    keys = np.empty(len(domain), np.uint64)
    for i in range(len(domain)):
        keys[i] = np.int64(domain[i]) << _DOMAIN_SHIFT | np.int64(shortfall[i]) << TIE_BITS | ties[i]
    return keys


def _cut_qualities(column: Column, lengths: Sequence[int], edges: NDArray, run: int) -> tuple[NDArray, list[int]]:
    """A run's bounds, and its tokens before each."""
    keys = runs.load(column.run_file(run), np.uint64, lengths[run])
    bounds = np.concatenate([[0], np.searchsorted(keys, edges), [len(keys)]])
    tokens = runs.load(column.run_file(run), np.int32, lengths[run], _TOKENS_AT * lengths[run])
    return bounds, np.cumsum([0, *(piece.sum(dtype=np.int64) for piece in np.split(tokens, bounds[1:-1]))]).tolist()


def _rank_bucket(buckets: Buckets, totals: NDArray[np.int64], job: tuple[int, int]) -> tuple[NDArray, NDArray]:
    """Store a bucket's ranks. Returns its rungs of the ladder, and how many of them each domain has."""
    bucket, tokens_before = job
    keys, tokens = buckets.gather(bucket, np.uint64), buckets.gather(bucket, np.int32, _TOKENS_AT)
    starts = np.cumsum(totals) - totals - tokens_before
    ranks, rungs, counts = _accumulate(keys, tokens, stable_order(keys), starts, totals)
    runs.save(buckets.column.bucket_file(bucket), ranks)
    return rungs.copy(), counts


@njit(cache=True, nogil=True)
def _accumulate(
    keys: NDArray[np.uint64],
    tokens: NDArray[np.int32],
    order: NDArray[np.intp],
    starts: NDArray[np.int64],
    totals: NDArray[np.int64],
) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.int64]]:
    """`starts` is where each domain's tokens begin, counted from this bucket's first."""
    ranks, rungs, counts = np.empty(len(keys)), np.empty(len(keys)), np.zeros(len(totals), np.int64)
    running, filled, last_domain, last_rung = 0, 0, -1, -1
    for j in range(len(order)):
        i = np.uint32(order[j])
        domain = int(np.int32(keys[i] >> np.uint64(_DOMAIN_SHIFT)))
        running += tokens[i]
        ranks[i] = rank = (running - starts[domain]) / max(totals[domain], 1)
        rung = int(np.float64(rank).view(np.int64)) >> _RUNG_SHIFT
        if rung != last_rung or domain != last_domain:
            filled, last_domain, last_rung = filled + 1, domain, rung
            counts[domain] += 1
        rungs[filled - 1] = rank
    return ranks, rungs[:filled], counts
