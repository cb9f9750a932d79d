"""JSON Lines and JSON arrays. A block is a few megabytes of rows, and only the wanted ones are parsed."""

import codecs
import io
import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from quadmix.io import input_limits
from quadmix.io.tables.batches import BLOCK_BYTES, Mark, Request, RowBlock, Rows
from quadmix.io.tables.columns import check_shape
from quadmix.io.tables.files import BadShard
from quadmix.io.tables.rows import starts_array
from quadmix.io.tables.schemas import EXACT_IN_A_FLOAT, EXACT_NUMBER, as_json_text, leaf_arrays

_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
_QUOTE, _OPEN, _CLOSE, _COMMA = 1, 2, 3, 4
_KINDS = dict(zip(b'"[{]},', (_QUOTE, _OPEN, _OPEN, _CLOSE, _CLOSE, _COMMA), strict=True))
_STRUCTURE = bytes(_KINDS.get(byte, 0) for byte in range(256))


def blocks(request: Request) -> Iterator[RowBlock]:
    with request.open() as stream:
        reader, parser = io.BufferedReader(stream, 1 << 20), _Parser(request.shard.path)
        split = _array_items if starts_array(reader) else _lines
        row, offset = request.start if stream.seekable() else Mark()
        if offset:
            reader.seek(offset)
        for lines, size in split(reader, offset == 0):
            if lines := [line for line in lines if line and not line.isspace()]:
                yield RowBlock(Mark(row, offset), len(lines), partial(parser.load, lines, row))
            row, offset = row + len(lines), offset + size


def _lines(reader: io.BufferedReader, at_start: bool) -> Iterator[tuple[list[bytes], int]]:
    """A block's lines, and the bytes that they take in the file."""
    while lines := io.BytesIO(reader.read(BLOCK_BYTES)).readlines():
        if not lines[-1].endswith(b"\n"):
            lines[-1] += reader.readline(input_limits.ROW_BYTES + 1)
        input_limits.check_size(len(lines[-1]), "a line")
        size = sum(map(len, lines))
        if at_start:
            lines[0], at_start = lines[0].removeprefix(codecs.BOM_UTF8), False
        yield lines, size


def _array_items(reader: io.BufferedReader, at_start: bool) -> Iterator[tuple[list[bytes], int]]:
    """`_lines` for one JSON array. Each block starts with an item, so reading can start again there."""
    data, skipped = b"", len(reader.read(reader.peek().index(b"[") + 1)) if at_start else 0
    while more := reader.read(max(BLOCK_BYTES, len(data))):
        data += more
        ends, closed = _item_ends(data)
        bounds = [0, *(ends + 1).tolist()]
        yield [data[start : stop - 1] + b"\n" for start, stop in pairwise(bounds)], skipped + bounds[-1]
        data, skipped = data[bounds[-1] :], 0
        if closed:
            if (data + reader.read(BLOCK_BYTES)).strip():
                raise ValueError("more follows its array; a shard is one JSON array, or one object on each line")
            return
        input_limits.check_size(len(data))
    raise EOFError("its array does not close; the file seems cut short")


def _item_ends(data: bytes) -> tuple[Rows, bool]:
    """The commas between an array's items, then its closing bracket if `data` reaches that, and whether it does."""
    unescaped = np.frombuffer(data.replace(b"\\\\", b"__").replace(b'\\"', b"__").translate(_STRUCTURE), np.uint8)
    positions = np.flatnonzero(unescaped != 0)
    kinds = unescaped[positions]
    outside = np.cumsum(kinds == _QUOTE) % 2 == 0
    positions, kinds = positions[outside], kinds[outside]
    depth = np.cumsum((kinds == _OPEN).astype(np.int64) - (kinds == _CLOSE))
    closing = positions[depth < 0][:1]
    commas = positions[(kinds == _COMMA) & (depth == 0)]
    return np.concatenate([commas[commas < closing.min(initial=len(data))], closing]), len(closing) > 0


