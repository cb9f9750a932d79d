"""Parquet. A block is consecutive row groups, and a group with no wanted row is never read."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from quadmix.io.tables.batches import BLOCK_BYTES, BLOCK_ROWS, Mark, Request, RowBlock, Rows
from quadmix.io.tables.columns import resolve
from quadmix.io.tables.files import expect
from quadmix.io.tables.schemas import EXACT_IN_A_FLOAT, take, with_wide_integers


def blocks(request: Request) -> Iterator[RowBlock]:
    with request.open_seekable() as stream:
        # With a buffer and no reading ahead, a huge row group streams.
        file = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        columns = None
        if request.columns is not None:
            declared = file.schema_arrow
            columns = [".".join(path) for name in request.columns if (path := resolve(declared, name))]
        expect(stream, partial(_byte_ranges, file.metadata, columns, request.rows))
        row, size, groups = request.start.row, 0, []
        for number in range(request.start.offset, file.num_row_groups):
            groups.append(number)
            size += file.metadata.row_group(number).total_byte_size
            if size >= BLOCK_BYTES or number == file.num_row_groups - 1:
                counts = np.array([file.metadata.row_group(group).num_rows for group in groups])
                rows = int(counts.sum())
                batch_rows = int(np.clip(rows * 2 * BLOCK_BYTES // max(size, 1), 1, BLOCK_ROWS))
                yield RowBlock(Mark(row, groups[0]), rows, partial(_load, file, columns, groups, counts, batch_rows))
                row, size, groups = row + rows, 0, []


def _byte_ranges(metadata: pq.FileMetaData, columns: list[str] | None, rows: Rows | None) -> list[tuple[int, int]]:
    """Of the column chunks that hold `rows` of `columns`."""
    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    if rows is not None:
        ends = np.cumsum([group.num_rows for group in groups])
        groups = [groups[number] for number in np.unique(np.searchsorted(ends[:-1], rows, side="right"))]
    wanted = tuple(f"{name}." for name in columns) if columns is not None else ""
    leaves = [
        leaf for leaf in range(metadata.num_columns) if f"{metadata.schema.column(leaf).path}.".startswith(wanted)
    ]
    chunks = [group.column(leaf) for group in groups if group.num_rows for leaf in leaves]
    starts = [chunk.dictionary_page_offset or chunk.data_page_offset for chunk in chunks]
    return [(start, start + chunk.total_compressed_size) for start, chunk in zip(starts, chunks, strict=True)]


def _load(
    file: pq.ParquetFile, columns: list[str] | None, groups: list[int], counts: Rows, batch_rows: int, rows: Rows | None
) -> Iterator[pa.RecordBatch]:
    if rows is not None:
        group_of = np.searchsorted(np.cumsum(counts), rows, side="right")
        needed = np.bincount(group_of, minlength=len(groups)) > 0
        rows = rows - np.cumsum(np.where(needed, 0, counts))[group_of]  # as if the other groups were not there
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


def schema(request: Request) -> pa.Schema:
    with request.open_seekable() as stream:
        file = pq.ParquetFile(stream)
        groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]

        def is_wide(leaf: int) -> bool:
            """Without statistics, any integer may be."""
            known = [group.column(leaf).statistics for group in groups if group.num_rows]
            return not all(each and each.has_min_max and max(-each.min, each.max) <= EXACT_IN_A_FLOAT for each in known)

        return with_wide_integers(file.schema_arrow, is_wide)
