"""A shuffle of the whole output in bounded memory.

Every copy of a document gets a position in [0, 1), and the output is in order of position. Readers scatter their rows
into runs on disk, each divided into the same buckets of position; a writer then gathers and sorts one bucket at a time.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import ceil, sqrt
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from quadmix.corpus.hashing import uniform
from quadmix.storage import atomic

BUFFER_BYTES = 16 << 20
SHARD_BYTES = 250_000_000  # before compression
_SLICE_BYTES = 64 << 10  # the least that one run should add to one bucket, on average
_VALIDATION_SHARE, _VALIDATION_DOCUMENTS = 0.01, 16

Piece = tuple[pa.RecordBatch, NDArray[np.int32], NDArray[np.uint64]]  # rows, their copies and their keys


@dataclass(frozen=True)
class Layout:
    """It follows from the output's size alone, so the files do not depend on the workers."""

    shards: int  # not counting a validation shard
    buckets_per_shard: int
    buffer_bytes: int
    validation_share: float  # of the documents; each goes to one more shard with all its copies

    @classmethod
    def plan(cls, size: float, documents: int, validation: bool) -> "Layout":
        # There are (size / buffer)² slices, so past a few gigabytes the buffer grows as the root of the size.
        buffer = max(BUFFER_BYTES, int(sqrt(size * _SLICE_BYTES)))
        shards = min(documents, max(ceil(size / SHARD_BYTES), min(4, int(size / BUFFER_BYTES / 2))))
        share = max(min(_VALIDATION_SHARE, 1 / (shards + 1)), min(_VALIDATION_DOCUMENTS / documents, 0.5))
        return cls(shards, ceil(size / shards / buffer), buffer, share * validation)

    @property
    def files(self) -> int:
        return self.shards + (self.validation_share > 0)

    def buckets(self, shard: int) -> range:
        return range(shard * self.buckets_per_shard, (shard + 1) * self.buckets_per_shard)

    def place(self, copies: NDArray[np.int32], keys: NDArray[np.uint64], seed: int) -> tuple[NDArray, NDArray]:
        """For each copy, its document and its place: the whole part is its bucket."""
        document, position = positions(copies, keys, seed)
        if self.validation_share:
            held = uniform(keys, seed, "validation")[document] < self.validation_share
            position = np.where(held, 1 + position / self.shards, position)
        buckets = self.files * self.buckets_per_shard
        return document, np.minimum(position * self.shards * self.buckets_per_shard, np.nextafter(buckets, 0))


def positions(copies: NDArray[np.int32], keys: NDArray[np.uint64], seed: int) -> tuple[NDArray, NDArray]:
    """For each copy, its document and a uniform position. The c copies of a document lie at least 1/2c apart."""
    document = np.repeat(np.arange(len(copies)), copies)
    number = np.arange(len(document)) - (np.cumsum(copies) - copies)[document]
    # The jitter gives each copy other neighbours.
    jitter = uniform(keys[document] + number.astype(np.uint64), seed, "jitter") / 2
    return document, (uniform(keys, seed, "position")[document] + (number + jitter) / copies[document]) % 1


def scatter(pieces: Iterable[Piece], stem: Path, layout: Layout, seed: int) -> tuple[list[str], list[int]]:
    """Write runs. Returns their names, and the documents that they hold for each shard."""
    names: list[str] = []
    documents = np.zeros(layout.files, np.int64)
    for rows, copies, keys in _buffered(pieces, layout.buffer_bytes):
        document, place = layout.place(copies, keys, seed)
        order = np.argsort(place)
        bounds = np.searchsorted(place[order], np.arange(layout.files * layout.buckets_per_shard + 1))
        documents += np.diff(bounds[:: layout.buckets_per_shard])
        names.append(f"{stem.name}-{len(names)}.run")
        # A run is its slices' byte offsets, [buckets + 1], and then the slices.
        with atomic(stem.with_name(names[-1])) as path, path.open("wb") as file:
            offsets = [file.seek(8 * len(bounds))]
            for start, stop in pairwise(bounds.tolist()):
                if stop > start:
                    chosen = order[start:stop]
                    file.write(rows.take(document[chosen]).append_column("place", pa.array(place[chosen])).serialize())
                offsets.append(file.tell())
            file.seek(0)
            file.write(np.array(offsets, np.int64).data)
    return names, documents.tolist()


def gather(runs: Sequence[Path], buckets: range, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """Each bucket's rows, in order."""
    stored = schema.append(pa.field("place", pa.float64()))
    for bucket in buckets:
        if slices := [pa.ipc.read_record_batch(data, stored) for run in runs if (data := _slice(run, bucket))]:
            rows = pa.concat_batches(slices)
            del slices
            rows = rows.remove_column(len(schema)).take(np.argsort(rows.column(len(schema)).to_numpy()))
            yield rows


def _slice(run: Path, bucket: int) -> pa.Buffer:
    with pa.OSFile(str(run)) as file:
        start, stop = np.frombuffer(file.read_at(16, 8 * bucket), np.int64).tolist()
        file.seek(start)
        return file.read_buffer(stop - start)


def _buffered(pieces: Iterable[Piece], limit: int) -> Iterator[Piece]:
    def joined() -> Piece:
        rows, copies, keys = zip(*waiting, strict=True)
        waiting.clear()
        return pa.concat_batches(rows), np.concatenate(copies), np.concatenate(keys)

    waiting: list[Piece] = []
    size = 0
    for piece in pieces:
        waiting.append(piece)
        size += piece[0].get_total_buffer_size()
        if size >= limit:
            size = 0
            yield joined()
    if waiting:
        yield joined()
