"""Reading a shard of any format as Arrow batches: all of it, or chosen rows.

A format's module yields blocks of a few megabytes, which are decoded only if they hold a wanted row. A compressed
file cannot seek, so its reader is paused between the parts of a shard and the file is still read only once.
"""

import shutil
import tempfile
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from importlib import import_module
from itertools import chain
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from quadmix.base.names import codec, suffix
from quadmix.io.storage import cache_dir
from quadmix.io.tables import FORMATS
from quadmix.io.tables.columns import check_shape, get, is_text, resolve
from quadmix.io.tables.files import WHOLE, Partition, Shard, open_shard, reading
from quadmix.io.tables.schemas import take

BLOCK_BYTES = 4 << 20
BLOCK_ROWS = 1 << 15
_READ_AHEAD = 2 << 20  # bytes that a reader of lines may take past its last row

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
    # The rest only tells a streamed file what to fetch.
    peek: bool = False  # only the columns or the first rows are wanted
    stop: Mark | None = field(default=None, compare=False)  # no later block is wanted
    rows: Rows | None = field(default=None, compare=False)  # nor any other row

    def open(self, in_order: bool = True) -> AbstractContextManager[pa.NativeFile]:
        """A format that is not read `in_order`, from the start's offset, says itself what it will read."""
        span = (self.start.offset, self.stop.offset + _READ_AHEAD if self.stop and self.stop.offset else WHOLE[1])
        if self.stream is not None:
            return nullcontext(self.stream)
        return open_shard(self.shard, span if in_order else (0, 0), self.peek)

    @contextmanager
    def open_seekable(self) -> Iterator[Any]:
        """For a format that is read from its end: a file that was compressed as a whole is unpacked first."""
        with self.open(in_order=False) as stream:
            if stream.seekable():
                yield stream
                return
            cache_dir().mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=cache_dir()) as unpacked:
                shutil.copyfileobj(stream, unpacked)
                unpacked.seek(0)
                yield unpacked


@dataclass(frozen=True)
class RowBlock:
    """Consecutive rows that are decoded only when asked for."""

    mark: Mark
    rows: int
    load: Callable[[Rows | None], Iterable[pa.RecordBatch]]  # sorted rows within the block, or None for all

    @classmethod
    def of(cls, mark: Mark, batch: pa.RecordBatch) -> "RowBlock":
        """For rows that are decoded already."""
        return cls(mark, len(batch), lambda rows: [batch if rows is None else take(batch, rows)])


# Readers of files that cannot seek, paused where a part ended. Without them each part would read from the top.
_paused: list[tuple[Request, RowBlock, Iterator[RowBlock]]] = []
_MOST_PAUSED = 8
_paused_lock = threading.Lock()


def _reader(path: str) -> ModuleType:
    return import_module(f"quadmix.io.tables.{FORMATS.get(suffix(path), FORMATS['.txt']).batches}")


def seeks(path: str) -> bool:
    return FORMATS.get(suffix(path), FORMATS[".txt"]).seeks and not codec(path)


def declared_schema(request: Request) -> pa.Schema | None:
    """None if only the rows say which columns there are."""
    schema = getattr(_reader(request.shard.path), "schema", None)
    with reading(request.shard.path):
        if declared := schema and schema(_in_own_names(request)):
            check_shape(declared)
        if declared and (request.shard.text or request.shard.partition):
            return _adapted(request, pa.record_batch([pa.nulls(0, kind) for kind in declared.types], declared)).schema
        return declared


def first_batch(request: Request) -> pa.RecordBatch | None:
    with closing(read_all(replace(request, peek=True))) as batches:
        return next((batch for _, batch in batches), None)


def read_all(request: Request) -> Generator[tuple[Mark, pa.RecordBatch]]:
    """Every batch, with the mark of its block."""
    with reading(request.shard.path):
        for block in _reader(request.shard.path).blocks(_in_own_names(request)):
            yield from ((block.mark, batch) for batch in _load(request, block, None) if len(batch))


def read_rows(request: Request, rows: Rows, pause: bool) -> Iterator[pa.RecordBatch]:
    """The batches that hold exactly `rows`, which are sorted. `pause` says that later rows may be wanted next."""
    if not len(rows):
        return
    with reading(request.shard.path):
        resumed, blocks = _resume(replace(request, rows=rows), rows[0])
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
    return (_adapted(request, batch) for batch in block.load(rows))


def _in_own_names(request: Request) -> Request:
    if not (own := request.shard.text):
        return request
    columns = request.columns and [own if name == request.text else name for name in request.columns]
    return replace(request, text=own, columns=columns)


def _adapted(request: Request, batch: pa.RecordBatch) -> pa.RecordBatch:
    """With the text under the corpus's name for it, and the columns that the shard's path gives."""
    if own := request.shard.text:
        path, taken = resolve(batch.schema, own), resolve(batch.schema, request.text)
        nested = get(batch, own) if path and len(path) > 1 else None
        batch = batch.rename_columns(
            [request.text if [n] == path else f"original_{n}" if [n] == taken else n for n in batch.schema.names]
        )
        batch = batch if nested is None else batch.append_column(request.text, nested)
    return _with_partition(batch, request.shard.partition)


def _resume(request: Request, row: int) -> tuple[list[RowBlock], Iterator[RowBlock]]:
    with _paused_lock:
        usable = [entry for entry in _paused if entry[0] == request and entry[1].mark.row <= row]
        if usable:
            nearest = max(usable, key=lambda entry: entry[1].mark.row)
            _paused.remove(nearest)
            return [nearest[1]], nearest[2]
    return [], _reader(request.shard.path).blocks(_in_own_names(request))


def _with_partition(batch: pa.RecordBatch, partition: Partition) -> pa.RecordBatch:
    """Values stay text, so that 007 is not 7. A row's own value wins over its folder's."""
    for key, value in partition:
        path, label = resolve(batch.schema, key), pa.scalar(value, pa.string())
        if path is None:
            batch = batch.append_column(key, pa.repeat(label, len(batch)))
        elif len(path) == 1 and (own := batch[path[0]]).null_count and (is_text(own.type) or own.type == pa.null()):
            batch = batch.set_column(batch.schema.names.index(path[0]), path[0], own.cast(pa.string()).fill_null(label))
    return batch
