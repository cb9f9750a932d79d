"""Reading a shard of any format as Arrow batches: all of it, or chosen rows.

A format's module yields blocks of a few megabytes, which are decoded only if they hold a wanted row. A compressed
file cannot seek, so its reader is paused between the parts of a shard and the file is still read only once.
"""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from importlib import import_module
from itertools import chain
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from quadmix.base.names import codec, suffix
from quadmix.io.tables import FORMATS
from quadmix.io.tables.columns import check_shape, is_text, resolve
from quadmix.io.tables.files import Partition, Shard, open_shard, reading

BLOCK_BYTES = 4 << 20
BLOCK_ROWS = 1 << 15

Rows = NDArray[np.int64]


class Mark(NamedTuple):
    """A position where reading can start again. A format that cannot seek ignores it."""

    row: int = 0
    offset: int = 0  # in the format's own unit


@dataclass(frozen=True)
class Request:
    shard: Shard
    text: str  # the text column, by which a header is recognised
    columns: Sequence[str] | None = None  # a format may return more
    start: Mark = Mark()  # noqa: RUF009
    stream: Any = None  # the shard's bytes, if they are open already

    def open(self) -> AbstractContextManager[pa.NativeFile]:
        return open_shard(self.shard) if self.stream is None else nullcontext(self.stream)


@dataclass(frozen=True)
class RowBlock:
    """Consecutive rows that are decoded only when asked for."""

    mark: Mark
    rows: int
    load: Callable[[Rows | None], Iterable[pa.RecordBatch]]  # sorted rows within the block, or None for all


# Readers of files that cannot seek, paused where a part ended. Without them each part would read from the top.
_paused: list[tuple[Request, RowBlock, Iterator[RowBlock]]] = []
_MOST_PAUSED = 8
_paused_lock = threading.Lock()


def _reader(path: str) -> ModuleType:
    return import_module(f"quadmix.io.tables.{FORMATS[suffix(path)].batches}")


def seeks(path: str) -> bool:
    return not codec(path)


def declared_schema(request: Request) -> pa.Schema | None:
    """None if only the rows say which columns there are."""
    schema = getattr(_reader(request.shard.path), "schema", None)
    with reading(request.shard.path):
        if declared := schema and schema(request):
            check_shape(declared)
            added = {key: pa.string() for key, _ in request.shard.partition if not resolve(declared, key)}
            return pa.schema([*declared, *pa.schema(added)])
        return declared


def read_all(request: Request) -> Generator[tuple[Mark, pa.RecordBatch]]:
    """Every batch, with the mark of its block."""
    with reading(request.shard.path):
        for block in _reader(request.shard.path).blocks(request):
            yield from ((block.mark, batch) for batch in _load(request, block, None) if len(batch))


def read_rows(request: Request, rows: Rows, pause: bool) -> Iterator[pa.RecordBatch]:
    """The batches that hold exactly `rows`, which are sorted. `pause` says that later rows may be wanted next."""
    if not len(rows):
        return
    with reading(request.shard.path):
        resumed, blocks = _resume(request, rows[0])
        for block in chain(resumed, blocks):
            low, high = np.searchsorted(rows, [block.mark.row, block.mark.row + block.rows])
            if high > low:
                yield from _load(request, block, rows[low:high] - block.mark.row)
            if high == len(rows):
                with _paused_lock:
                    if not pause:  # the file is finished, and a paused reader holds its buffers
                        _paused[:] = [entry for entry in _paused if entry[0].shard != request.shard]
                    elif not seeks(request.shard.path):
                        _paused[:] = [*_paused, (request, block, blocks)][-_MOST_PAUSED:]
                return
        raise EOFError(f"it has no row {rows[-1]}")


def python_rows(name: str, stream: Any) -> Iterator[dict[str, Any]]:
    for block in _reader(name).blocks(Request(Shard(name, 0, ""), "", stream=stream)):
        for batch in block.load(None):
            yield from batch.to_pylist()


def _load(request: Request, block: RowBlock, rows: Rows | None) -> Iterator[pa.RecordBatch]:
    return (_with_partition(batch, request.shard.partition) for batch in block.load(rows))


def _resume(request: Request, row: int) -> tuple[list[RowBlock], Iterator[RowBlock]]:
    with _paused_lock:
        usable = [entry for entry in _paused if entry[0] == request and entry[1].mark.row <= row]
        if usable:
            nearest = max(usable, key=lambda entry: entry[1].mark.row)
            _paused.remove(nearest)
            return [nearest[1]], nearest[2]
    return [], _reader(request.shard.path).blocks(request)


def _with_partition(batch: pa.RecordBatch, partition: Partition) -> pa.RecordBatch:
    """Values stay text, so that 007 is not 7. A row's own value wins over its folder's."""
    for key, value in partition:
        path, label = resolve(batch.schema, key), pa.scalar(value, pa.string())
        if path is None:
            batch = batch.append_column(key, pa.repeat(label, len(batch)))
        elif len(path) == 1 and (own := batch[path[0]]).null_count and (is_text(own.type) or own.type == pa.null()):
            batch = batch.set_column(batch.schema.names.index(path[0]), path[0], own.cast(pa.string()).fill_null(label))
    return batch
