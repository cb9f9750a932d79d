"""A shuffle of the whole output in bounded memory.

Every copy of a document gets a position in [0, 1), and the output is in order of position. Readers scatter their rows
into chunks on disk, each divided into the same buckets of position. A writer then gathers and sorts one bucket at a
time. The rows are written and read once more than without a shuffle.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from math import ceil, sqrt
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from quadmix.base.hashing import uniform
from quadmix.io.storage import atomic

BUFFER_BYTES = 16 << 20
SHARD_BYTES = 250_000_000  # before compression
_SLICE_BYTES = 64 << 10  # the least that one chunk should add to one bucket, on average
_TAKE_BYTES = 2 << 20
_VALIDATION_SHARE, _VALIDATION_DOCUMENTS = 0.01, 16

Documents = tuple[pa.RecordBatch, NDArray[np.int32], NDArray[np.uint64]]  # rows, their copies and their keys


@dataclass(frozen=True)
class ShardLayout:
    """How the output is divided. It follows from its size alone, so the files do not depend on the workers."""

    shards: int  # not counting a validation shard
    buckets_per_shard: int
    buffer_bytes: int
    validation_share: float  # of the documents; each goes to one more shard with all its copies

    @classmethod
    def plan(cls, size: float, documents: int, validation: bool) -> "ShardLayout":
        # There are (size / buffer)² slices, so past a few gigabytes the buffer grows as the root of the size.
        buffer = max(BUFFER_BYTES, int(sqrt(size * _SLICE_BYTES)))
        # In fours where there is enough to fill them, so that on a small machine no core waits for an odd last one.
        fours = min(4 * ceil(size / SHARD_BYTES / 4), int(size / BUFFER_BYTES / 2))
        shards = min(documents, max(ceil(size / SHARD_BYTES), fours))
        share = max(min(_VALIDATION_SHARE, 1 / (shards + 1)), min(_VALIDATION_DOCUMENTS / documents, 0.5))
        return cls(shards, ceil(size / shards / buffer), buffer, share * validation)

    @property
    def files(self) -> int:
        return self.shards + (self.validation_share > 0)

    def buckets(self, shard: int) -> range:
        return range(shard * self.buckets_per_shard, (shard + 1) * self.buckets_per_shard)

    def sort_keys(self, copies: NDArray[np.int32], keys: NDArray[np.uint64], seed: int) -> tuple[NDArray, NDArray]:
        """For each copy, its document and its sort key, whose integer part is its bucket."""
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


def scatter(
    selected: Iterable[Documents], stem: Path, layout: ShardLayout, seed: int
) -> tuple[dict[str, str], list[int]]:
    """Write chunks. Returns their names with their checksums, and the documents that they hold for each shard."""
    chunks: dict[str, str] = {}
    documents = np.zeros(layout.files, np.int64)
    for rows, copies, keys in _buffered(selected, layout.buffer_bytes):
        document, sort_key = layout.sort_keys(copies, keys, seed)
        order = np.argsort(sort_key)
        document, sort_key = document[order], sort_key[order]
        bounds = np.searchsorted(sort_key, np.arange(layout.files * layout.buckets_per_shard + 1))
        documents += np.diff(bounds[:: layout.buckets_per_shard])
        chunk = stem.with_name(f"{stem.name}-{len(chunks)}.chunk")
        chunks[chunk.name] = _write_chunk(chunk, _slices(rows, document, sort_key, bounds.tolist()), len(bounds))
    return chunks, documents.tolist()


def _slices(
    rows: pa.RecordBatch, document: NDArray, sort_key: NDArray, bounds: list[int]
) -> Iterator[pa.Buffer | bytes]:
    """Each bucket's rows. They are taken for a few buckets at once, since repeats can make them all too many."""
    step = ceil(_TAKE_BYTES * len(rows) * len(bounds) / (max(rows.get_total_buffer_size(), 1) * len(document)))
    for first in range(0, len(bounds) - 1, step):
        edges = bounds[first : first + step + 1]
        span = slice(edges[0], edges[-1])
        taken = rows.take(document[span]).append_column("sort_key", pa.array(sort_key[span]))
        for start, stop in pairwise(edges):
            yield taken.slice(start - edges[0], stop - start).serialize() if stop > start else b""


def _write_chunk(chunk: Path, slices: Iterable[pa.Buffer | bytes], bounds: int) -> str:
    """A chunk is its slices' byte offsets, [buckets + 1], and then the slices.

    Most chunks are deleted before they would reach the disk, so they are not synced. The checksum that this returns
    shows a later command whether a loss of power has left holes.
    """
    with atomic(chunk, durable=False) as path, path.open("wb") as file:
        offsets, total = [file.seek(8 * bounds)], 0
        for data in slices:
            offsets.append(offsets[-1] + file.write(data))
            total += _sum(data)
        file.seek(0)
        file.write(header := np.array(offsets, np.int64).tobytes())
    return f"{(total + _sum(header)) % 2**64:x}"


def is_whole(chunk: Path, checksum: str) -> bool:
    if not chunk.exists() or chunk.stat().st_size % 8:
        return False
    with chunk.open("rb") as file:
        return f"{sum(map(_sum, iter(partial(file.read, _TAKE_BYTES), b''))) % 2**64:x}" == checksum


def _sum(data: pa.Buffer | bytes) -> int:
    """The sum of the 8-byte words, to which Arrow pads its messages."""
    return int(np.frombuffer(data, np.uint64).sum())


def gather(chunks: Sequence[str], buckets: range, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """Each bucket's rows, in order."""
    stored = schema.append(pa.field("sort_key", pa.float64()))
    offsets = [
        np.frombuffer(_read(chunk, 8 * buckets.start, 8 * buckets.stop + 8), np.int64).tolist() for chunk in chunks
    ]
    for starts, stops in pairwise(zip(*offsets, strict=True)):
        spans = zip(chunks, starts, stops, strict=True)
        if slices := [pa.ipc.read_record_batch(_read(*span), stored) for span in spans if span[2] > span[1]]:
            rows = pa.concat_batches(slices)
            del slices
            rows = rows.remove_column(len(schema)).take(np.argsort(rows.column(len(schema)).to_numpy()))
            yield rows
            del rows


def _read(chunk: str, start: int, stop: int) -> pa.Buffer:
    with pa.OSFile(chunk) as file:
        file.seek(start)
        return file.read_buffer(stop - start)


def _buffered(selected: Iterable[Documents], limit: int) -> Iterator[Documents]:
    def joined() -> Documents:
        rows, copies, keys = zip(*waiting, strict=True)
        waiting.clear()
        return pa.concat_batches(rows), np.concatenate(copies), np.concatenate(keys)

    waiting: list[Documents] = []
    size = 0
    for documents in selected:
        waiting.append(documents)
        size += documents[0].get_total_buffer_size()
        if size >= limit:
            size = 0
            yield joined()
    if waiting:
        yield joined()
