"""Parsers that stream the text formats as Python rows, with no Arrow.

Values keep their own types, even where those differ between rows. Memory is that of one row, also in a JSON array.
"""

import io
import json
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import IO, Any, NamedTuple

import orjson

from quadmix.io import input_limits, spreadsheet

# An escaped backslash and a whole surrogate pair are matched only to pass over them.
_HALF_CHARACTER = re.compile(rb"(\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f][0-9a-f]{2}", re.IGNORECASE)

IsHeader = Callable[[list[str]], bool]  # whether these cells are the names of the columns


class Table(NamedTuple):
    rows: Iterator[tuple[int, Any]]  # each with its number from 1; under a header, its line and its list of cells
    header: spreadsheet.Header | None = None  # only CSV and TSV have one


def delimited(stream: io.BufferedReader, is_header: IsHeader) -> Table:
    header, rows = spreadsheet.read_table(_text(stream), is_header)
    return Table(rows, header or spreadsheet.Header([], 0, ","))


def text_lines(stream: io.BufferedReader, _: IsHeader) -> Table:
    return Table(enumerate(({"text": line.rstrip()} for line in _filled_lines(stream)), 1))


def json_lines(stream: io.BufferedReader, _: IsHeader) -> Table:
    values = parse_json(stream) if starts_array(stream) else map(_parse_line, count(1), _filled_lines(stream))
    return Table(enumerate(values, 1))


def json_values(stream: io.BufferedReader, _: IsHeader) -> Table:
    return Table(enumerate(parse_json(stream), 1))


def starts_array(stream: io.BufferedReader) -> bool:
    return stream.peek().removeprefix(BOM_UTF8).lstrip().startswith(b"[")


def parse_json(stream: io.BufferedReader) -> Iterator[Any]:
    """The items of one array, or objects one after another."""
    import ijson

    is_array = starts_array(stream)
    if stream.peek(3).startswith(BOM_UTF8):
        stream.read(3)
    if not stream.peek().strip():
        return
    limited = _LimitedJson(stream, input_limits.JsonDepth(-is_array))
    try:
        for value in ijson.items(limited, "item" if is_array else "", multiple_values=True):
            limited.row_bytes = 0
            yield value
    except ijson.JSONError as error:
        word = re.search(r"[:,\[]\s*-?(NaN|Infinity)", str(error))
        raise ValueError(f"JSON has no {word[1]}; write null for it" if word else error) from None


@dataclass
class _LimitedJson:
    stream: IO[bytes]
    depth: input_limits.JsonDepth
    row_bytes: int = 0  # read since the last row ended

    def read(self, size: int) -> bytes:
        input_limits.check_size(self.row_bytes)
        # ijson scans an unfinished string again for each piece, so the pieces of a long row grow.
        piece = self.stream.read(size and max(size, min(self.row_bytes, input_limits.ROW_BYTES + 1 - self.row_bytes)))
        rest = bytearray(piece[-12:])
        while b"\\" in rest[-12:] and (more := self.stream.read(64)):  # a piece must not end inside a surrogate pair
            rest += more
            input_limits.check_size(len(rest))
        piece += rest[min(12, len(piece)) :]
        self.depth.feed(piece)
        self.row_bytes += len(piece)
        return whole_characters(piece)


def whole_characters(data: bytes) -> bytes:
    """JSON with U+FFFD for each half of a surrogate pair, as is left where an emoji was cut in two."""
    if b"\\ud" not in data and b"\\uD" not in data:
        return data
    return _HALF_CHARACTER.sub(lambda escape: escape[1] or rb"\ufffd", data)


def _parse_line(number: int, line: str) -> Any:
    data = line.removeprefix("\ufeff").encode()  # joined files keep their byte-order marks
    input_limits.check_json_depth(data)
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError as error:
        try:  # Python's own JSON has NaN and Infinity, which here mean no value
            return orjson.loads(json.dumps(json.loads(whole_characters(data), parse_constant=lambda _: None)))
        except ValueError:
            raise ValueError(f"row {number} is not JSON: {error.msg}") from None


def _filled_lines(stream: IO[bytes]) -> Iterator[str]:
    return (line for line in input_limits.bounded_lines(_text(stream)) if not line.isspace())


def _text(stream: IO[bytes]) -> IO[str]:
    return io.TextIOWrapper(stream, encoding="utf-8-sig")
