"""Exact percentiles of each criterion over a corpus of any size."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numba import njit
from numpy.typing import NDArray

from quadmix.execution import Executor
from quadmix.selection import external_sort as runs
from quadmix.selection.external_sort import Buckets, Column, Plan
from quadmix.selection.keys import needs_64_bits, score_keys
from quadmix.selection.sorting import doubled_mid_ranks

_BLOCK = 2048  # keys that stay in the first cache while they meet every edge


@dataclass(frozen=True)
class Percentiles:
    """Those of one criterion, on disk."""

    criterion: int
    key_type: np.dtype
    buckets: Buckets  # a run holds its keys by bucket, and then each document's bucket
    tied: NDArray[np.bool_]  # [buckets]: it holds one score, however many documents, and needs no sorting

    def read(self, run: int, out: NDArray[np.float64]) -> None:
        bounds = self.buckets.bounds
        before, sizes = bounds.sum(axis=0), np.diff(bounds[run]) * ~self.tied
        homes = runs.load(self.buckets.column.run_file(run), np.uint16, len(out), self.key_type.itemsize * len(out))
        within = self.buckets.collect(run, np.uint32, np.flatnonzero(~self.tied))
        starts = before[:-1] + np.where(self.tied, before[1:], before[:-1])
        _restore(homes, within, np.cumsum(sizes) - sizes, starts, self.tied, 0.5 / before[-1], out)


def store_percentiles(plan: Plan, executor: Executor, criteria: list[int]) -> list[Percentiles]:
    if not criteria:
        return []
    samples, wide = map(np.concatenate, zip(*plan.each_run(executor, _survey, plan), strict=True))
    edges = {}  # in the type of the criterion's keys
    for criterion in criteria:
        keys = score_keys(samples, criterion, bool(wide[:, criterion].any()))
        inner = plan.divide([keys.astype(np.uint64)], np.iinfo(keys.dtype).max) if len(plan.runs) > 1 else keys[:0]
        edges[criterion] = inner.astype(keys.dtype)
    bounds = zip(*plan.each_run(executor, _deal_run, plan, edges), strict=True)
    stored = []
    for (criterion, inner), cuts in zip(edges.items(), bounds, strict=True):
        lowest = np.insert(inner, 0, 0)
        tied = np.roll(lowest, -1) - lowest == 1  # unsigned, so the last bucket's end wraps round to 0
        stored.append(Percentiles(criterion, inner.dtype, Buckets(_column(plan, criterion), np.array(cuts)), tied))
    jobs = [(n, bucket) for n, each in enumerate(stored) for bucket in np.flatnonzero(~each.tied).tolist()]
    list(executor.map(partial(_rank_bucket, stored), jobs))
    return stored


def _column(plan: Plan, criterion: int) -> Column:
    return Column(plan.scratch / f"score{criterion}")


def _survey(plan: Plan, run: int) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """A sample of a run's scores, and [parts, criteria] which of all its scores need 64 bits."""
    random, pieces, wide = np.random.default_rng(run), [], []
    for table in plan.tables(run):
        # At random, since a corpus can repeat itself at any stride.
        pieces.append(table.scores[random.integers(len(table) or 1, size=random.binomial(len(table), 1 / plan.stride))])
        wide.append(needs_64_bits(table.scores))
    return np.concatenate(pieces), np.array(wide)


def _deal_run(plan: Plan, edges: dict[int, NDArray[np.unsignedinteger]], run: int) -> list[NDArray[np.int64]]:
    pieces = [
        [score_keys(table.scores, criterion, inner.dtype == np.uint64) for criterion, inner in edges.items()]
        for table in plan.tables(run)
    ]
    bounds = []
    for (criterion, inner), column in zip(edges.items(), zip(*pieces, strict=True), strict=True):
        keys, reaching = np.concatenate(column), np.zeros(len(inner), np.int64)
        homes, dealt = np.empty(len(keys), np.uint16), np.empty_like(keys)
        _find_homes(keys, inner, homes, reaching)
        bounds.append(np.concatenate([[0], len(keys) - reaching, [len(keys)]]))
        _deal(keys, homes, bounds[-1].copy(), dealt)
        runs.save(_column(plan, criterion).run_file(run), dealt, homes)
    return bounds


def _rank_bucket(stored: list[Percentiles], job: tuple[int, int]) -> None:
    criterion, bucket = stored[job[0]], job[1]
    keys = criterion.buckets.gather(bucket, criterion.key_type)
    runs.save(criterion.buckets.column.bucket_file(bucket), doubled_mid_ranks(keys))


@njit(cache=True, nogil=True)
def _find_homes(keys: NDArray, edges: NDArray, homes: NDArray, reaching: NDArray) -> None:
    """Count the edges that each key reaches, and the keys that reach each edge. In vectors this beats a search."""
    for first in range(0, len(keys), _BLOCK):
        block, found = keys[first : first + _BLOCK], homes[first : first + _BLOCK]
        for i in range(len(block)):
            found[i] = 0
        for number in range(len(edges)):
            edge, count = edges[number], np.uint16(0)
            for i in range(len(block)):
                reached = np.uint16(block[i] >= edge)
                found[i] += reached
                count = np.uint16(count + reached)
            reaching[number] += count


@njit(cache=True, nogil=True)
def _deal(keys: NDArray, homes: NDArray[np.uint16], cursor: NDArray[np.int64], dealt: NDArray) -> None:
    for i in range(len(keys)):
        home = homes[i]
        at = cursor[home]
        dealt[np.uint32(at)], cursor[home] = keys[i], at + 1


@njit(cache=True, nogil=True)
def _restore(
    homes: NDArray[np.uint16],
    within: NDArray[np.uint32],
    cursor: NDArray[np.int64],
    starts: NDArray[np.int64],
    tied: NDArray[np.bool_],
    scale: float,
    percentiles: NDArray[np.float64],
) -> None:
    """A doubled mid-rank is its bucket's start, plus the next of `within` unless the bucket is tied."""
    for i in range(len(homes)):
        home = homes[i]
        doubled = starts[home]
        if not tied[home]:
            at = cursor[home]
            doubled, cursor[home] = doubled + within[np.uint32(at)], at + 1
        percentiles[i] = doubled * scale
