"""CSV and TSV. Every cell is read as text, so that an id or a code such as 007 stays as it is."""

import csv
import re
from collections.abc import Iterator
from functools import partial, reduce
from itertools import product

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from quadmix.corpus.files import open_shard
from quadmix.corpus.formats.block import BLOCK_BYTES, Block, Mark, Request, Rows
from quadmix.errors import QuadmixError

_SEPARATORS = ",\t;|"
_TITLE_LINES = 20


def delimited_schema(request: Request) -> pa.Schema:
    return pa.schema({name: pa.string() for name in _header(request)[2] if name})


def delimited_blocks(request: Request) -> Iterator[Block]:
    skipped, separator, names = _header(request)
    if not names:
        return
    quote = separator != "\t" or _quotes_cells(request, skipped)
    named = [name for name in names if name]

    def skip_if_blank(row: pyarrow.csv.InvalidRow) -> str:
        return "error" if row.text.strip(f" {separator}") else "skip"

    with open_shard(request.shard) as stream:
        stream.read(skipped)
        try:
            reader = pyarrow.csv.open_csv(
                stream,
                pyarrow.csv.ReadOptions(use_threads=False, block_size=2 * BLOCK_BYTES, column_names=names),
                pyarrow.csv.ParseOptions(
                    delimiter=separator,
                    quote_char=quote and '"',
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
            if "Empty CSV file" in str(error):
                return
            raise
        row = 0
        for batch in reader:
            filled = reduce(pc.or_, (column.is_valid() for column in batch.columns))
            if filled.false_count:
                batch = batch.filter(filled)
            yield Block(Mark(row), len(batch), partial(_load, batch))
            row += len(batch)


def _load(batch: pa.RecordBatch, rows: Rows | None) -> list[pa.RecordBatch]:
    return [batch if rows is None else batch.take(rows)]


def _quotes_cells(request: Request, skipped: int) -> bool:
    """Many TSV files quote nothing. Their texts' own quotation marks show it by breaking CSV's rules."""
    with open_shard(request.shard) as stream:
        head = stream.read(BLOCK_BYTES)[skipped:]
    cell = rb'(?:"(?:[^"]++|"")*+(?:"|\Z)|[^"\t\r\n][^\t\r\n]*+)?'
    return re.fullmatch(rb"(?:%b(?:[\t\r\n]|\Z))*+" % cell, head) is not None


def _header(request: Request) -> tuple[int, str, list[str]]:
    """The bytes up to the header's end, the separator and the names. The header is the line with the text column."""
    with open_shard(request.shard) as stream:
        lines = stream.read(1 << 16).splitlines(keepends=True)[:_TITLE_LINES]
    if b"\0" in b"".join(lines[:1]):
        raise QuadmixError(f"{request.shard.path} is not UTF-8 text. Save it as UTF-8.")
    readings, end = [], 0
    for line, separator in product(lines, _SEPARATORS):
        end += len(line) * (separator == _SEPARATORS[0])
        cells = next(csv.reader([line.decode("utf-8-sig", "replace")], delimiter=separator, skipinitialspace=True), [])
        if any(names := [cell.strip() for cell in cells]):
            readings.append((end, separator, names))
    if not readings:
        return 0, ",", []
    headers = [reading for reading in readings if request.text.lower() in map(str.lower, reading[2])]
    header = headers[0] if headers else max(readings[:4], key=lambda reading: len(reading[2]))
    if repeated := [name for name in header[2] if name and header[2].count(name) > 1]:
        raise QuadmixError(f"{request.shard.path} has two columns named {repeated[0]!r}. Rename one.")
    return header
