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
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from quadmix.base.hashing import uniform
from quadmix.io.storage import atomic

BUFFER_BYTES = 16 << 20
SHARD_BYTES = 250_000_000  # before compression
_SLICE_BYTES = 64 << 10  # the least that one chunk should add to one bucket, on average
_TAKE_BYTES = 2 << 20
_VALIDATION_SHARE = 0.01
_VALIDATION_FLOORS = (1200, 0.05), (32, 0.5)  # every rank needs a row: so many documents, up to this share


class Documents(NamedTuple):
    rows: pa.RecordBatch
    copies: NDArray[np.int32]
    keys: NDArray[np.uint64]
    splits: NDArray[np.int64]  # from `ShardLayout.splits`


@dataclass(frozen=True)
class ShardLayout:
    """How the output is divided. It follows from the sizes alone, so the files do not depend on the workers.

    There is one folder, or one per domain. Each has a training split and a validation split, which may have no shard.
    Shards are numbered through all splits, and each has the same number of buckets.
    """

    first_shard: NDArray[np.int64]  # [2 * folders + 1]
    buckets_per_shard: int
    buffer_bytes: int
    validation_share: NDArray[np.float64]  # [folders], of the documents

    @classmethod
    def plan(cls, sizes: NDArray[np.float64], documents: NDArray[np.int64], validation: bool) -> "ShardLayout":
        """From each folder's bytes and documents."""
        # There are (size / buffer)² slices, so past a few gigabytes the buffer grows as the root of the size.
        buffer = max(BUFFER_BYTES, int(sqrt(sizes.sum() * _SLICE_BYTES)))
        # In fours where there is enough to fill them, so that on a small machine no core waits for an odd last one.
        fours = np.minimum(4 * np.ceil(sizes / SHARD_BYTES / 4), sizes // BUFFER_BYTES // 2)
        shards = np.minimum(documents, np.maximum(np.ceil(sizes / SHARD_BYTES), fours)).astype(np.int64)
        shares = [np.minimum(count / np.maximum(documents, 1), most) for count, most in _VALIDATION_FLOORS]
        share = np.max([np.minimum(_VALIDATION_SHARE, 1 / (shards + 1)), *shares], axis=0)
        first_shard = np.cumsum([0, *np.column_stack([shards, (shards > 0) & validation]).ravel()])
        return cls(first_shard, ceil(np.max(sizes / np.maximum(shards, 1)) / buffer), buffer, share * validation)

    @property
    def shards(self) -> int:
        return int(self.first_shard[-1])

    def buckets(self, shard: int) -> range:
        return range(shard * self.buckets_per_shard, (shard + 1) * self.buckets_per_shard)

    def locate(self, shard: int) -> tuple[int, int, bool]:
        """The shard's folder, its number there, and whether it is for validation."""
        folder, validation = divmod(int(np.searchsorted(self.first_shard, shard, side="right")) - 1, 2)
        return folder, shard - int(self.first_shard[2 * folder]), bool(validation)

    def splits(self, folders: NDArray[np.integer], keys: NDArray[np.uint64], seed: int) -> NDArray[np.int64]:
        """Each document's split, which all its copies and pieces share."""
        return 2 * folders.astype(np.int64) + (uniform(keys, seed, "validation") < self.validation_share[folders])

    def sort_keys(self, documents: Documents, seed: int) -> tuple[NDArray, NDArray]:
        """For each copy, its document and its sort key, whose integer part is its bucket."""
        document, position = positions(documents.copies, documents.keys, seed)
        first, stop = (self.first_shard[documents.splits[document] + end] for end in (0, 1))
        key = (first + position * (stop - first)) * self.buckets_per_shard
        return document, np.minimum(key, np.nextafter(stop * self.buckets_per_shard, 0))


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
    documents = np.zeros(layout.shards, np.int64)
    for buffer in _buffered(selected, layout.buffer_bytes):
        document, sort_key = layout.sort_keys(buffer, seed)
        order = np.argsort(sort_key)
        document, sort_key = document[order], sort_key[order]
        bounds = np.searchsorted(sort_key, np.arange(layout.shards * layout.buckets_per_shard + 1))
        documents += np.diff(bounds[:: layout.buckets_per_shard])
        chunk = stem.with_name(f"{stem.name}-{len(chunks)}.chunk")
        chunks[chunk.name] = _write_chunk(chunk, _slices(buffer.rows, document, sort_key, bounds.tolist()), len(bounds))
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
        rows, *arrays = zip(*waiting, strict=True)
        waiting.clear()
        return Documents(pa.concat_batches(rows), *map(np.concatenate, arrays))

    waiting: list[Documents] = []
    size = 0
    for documents in selected:
        waiting.append(documents)
        size += documents.rows.get_total_buffer_size()
        if size >= limit:
            size = 0
            yield joined()
    if waiting:
        yield joined()
