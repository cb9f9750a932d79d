"""Input formats. A new one is a function that yields blocks, and a line in `FORMATS`."""

import threading
from collections.abc import Generator, Iterator
from itertools import chain

import numpy as np
import pyarrow as pa

from quadmix.base.names import codec, suffix
from quadmix.corpus.columns import check_shape, resolve
from quadmix.corpus.files import reading
from quadmix.corpus.formats.block import Block, Format, Mark, Request, Rows
from quadmix.corpus.formats.delimited import delimited_blocks, delimited_schema
from quadmix.corpus.formats.jsonl import jsonl_blocks
from quadmix.corpus.formats.parquet import parquet_blocks, parquet_schema
from quadmix.corpus.partitions import with_partition

FORMATS = {
    **dict.fromkeys((".parquet", ".pq"), Format(parquet_blocks, seeks=True, schema=parquet_schema)),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), Format(jsonl_blocks, seeks=True, schema=None)),
    **dict.fromkeys((".csv", ".tsv"), Format(delimited_blocks, seeks=True, schema=delimited_schema)),
}

# Readers of files that cannot seek, paused where a part ended. Without them each part would read from the top.
_paused: list[tuple[Request, Block, Iterator[Block]]] = []
_MOST_PAUSED = 8
_paused_lock = threading.Lock()


def seeks(path: str) -> bool:
    return FORMATS[suffix(path)].seeks and not codec(path)


def declared_schema(request: Request) -> pa.Schema | None:
    schema = FORMATS[suffix(request.shard.path)].schema
    with reading(request.shard.path):
        if declared := schema and schema(request):
            check_shape(declared)
            added = {key: pa.string() for key, _ in request.shard.partition if not resolve(declared, key)}
            return pa.schema([*declared, *pa.schema(added)])
        return declared


def read_all(request: Request) -> Generator[tuple[Mark, pa.RecordBatch]]:
    """Every batch, with the mark of its block."""
    with reading(request.shard.path):
        for block in FORMATS[suffix(request.shard.path)].blocks(request):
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


def _load(request: Request, block: Block, rows: Rows | None) -> Iterator[pa.RecordBatch]:
    return (with_partition(batch, request.shard.partition) for batch in block.load(rows))


def _resume(request: Request, row: int) -> tuple[list[Block], Iterator[Block]]:
    with _paused_lock:
        usable = [entry for entry in _paused if entry[0] == request and entry[1].mark.row <= row]
        if usable:
            nearest = max(usable, key=lambda entry: entry[1].mark.row)
            _paused.remove(nearest)
            return [nearest[1]], nearest[2]
    return [], FORMATS[suffix(request.shard.path)].blocks(request)
