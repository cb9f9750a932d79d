"""CSV and TSV. Every cell is read as text, so that an id or a code such as 007 stays as it is.

The file is cut into blocks of whole rows here. Arrow's own streaming reader holds hundreds of megabytes ahead, cannot
start in the middle, and takes a file that ends inside a quoted cell for a whole one.
"""

import re
from collections.abc import Iterator
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from quadmix.io import input_limits, spreadsheet
from quadmix.io.spreadsheet import Header
from quadmix.io.tables.batches import BLOCK_BYTES, Mark, Request, RowBlock


def schema(request: Request) -> pa.Schema:
    header, _ = _header(request)
    return pa.schema({name: pa.string() for name in (header.names if header else ()) if name})


def blocks(request: Request) -> Iterator[RowBlock]:
    header, header_end = _header(request)
    if header is None:
        return
    cells = f"{header.cell_pattern}(?:[{header.separator}]{header.cell_pattern})*+".encode()
    whole_rows, unfinished_row = re.compile(rb"(?:%b[\r\n])*+" % cells), re.compile(cells)
    with request.open() as stream:
        row, offset = request.start if stream.seekable() and request.start.row else Mark(0, header_end)
        (stream.seek if stream.seekable() else stream.read)(offset)
        data, more = b"", True
        while more:
            more = stream.read(max(BLOCK_BYTES, min(len(data), input_limits.ROW_BYTES + 1 - len(data))))
            data += more or b"\n"
            end = whole_rows.match(data).end()  # type: ignore[union-attr]
            if batch := _parse(header, memoryview(data)[:end], row):
                yield RowBlock.of(Mark(row, offset), batch)
                row += len(batch)
            data, offset = data[end:], offset + end
            if data and not (more and unfinished_row.fullmatch(data)):
                raise ValueError(spreadsheet.broken_quotes(f"row {row + 1}"))
            input_limits.check_size(len(data), f"row {row + 1}")


def _parse(header: Header, rows: memoryview, first: int) -> pa.RecordBatch | None:
    """Without the rows that are blank, or the header again."""
    if header.padded:
        cell = f"(?<![^{header.separator}\r\n]) *+({header.cell_pattern})"
        rows = memoryview(re.sub(cell.encode(), rb"\1", bytes(rows)))
    named, faults = [name for name in header.names if name], []

    def skip_if_blank(row: pyarrow.csv.InvalidRow) -> str:
        if not row.text.strip(f" {header.separator}"):
            return "skip"
        faults.append(header.mismatch(f"row {first + row.number} ({row.text[:40]!r})", row.actual_columns))
        return "error"

    if not len(rows):
        return None
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(rows),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(rows) + 1, column_names=header.names),
            pyarrow.csv.ParseOptions(
                delimiter=header.separator,
                quote_char=header.quoted and '"',
                newlines_in_values=True,
                invalid_row_handler=skip_if_blank,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(named, pa.string()),
                include_columns=named,
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
    except pa.ArrowInvalid as error:
        raise ValueError(faults[0] if faults else error) from None
    filled = reduce(pc.or_, (column.is_valid() for column in table.columns))
    repeated = reduce(pc.and_, (pc.equal(table[name], name) for name in named[1:] or named)).fill_null(False)
    if not pc.all(wanted := pc.and_not(filled, repeated)).as_py():
        table = table.filter(wanted)
    return next(iter(table.combine_chunks().to_batches()), None)


def _header(request: Request) -> tuple[Header | None, int]:
    """The header, which names the text column, and the number of bytes up to its end."""
    with request.open() as stream:
        lines = stream.read(spreadsheet.HEAD_BYTES).splitlines(keepends=True)
    head = [line.decode(errors="replace").removeprefix("\ufeff") for line in lines]
    header = spreadsheet.find_header(head, lambda names: request.text.lower() in map(str.lower, names))
    return header, sum(map(len, lines[: header.line])) if header else 0