class _Parser:
    def __init__(self, path: str) -> None:
        self._path = path
        self._dates = pa.schema([])  # the fields that Arrow would take for timestamps, as text
        self._probed = False

    def load(self, lines: list[bytes], first: int, rows: Rows | None) -> list[pa.RecordBatch]:
        numbers = range(len(lines)) if rows is None else rows.tolist()
        # Arrow's memory is rows times fields, so a file in which each row has keys of its own is refused early.
        if not self._probed and len(numbers) > input_limits.COLUMNS:
            self._probed = True
            self._load(lines, first, numbers[: input_limits.COLUMNS + 1])
        return self._load(lines, first, numbers)

    def _load(self, lines: list[bytes], first: int, numbers: Sequence[int]) -> list[pa.RecordBatch]:
        try:
            batches = self._parse(b"".join([lines[number] for number in numbers]), len(numbers)).to_batches()
        except pa.ArrowException:  # a broken row, or a field of several types
            records = [self._record(lines[number], first + number) for number in numbers]
            batches = [pa.RecordBatch.from_struct_array(_to_array(records))]
        check_shape(batches[0].schema)
        return batches

    def _parse(self, data: bytes, count: int) -> pa.Table:
        def parse() -> pa.Table:
            whole = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
            return pyarrow.json.read_json(pa.BufferReader(data), whole, pyarrow.json.ParseOptions(self._dates))

        if not data.lstrip().startswith(b"{"):
            raise pa.ArrowInvalid("not an object")
        table = parse()
        if "timestamp" in str(pa.struct(table.schema)) and (dates := _dates_as_text(pa.struct(table.schema))):
            self._dates = pa.schema(dates)
            table = parse()
        table.validate(full=True)
        if len(table) != count:
            raise pa.ArrowInvalid("not one object a line")
        if any(_may_be_rounded(leaf) for batch in table.to_batches() for leaf in leaf_arrays(batch.columns)):
            raise pa.ArrowInvalid("an integer that a float may not hold")
        return table

    def _record(self, line: bytes, row: int) -> dict[str, Any]:
        input_limits.check_json_depth(line)
        try:
            record = json.loads(line.decode().removeprefix("\ufeff"))  # joined files keep their byte-order marks
            if not isinstance(record, dict):
                raise ValueError("it is not an object")
            return record
        except ValueError as error:
            fault = f"{self._path}, record {row + 1}, is not a JSON object ({error})"
            if row and not line.endswith(b"\n"):
                raise BadShard(f"{fault}; the file seems cut short") from None
            raise BadShard(f"{fault}; a shard is UTF-8: one array, or one whole object on each line") from None


def _may_be_rounded(values: pa.Array) -> bool:
    """Arrow reads an integer as a float if it is beyond int64, or if its field has floats too."""
    if values.type != pa.float64():
        return False
    return bool(pc.and_(pc.is_finite(values), pc.greater_equal(pc.abs(values), float(EXACT_IN_A_FLOAT))).true_count)


def _dates_as_text(kind: pa.DataType) -> pa.DataType | None:
    """`kind` with text for its timestamps, since a string such as "2019-04-25" must be written back as it was."""
    if pa.types.is_timestamp(kind):
        return pa.string()
    if pa.types.is_list(kind):
        items = _dates_as_text(kind.value_type)
        return None if items is None else pa.list_(items)
    if pa.types.is_struct(kind):
        changed = {field.name: _dates_as_text(field.type) for field in kind}
        if any(child is not None for child in changed.values()):
            kinds = {field.name: field.type if changed[field.name] is None else changed[field.name] for field in kind}
            return pa.struct(kinds)
    return None


def _to_array(values: list[Any]) -> pa.Array:
    """Python values as Arrow's, with none of them rounded. A field whose types clash becomes text."""
    kinds, nulls = {type(value) for value in values} - {type(None)}, [value is None for value in values]
    if kinds == {dict} and any(values):
        names = list(dict.fromkeys(name for value in values if value for name in value))
        children = [_to_array([value.get(name) if value else None for value in values]) for name in names]
        return pa.StructArray.from_arrays(children, names, mask=pa.array(nulls))
    if kinds == {list}:
        offsets = np.cumsum([0, *(len(value or ()) for value in values)], dtype=np.int32)
        items = _to_array([item for value in values for item in value or ()])
        return pa.ListArray.from_arrays(offsets, items, mask=pa.array(nulls))
    if int in kinds and kinds <= {int, float}:
        integers = [value for value in values if type(value) is int]
        low, high = min(integers), max(integers)
        if kinds == {int} and low >= 0 and 2**63 <= high < 2**64:
            return pa.array(values, pa.uint64())
        if max(-low - (kinds == {int}), high) > (2**63 - 1 if kinds == {int} else EXACT_IN_A_FLOAT):
            return as_json_text(values).cast(EXACT_NUMBER)
        return pa.array(values)
    values = [_HALF_CHARACTER.sub("\ufffd", value) if isinstance(value, str) else value for value in values]
    return pa.array(values) if len(kinds) <= 1 else as_json_text(values)
