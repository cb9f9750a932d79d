"""Text, Markdown and code files, a document each. A shard is a group of them, and only the wanted ones are opened."""

from collections.abc import Iterator, Sequence
from functools import partial

import pyarrow as pa

from quadmix.io import input_limits
from quadmix.io.tables.batches import BLOCK_BYTES, Mark, Request, RowBlock, Rows
from quadmix.io.tables.files import FILE_COLUMN, BadShard, Shard, open_shard, reading


def schema(request: Request) -> pa.Schema:
    return pa.schema({request.text: pa.string(), FILE_COLUMN: pa.string()})


def blocks(request: Request) -> Iterator[RowBlock]:
    files, first, size = request.shard.members, request.start.row, 0
    for stop in range(first + 1, len(files) + 1):
        size += files[stop - 1].size or 0
        if size >= BLOCK_BYTES or stop == len(files):
            yield RowBlock(Mark(first, first), stop - first, partial(_load, schema(request), files[first:stop]))
            first, size = stop, 0


def _load(columns: pa.Schema, files: Sequence[Shard], rows: Rows | None) -> list[pa.RecordBatch]:
    files = files if rows is None else [files[row] for row in rows]
    return [pa.record_batch([list(map(read_text, files)), [file.name for file in files]], columns)]


def read_text(file: Shard) -> str:
    if file.size == 0:
        return ""
    with reading(file.path), open_shard(file) as stream:
        data = bytearray()
        while piece := stream.read(1 << 16):
            if b"\0" in piece:
                raise BadShard(f"{file.path} is binary or UTF-16, not UTF-8 text")
            data += piece
            input_limits.check_size(len(data), "its text")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadShard(f"{file.path} is not UTF-8 text, from byte {error.start:,}") from None
