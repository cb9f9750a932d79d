"""Parquet. A block is a run of row groups, and a group with no wanted row is never read."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from quadmix.corpus.columns import resolve, take
from quadmix.corpus.files import open_shard
from quadmix.corpus.formats.block import BLOCK_BYTES, BLOCK_ROWS, Block, Mark, Request, Rows


def parquet_blocks(request: Request) -> Iterator[Block]:
    with open_shard(request.shard) as stream:
        # With a buffer and no reading ahead, a huge row group streams.
        file = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        columns = None
        if request.columns is not None:
            schema = file.schema_arrow
            columns = [".".join(path) for name in request.columns if (path := resolve(schema, name))]
        row, size, groups = request.start.row, 0, []
        for number in range(request.start.offset, file.num_row_groups):
            groups.append(number)
            size += file.metadata.row_group(number).total_byte_size
            if size >= BLOCK_BYTES or number == file.num_row_groups - 1:
                counts = np.array([file.metadata.row_group(group).num_rows for group in groups])
                rows = int(counts.sum())
                batch_rows = int(np.clip(rows * 2 * BLOCK_BYTES // max(size, 1), 1, BLOCK_ROWS))
                yield Block(Mark(row, groups[0]), rows, partial(_load, file, columns, groups, counts, batch_rows))
                row, size, groups = row + rows, 0, []


def _load(
    file: pq.ParquetFile, columns: list[str] | None, groups: list[int], counts: Rows, batch_rows: int, rows: Rows | None
) -> Iterator[pa.RecordBatch]:
    if rows is not None:
        home = np.searchsorted(np.cumsum(counts), rows, side="right")
        needed = np.bincount(home, minlength=len(groups)) > 0
        rows = rows - np.cumsum(np.where(needed, 0, counts))[home]  # as if the other groups were not there
        groups = np.array(groups)[needed].tolist()
    first = 0
    for batch in file.iter_batches(batch_rows, groups, columns, use_threads=False):
        if rows is None:
            yield batch
            continue
        low, high = np.searchsorted(rows, [first, first + len(batch)])
        if high > low:
            yield take(batch, rows[low:high] - first)
        if high == len(rows):
            return
        first += len(batch)


def parquet_schema(request: Request) -> pa.Schema:
    with open_shard(request.shard) as stream:
        return pq.read_schema(stream)
