"""The text that the indexing pass keeps of a streamed shard, so that pools and examples need no pass of their own.

It is that of the documents with the lowest seeded draws, where all pools lie, in a Parquet file in the cache. The file
names its rows, and a read of any other row goes to the shard, so keeping too little costs time and changes no result.
"""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from quadmix.base.hashing import document_keys, uniform
from quadmix.errors import QuadmixError
from quadmix.io.storage import atomic
from quadmix.io.tables import columns
from quadmix.io.tables.files import FILE_COLUMN, SOURCE_COLUMN

ORIGIN = (SOURCE_COLUMN, FILE_COLUMN)
_SCHEMA = pa.schema({"row": pa.int64(), "text": pa.large_string(), **dict.fromkeys(ORIGIN, pa.string())})


def pool_draws(keys: NDArray[np.uint64], seed: int) -> NDArray[np.float64]:
    """In [0, 1). A pool is the documents whose draw lies in a window."""
    return uniform(keys, seed, "pool")


class Keep(NamedTuple):
    """The documents whose draw under `seed` is below `share`."""

    seed: int
    share: float

    def file(self, stem: Path) -> Path:
        """For the shard whose index has this stem."""
        return stem.parents[1] / "shards" / f"{stem.name}.{self.seed}.parquet"

    def is_in(self, file: Path) -> bool:
        with suppress(OSError, pa.ArrowException):  # absent or damaged
            return float(pq.read_schema(file).metadata[b"share"]) >= self.share
        return False


class KeptWriter:
    def __init__(self, keep: Keep, stem: Path, stack: ExitStack) -> None:
        self._keep, self._schema = keep, _SCHEMA.with_metadata({"share": repr(float(keep.share))})
        options = {"compression": "zstd", "compression_level": 1, "use_dictionary": ORIGIN, "write_statistics": ["row"]}
        path = stack.enter_context(atomic(keep.file(stem)))
        self._file = stack.enter_context(pq.ParquetWriter(path, self._schema, **options))

    def add(self, first: int, batch: pa.RecordBatch, texts: pa.Array, identity: int | None) -> None:
        """Until the shard's `identity` is known, its draws are not, and every row is kept."""
        rows = np.arange(first, first + len(batch))
        origin = [columns.get(batch, name).cast(pa.string()) for name in ORIGIN]
        kept = pa.record_batch([rows, texts, *origin], self._schema)
        if identity is not None:
            kept = kept.filter(pool_draws(document_keys(identity, rows), self._keep.seed) < self._keep.share)
        if len(kept):
            self._file.write_batch(kept)


def read_kept(path: Path, rows: NDArray[np.int64]) -> Iterator[pa.RecordBatch] | None:
    """The text and origin of sorted `rows`, or None unless all of them were kept."""
    with suppress(OSError, pa.ArrowException), pq.ParquetFile(path) as file:  # absent or damaged
        spans = [file.metadata.row_group(number).column(0).statistics for number in range(file.num_row_groups)]
        groups = [n for n, span in enumerate(spans) if np.diff(np.searchsorted(rows, [span.min, span.max + 1]))[0]]
        if np.isin(rows, file.read_row_groups(groups, ["row"], use_threads=False)["row"].to_numpy()).all():
            return _batches(path, groups, rows)
    return None


def _batches(path: Path, groups: list[int], rows: NDArray[np.int64]) -> Iterator[pa.RecordBatch]:
    try:
        with pq.ParquetFile(path) as file:
            for group in groups:
                for batch in file.read_row_group(group, use_threads=False).to_batches():
                    if len(wanted := batch.filter(np.isin(batch["row"].to_numpy(), rows))):
                        yield wanted
    except (OSError, pa.ArrowException) as error:
        raise QuadmixError(f"The cached text {path} cannot be read ({error}). Delete it and run again.") from None
