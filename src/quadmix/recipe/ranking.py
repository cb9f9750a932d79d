"""Exact ranks for a corpus of any size: a sort on disk for each criterion, and one of the merged quality."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numba import njit
from numpy.typing import NDArray

from quadmix.corpus.table import DocumentTable
from quadmix.execution import Executor
from quadmix.recipe import runs
from quadmix.recipe.budget import Ladder
from quadmix.recipe.equations import TIE_BITS, merge, score_keys, tie_breaks
from quadmix.recipe.order import PLACE, PLACE_BITS, doubled_mid_ranks, sort_renumbered, sorted_with_places, stable_order
from quadmix.recipe.runs import Buckets, Column

_DOMAIN_SHIFT = 32 + TIE_BITS  # a sort key is the domain, the shortfall and the tie-break
_RUNG_SHIFT = 52 - 13  # ranks that agree in 13 bits share a rung of the ladder
_TOKENS_AT, _ORDER_AT = 8, 12  # in a run of qualities, in bytes a document


class Parts(Protocol):
    """What selection needs of a corpus index."""

    @property
    def domains(self) -> tuple[str, ...]: ...
    @property
    def criteria(self) -> tuple[str, ...]: ...
    @property
    def domain_documents(self) -> NDArray[np.int64]: ...
    @property
    def domain_tokens(self) -> NDArray[np.int64]: ...
    @property
    def parts(self) -> Sequence[Any]: ...  # each has the `start` and `stop` of its rows
    def table(self, part_number: int, /) -> DocumentTable: ...


@dataclass(frozen=True)
class Plan:
    corpus: Parts
    scratch: Path
    size: int  # of a run and of a bucket, in documents
    stride: int
    runs: list[range]  # of parts

    @classmethod
    def make(cls, corpus: Parts, scratch: Path, size: int) -> "Plan":
        rows = np.array([part.stop - part.start for part in corpus.parts])
        firsts = np.unique((np.cumsum(rows) - rows) // size, return_index=True)[1].tolist()
        spans = [range(*ends) for ends in pairwise([*firsts, len(rows)])]
        return cls(corpus, scratch, size, runs.stride(int(rows.sum()), size), spans)

    def tables(self, run: int) -> list[DocumentTable]:
        return [self.corpus.table(part) for part in self.runs[run]]

    def each_run(self, executor: Executor, job: Callable[..., Any], *arguments: Any) -> Iterator[Any]:
        return executor.map(partial(job, *arguments), range(len(self.runs)))

    def sample(self, keys: NDArray, run: int) -> NDArray[np.uint64]:
        # Runs are alike, so were they sampled in step, their samples would come in clumps.
        return keys[run * self.stride // len(self.runs) :: self.stride].astype(np.uint64)


@dataclass(frozen=True)
class Ranking:
    buckets: Buckets
    ladder: Ladder


def rank_corpus(plan: Plan, executor: Executor, weights: NDArray[np.float64], seed: int) -> Ranking:
    """Leave every document's rank on disk, for `ranks_of`."""
    criteria = _percentiles(plan, executor, np.flatnonzero(weights.any(axis=0)).tolist())
    column, totals = Column(plan.scratch / "quality"), plan.corpus.domain_tokens
    lengths, samples = zip(
        *plan.each_run(executor, _sort_qualities, plan, column, criteria, weights, seed), strict=True
    )
    list(executor.map(Column.remove, [criterion.buckets.column for criterion in criteria]))
    edges = runs.divide(samples, plan.size // plan.stride)
    bounds, tokens = zip(*plan.each_run(executor, _cut_qualities, column, lengths, edges), strict=True)
    buckets = Buckets(column, np.array(bounds))
    jobs = list(enumerate(np.sum(tokens, axis=0)[:-1].tolist()))
    rungs, counts = zip(*executor.map(partial(_rank_bucket, buckets, totals), jobs), strict=True)
    return Ranking(buckets, Ladder(np.concatenate(rungs), np.append(0, np.cumsum(sum(counts))), totals))


def ranks_of(buckets: Buckets, run: int) -> NDArray[np.float64]:
    """In the order of the run's tables."""
    length = int(buckets.bounds[run, -1])
    order, ranks = runs.load(buckets.column.run_file(run), np.uint32, length, _ORDER_AT * length), np.empty(length)
    ranks[order.astype(np.intp)] = buckets.collect(run, np.float64, np.arange(len(buckets)))
    return ranks


@dataclass(frozen=True)
class _Criterion:
    number: int
    buckets: Buckets
    tied: NDArray[np.bool_]  # [buckets]: it holds one score, however many documents, and needs no sorting

    def percentiles(self, run: int, out: NDArray[np.float64]) -> None:
        bounds = self.buckets.bounds
        before = bounds.sum(axis=0)
        packed = runs.load(self.buckets.column.run_file(run), np.int64, len(out))
        within = self.buckets.collect(run, np.uint32, np.flatnonzero(~self.tied))
        _unsort(packed, within, bounds[run], before, self.tied, out)


def _percentiles(plan: Plan, executor: Executor, used: list[int]) -> list[_Criterion]:
    columns = {number: Column(plan.scratch / f"score{number}") for number in used}
    if not columns:
        return []
    lengths, samples = zip(*plan.each_run(executor, _sort_scores, plan, columns), strict=True)
    edges = [runs.divide(each, plan.size // plan.stride) for each in zip(*samples, strict=True)]
    bounds = zip(*plan.each_run(executor, _cut_scores, list(columns.values()), lengths, edges), strict=True)
    criteria = []
    for (number, column), inner, cuts in zip(columns.items(), edges, bounds, strict=True):
        tied = np.diff(np.concatenate([[0], inner.astype(np.int64), [2**32]])) == 1
        criteria.append(_Criterion(number, Buckets(column, np.array(cuts)), tied))
    jobs = [(n, bucket) for n, criterion in enumerate(criteria) for bucket in np.flatnonzero(~criterion.tied).tolist()]
    list(executor.map(partial(_rank_scores, criteria), jobs))
    return criteria


def _sort_scores(plan: Plan, columns: dict[int, Column], run: int) -> tuple[int, list[NDArray[np.uint64]]]:
    scores, samples = np.concatenate([table.scores for table in plan.tables(run)]), []
    for number, column in columns.items():
        packed = sorted_with_places(score_keys(np.ascontiguousarray(scores), number))
        runs.save(column.run_file(run), packed)
        samples.append(plan.sample(packed, run) >> np.uint64(PLACE_BITS))
    return len(scores), samples


def _cut_scores(columns: list[Column], lengths: Sequence[int], edges: list[NDArray], run: int) -> list[NDArray]:
    return [column.cut(run, lengths[run], inner << PLACE_BITS) for column, inner in zip(columns, edges, strict=True)]


def _rank_scores(criteria: list[_Criterion], job: tuple[int, int]) -> None:
    buckets, bucket = criteria[job[0]].buckets, job[1]
    runs.save(buckets.column.bucket_file(bucket), doubled_mid_ranks(sort_renumbered(buckets.gather(bucket, np.int64))))


@njit(cache=True, nogil=True)
def _unsort(
    packed: NDArray[np.int64],
    within: NDArray[np.uint32],
    bounds: NDArray[np.int64],
    before: NDArray[np.int64],
    tied: NDArray[np.bool_],
    percentiles: NDArray[np.float64],
) -> None:
    """`within` has the doubled mid-ranks inside the buckets that are not tied. `before` counts the lower buckets."""
    scale, at = 0.5 / before[-1], 0
    for bucket in range(len(tied)):
        keys = packed[bounds[bucket] : bounds[bucket + 1]]
        if tied[bucket]:
            for j in range(len(keys)):
                percentiles[keys[j] & PLACE] = (before[bucket] + before[bucket + 1]) * scale
        else:
            own, start, at = within[at:], 2 * before[bucket], at + len(keys)
            for j in range(len(keys)):
                percentiles[keys[j] & PLACE] = (start + own[j]) * scale


def _sort_qualities(
    plan: Plan, column: Column, criteria: list[_Criterion], weights: NDArray[np.float64], seed: int, run: int
) -> tuple[int, NDArray[np.uint64]]:
    pieces = [(table.domain, table.tokens, tie_breaks(table.key, seed)) for table in plan.tables(run)]
    domain, tokens, ties = map(np.concatenate, zip(*pieces, strict=True))
    percentiles = np.zeros((weights.shape[1], len(domain)))
    for criterion in criteria:
        criterion.percentiles(run, percentiles[criterion.number])
    keys = _sort_keys(domain, merge(percentiles.T, domain, weights), ties)
    del percentiles
    order = stable_order(keys)
    keys = keys.take(order)
    runs.save(column.run_file(run), keys, tokens.take(order), order.astype(np.uint32))
    return len(keys), plan.sample(keys, run)


@njit(cache=True, nogil=True)
def _sort_keys(domain: NDArray[np.int32], shortfall: NDArray[np.uint32], ties: NDArray[np.int32]) -> NDArray[np.uint64]:
    keys = np.empty(len(domain), np.uint64)
    for i in range(len(domain)):
        keys[i] = np.int64(domain[i]) << _DOMAIN_SHIFT | np.int64(shortfall[i]) << TIE_BITS | ties[i]
    return keys


def _cut_qualities(column: Column, lengths: Sequence[int], edges: NDArray, run: int) -> tuple[NDArray, list[int]]:
    """A run's bounds, and its tokens before each."""
    bounds = column.cut(run, lengths[run], edges)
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
