"""Exact percentiles of each criterion over a corpus of any size, by one external sort per criterion.

Tied scores share their mid-rank. Mid-ranks are stored doubled, which makes them integers. Documents whose source lacks
a score take no part in its sort.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numba import njit
from numpy.typing import NDArray

from quadmix.execution import Executor
from quadmix.selection.external_sort import Buckets, Chunks, SortFiles, load, save
from quadmix.selection.sorting import doubled_mid_ranks, needs_64_bits, present_keys, score_keys

_BLOCK = 2048  # keys that stay in the L1 cache while they are compared with every edge


@dataclass(frozen=True)
class Percentiles:
    """One criterion's percentiles, on disk."""

    criterion: int
    key_type: np.dtype
    buckets: Buckets  # a chunk holds its keys by bucket, and then each document's bucket
    tied: NDArray[np.bool_]  # [buckets]: it holds one score, however many documents, and needs no sorting

    def read(self, chunk: int, out: NDArray[np.float64]) -> None:
        """Fill `out` for the documents of the chunk whose source has the score."""
        bounds = self.buckets.bounds
        before, sizes = bounds.sum(axis=0), np.diff(bounds[chunk]) * ~self.tied
        bucket_of = load(self.buckets.files.chunk_file(chunk), np.uint16, len(out), self.key_type.itemsize * len(out))
        within = self.buckets.collect(chunk, np.uint32, np.flatnonzero(~self.tied))
        starts = before[:-1] + np.where(self.tied, before[1:], before[:-1])
        _to_percentiles(bucket_of, within, np.cumsum(sizes) - sizes, starts, self.tied, 0.5 / max(before[-1], 1), out)


def store_percentiles(chunks: Chunks, executor: Executor, criteria: list[int]) -> list[Percentiles]:
    if not criteria:
        return []
    samples, wide = map(np.concatenate, zip(*chunks.map(executor, _sample_scores), strict=True))
    all_edges = {}  # in the type of the criterion's keys
    for criterion in criteria:
        keys = score_keys(samples, criterion, bool(wide[:, criterion].any()))
        edges = chunks.bucket_edges([keys.astype(np.uint64)], np.iinfo(keys.dtype).max) if len(chunks) > 1 else keys[:0]
        all_edges[criterion] = edges.astype(keys.dtype)
    bounds = zip(*chunks.map(executor, _split_chunk, all_edges), strict=True)
    stored = []
    for (criterion, edges), cuts in zip(all_edges.items(), bounds, strict=True):
        lowest = np.insert(edges, 0, 0)
        tied = np.roll(lowest, -1) - lowest == 1  # unsigned, so the last bucket's end wraps round to 0
        stored.append(Percentiles(criterion, edges.dtype, Buckets(_files(chunks, criterion), np.array(cuts)), tied))
    jobs = [(n, bucket) for n, each in enumerate(stored) for bucket in np.flatnonzero(~each.tied).tolist()]
    list(executor.map(partial(_rank_bucket, stored), jobs))
    return stored


def _files(chunks: Chunks, criterion: int) -> SortFiles:
    return SortFiles(chunks.scratch / f"score{criterion}")


def _sample_scores(chunks: Chunks, chunk: int) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """A sample of a chunk's scores, and [parts, criteria] which of all its scores need 64 bits."""
    random, pieces, wide = np.random.default_rng(chunk), [], []
    for table in chunks.tables(chunk):
        # At random, since a corpus can repeat itself at any stride.
        pieces.append(
            table.scores[random.integers(len(table) or 1, size=random.binomial(len(table), 1 / chunks.stride))]
        )
        wide.append(needs_64_bits(table.scores))
    return np.concatenate(pieces), np.array(wide)


def _split_chunk(chunks: Chunks, all_edges: dict[int, NDArray], chunk: int) -> list[NDArray[np.int64]]:
    pieces = [
        [present_keys(table, criterion, edges.dtype == np.uint64) for criterion, edges in all_edges.items()]
        for table in chunks.tables(chunk)
    ]
    bounds = []
    for (criterion, edges), own in zip(all_edges.items(), zip(*pieces, strict=True), strict=True):
        keys, at_or_above = np.concatenate(own), np.zeros(len(edges), np.int64)
        bucket_of, grouped = np.empty(len(keys), np.uint16), np.empty_like(keys)
        _find_buckets(keys, edges, bucket_of, at_or_above)
        bounds.append(np.concatenate([[0], len(keys) - at_or_above, [len(keys)]]))
        _scatter(keys, bucket_of, bounds[-1].copy(), grouped)
        save(_files(chunks, criterion).chunk_file(chunk), grouped, bucket_of)
    return bounds


def _rank_bucket(stored: list[Percentiles], job: tuple[int, int]) -> None:
    criterion, bucket = stored[job[0]], job[1]
    keys = criterion.buckets.gather(bucket, criterion.key_type)
    save(criterion.buckets.files.bucket_file(bucket), doubled_mid_ranks(keys))


@njit(cache=True, nogil=True)
def _find_buckets(keys: NDArray, edges: NDArray, bucket_of: NDArray, at_or_above: NDArray) -> None:
    """Each key's bucket, and how many keys are at or above each edge. With SIMD this beats a binary search."""
    for first in range(0, len(keys), _BLOCK):
        block, found = keys[first : first + _BLOCK], bucket_of[first : first + _BLOCK]
        for i in range(len(block)):
            found[i] = 0
        for number in range(len(edges)):
            edge, count = edges[number], np.uint16(0)
            for i in range(len(block)):
                passed = np.uint16(block[i] >= edge)
                found[i] += passed
                count = np.uint16(count + passed)
            at_or_above[number] += count


@njit(cache=True, nogil=True)
def _scatter(keys: NDArray, bucket_of: NDArray[np.uint16], cursor: NDArray[np.int64], grouped: NDArray) -> None:
    for i in range(len(keys)):
        bucket = bucket_of[i]
        at = cursor[bucket]
        grouped[np.uint32(at)], cursor[bucket] = keys[i], at + 1


@njit(cache=True, nogil=True)
def _to_percentiles(
    bucket_of: NDArray, within: NDArray, cursor: NDArray, starts: NDArray, tied: NDArray, scale: float, out: NDArray
) -> None:
    """A doubled mid-rank is its bucket's start, plus the next of `within` unless the bucket is tied."""
    for i in range(len(bucket_of)):
        bucket = bucket_of[i]
        doubled = starts[bucket]
        if not tied[bucket]:
            at = cursor[bucket]
            doubled, cursor[bucket] = doubled + within[np.uint32(at)], at + 1
        out[i] = doubled * scale
