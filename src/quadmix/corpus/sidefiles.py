"""Columns kept outside the shard, in files that mirror `documents/` row for row.

`@attributes/NAME/KEY` is a Dolma attribute, and `@attributes/NAME/KEY.coverage` the share of the text that its spans
cover. `@FOLDER` is a NumPy array per shard, as WebOrganizer stores them.
"""

import io
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from quadmix.base.names import codec
from quadmix.errors import QuadmixError
from quadmix.io.tables import columns, schemas
from quadmix.io.tables.batches import Request, read_all
from quadmix.io.tables.files import BadShard, Shard, locate, open_shard, reading, stat

_DOLMA = "@attributes/"
_COVERAGE = ".coverage"


def is_side(column: str) -> bool:
    return column.startswith("@")


def short_name(column: str) -> str:
    return column.split("/", 2)[-1] if column.startswith(_DOLMA) else column.removeprefix("@")


def without_side_files(files: list[str]) -> list[str]:
    roots = {file.rpartition("/documents/")[0] for file in files if "/documents/" in file}
    attributes, arrays = tuple(f"{root}/attributes/" for root in roots), tuple(f"{root}/" for root in roots)
    return [file for file in files if not file.startswith(arrays if file.endswith(".npy") else attributes)]


def find_all(shard: str, names: Sequence[str]) -> dict[str, Shard]:
    return {column: find(shard, column) for column in names if is_side(column)}


def find(shard: str, column: str) -> Shard:
    root, divider, name = shard.rpartition("/documents/")
    if not divider:
        raise QuadmixError(f"{column} names a side file, but {shard} is not in a folder called documents. Move it.")
    if not column.startswith(_DOLMA):
        stem = f"{root}/{column[1:]}/{name.rsplit('.', 2 if codec(name) else 1)[0]}"
        candidates = [f"{stem}.npy", f"{stem}__choice.npy"]
    elif column.count("/") >= 2:
        candidates = [f"{root}/attributes/{column.split('/')[1]}/{name}"]
    else:
        raise QuadmixError(f"{column} names no attribute. Write it as @attributes/NAME/KEY.")
    for path in candidates:
        with reading(path, content=False):
            system, inner = locate(path)
            if system.exists(inner):
                return stat(path)
    raise QuadmixError(f"{candidates[0]} does not exist, and {shard} needs it for {column}. Add it, or drop the shard.")


class SideColumn:
    """Reads a side file's values in step with its shard."""

    def __init__(self, column: str, file: Shard) -> None:
        self._path, self._dolma = file.path, column.startswith(_DOLMA)
        self._column = f"attributes.{short_name(column).removesuffix(_COVERAGE)}" if self._dolma else "value"
        self._coverage = self._dolma and column.endswith(_COVERAGE)
        self._batches = (batch for _, batch in read_all(Request(file, "id"))) if self._dolma else _array(file)
        self._left: pa.RecordBatch | None = None
        self.seen = False

    def take(self, ids: pa.Array, texts: pa.Array) -> pa.Array:
        """The values of the shard's next documents."""
        pieces, done = [], 0
        while done < len(texts):
            batch = self._left or next(self._batches, None)
            if batch is None:
                raise self._mismatch("fewer rows than its shard")
            piece, self._left = batch[: len(texts) - done], batch[len(texts) - done :]
            here = slice(done, done + len(piece))
            if pc.any(pc.not_equal(columns.get(piece, "id").cast(pa.string()), ids[here].cast(pa.string()))).as_py():
                raise self._mismatch("other ids than its shard, or another order")
            self.seen |= columns.resolve(piece.schema, self._column) is not None
            values = columns.get(piece, self._column)
            spans = self._coverage or pa.types.is_list(values.type)
            pieces.append(self._reduce(values, texts[here]) if spans else values)
            done += len(piece)
        batches = [pa.record_batch({"value": values}) for values in pieces]
        schema = schemas.merge(batch.schema for batch in batches)
        return pa.concat_arrays([schemas.conform(batch, schema)[0] for batch in batches])

    def finish(self) -> None:
        if self._left or next(self._batches, None):
            raise self._mismatch("more rows than its shard")

    def _reduce(self, spans: pa.Array, texts: pa.Array) -> pa.Array:
        """One number from each document's [start, end, score] spans: their mean score by length, or their coverage."""
        try:
            spans = spans.cast(pa.list_(pa.list_(pa.float64(), 3)))
        except pa.ArrowException:
            raise QuadmixError(f"{self._path}: {self._column} does not hold [start, end, score] spans.") from None
        start, end, score = spans.flatten().flatten().to_numpy(zero_copy_only=False).reshape(-1, 3).T
        document = np.repeat(np.arange(len(spans)), spans.value_lengths().fill_null(0))
        covered = np.bincount(document, end - start, len(spans))
        if self._coverage:
            return pa.array(covered / np.maximum(pc.utf8_length(texts).to_numpy(), 1))
        means = np.bincount(document, score * (end - start), len(spans)) / np.maximum(covered, 1)
        return pa.array(means, mask=spans.is_null().to_numpy(zero_copy_only=False))

    def _mismatch(self, fault: str) -> BadShard:
        return BadShard(f"{self._path} has {fault}, and a side file must match row for row")


def _array(file: Shard) -> Iterator[pa.RecordBatch]:
    with reading(file.path), open_shard(file) as stream:
        values = np.load(io.BytesIO(stream.read()), allow_pickle=False)
        if values.size != len(values):
            raise ValueError(f"its shape is {values.shape}, not one value per document")
        batch = pa.record_batch({"value": values.ravel()})
    yield batch
