"""Streaming the rows of a file of items."""

import io
import json
import math
import re
import unicodedata
import zipfile
import zlib
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib.resources.abc import Traversable
from itertools import chain, repeat
from pathlib import Path
from typing import IO, Any

import ijson
import orjson

from quadmix.base.messages import reason
from quadmix.base.names import codec, suffix
from quadmix.base.progress import log
from quadmix.errors import QuadmixError
from quadmix.io import input_limits, spreadsheet
from quadmix.valset.items import NAME_THE_COLUMNS, Extractor, Item, Row, RowError, extractor_for
from quadmix.valset.layouts import OPTION_LISTS, WRONG_LISTS, Layout

_TASK_COLUMNS = ("task", "task_label", "cluster")
_LIST_COLUMNS = ("choices", "options", "context_options", "conversations", "messages")
_MAYBE_LISTS = (*OPTION_LISTS, *WRONG_LISTS, "answers", "contexts")
_DESCRIBING = {
    *(*_TASK_COLUMNS, "category", "subject", "type", "split", "level", "language", "url", "from", "role", "model_name"),
    *("id", "idx", "uid", "uuid", "hash", "task_id", "question_id", "source_id", "passage_id", "tool_call_id"),
    *("delimiter", "continuation_delimiter", "held_out", "loss_strategy"),
}
_EXPLAINING = frozenset(
    ("explanation", "exp", "rationale", "chain_of_thought", "cot_content", "test", "question_concat", "ctx_a", "ctx_b")
)
_LONG_TEXT = 60  # characters
# An escaped backslash and a whole surrogate pair are matched only to pass over them.
_HALF_CHARACTER = re.compile(rb"(\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f][0-9a-f]{2}", re.IGNORECASE)
_SIDES = {"true": True, "1": True, "false": False, "0": False, "none": None, "": None}
Rows = Iterator[tuple[int, Any]]  # each with its number, from 1


def read_items(
    file: Traversable,
    task: str,
    extractor: Extractor | None = None,
    delimiter: str | None = None,
    categories: dict[str, str] | None = None,
    columns: Mapping[str, str] | None = None,
) -> Iterator[Item]:
    """The items of `file`, all under `task`.

    Without an `extractor`, each row's columns say what it is, and may give its task, passage, side and delimiter,
    and a category, which goes into `categories`. `columns` gives a role, such as context, the user's own column.
    """
    number, labels = 0, _Labels({} if categories is None else categories)
    layout: Layout = Layout(lambda: (_tidied(row) for _, row in _rows(file, layout) if isinstance(row, dict)), columns)
    unread = _Unread(file, layout)
    try:
        for number, row in _rows(file, layout):
            if not isinstance(row, dict):
                raise RowError("it is not an object with named fields")
            label, between, passage, side = task, delimiter, "", None
            fields = _text_fields(row if extractor else (row := _tidied(row)), [])
            if not extractor:
                given, row = row, layout.standard(row)
                label, between, passage, side = _describe_row(row, task, labels)
            found = list((extractor or extractor_for(row))(row, between)) or [Item("", "", "")]
            if not extractor:
                unread.check(given, found[0])
            for turn, item in enumerate(found):
                name = f"{label}/{number}.{turn + 1}" if turn else f"{label}/{number}"
                context, continuation, own_passage, *_, is_turn, _, wrong = item
                input_limits.check_size(len(whole := context + continuation))
                source = "\x1f".join([whole, *(field for field in fields if field != whole)])
                yield Item(context, continuation, passage or own_passage, label, name, side, is_turn, source, wrong)
    except RowError as error:
        place = f", row {number}" if number else ""
        raise QuadmixError(f"{file}{place}: {error}. {error.remedy}.") from None
    except UnicodeError:
        raise QuadmixError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, ValueError, ijson.JSONError, zipfile.BadZipFile, zlib.error) as error:
        place = f" after row {number}" if number else ""
        fault = reason(error)
        if isinstance(error, ijson.JSONError) and (word := re.search(r"[:,\[]\s*-?(NaN|Infinity)", str(error))):
            fault = f"JSON has no {word[1]}; write null for it"
        raise QuadmixError(f"{file} cannot be read{place} ({fault}). Mend or replace it.") from None


def _text_fields(value: dict[str, Any] | list[Any] | tuple[Any, ...], found: list[str]) -> list[str]:
    """Adds to `found` the texts of a row at any depth, in order, except those that only describe the row."""
    for name, inner in value.items() if isinstance(value, dict) else zip(repeat(""), value):
        if isinstance(inner, str):
            if inner and name not in _DESCRIBING:
                found.append(inner)
        elif isinstance(inner, dict | list | tuple):
            _text_fields(inner, found)
    return found


def _tidied(row: Row) -> Row:
    """With names in lower case. pandas writes NaN for an empty cell, and it must not become the text "nan"."""
    return {
        name.strip().lower(): None if isinstance(value, float) and math.isnan(value) else value
        for name, value in row.items()
    }


class _Unread:
    """Names, once each, the columns with a long text that is no part of the item, since it may be the passage."""

    def __init__(self, file: Traversable, layout: Layout) -> None:
        self.file, self.layout, self.seen = file, layout, _DESCRIBING | _EXPLAINING

    def check(self, row: Row, item: Item) -> None:
        long = [name for name in row.keys() - self.seen if isinstance(row[name], str) and len(row[name]) >= _LONG_TEXT]
        if not long or not item.context:
            return
        self.seen.update(long)
        for name in self.layout.unread(row):
            if name in long and row[name] not in item.context + item.continuation:
                log.warning(
                    "%s: the model does not see the column %s. If it should, give --val-column passage=%s.",
                    self.file,
                    name,
                    name,
                )


class _Labels:
    """A file's tasks. Spellings that differ in case, Unicode form or a final full stop count as the first one."""

    def __init__(self, categories: dict[str, str]) -> None:
        self.categories = categories
        self.spellings: dict[str, str] = {}

    def task_of(self, row: Row) -> str:
        label = next((str(row[name]).strip() for name in _TASK_COLUMNS if row.get(name) not in (None, "")), "")
        label = self.spellings.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)
        if len(self.spellings) > input_limits.LABELS:
            raise ValueError(f"it names more tasks than the limit of {input_limits.LABELS:,}")
        if label and row.get("category"):
            self.categories.setdefault(label, str(row["category"]).strip())
        return label


def _describe_row(row: Row, task: str, labels: _Labels) -> tuple[str, str | None, str, bool | None]:
    """The task, delimiter, passage and side that a row's optional columns give."""
    if not isinstance(delimiter := row.get("delimiter", row.get("continuation_delimiter")), str | None):
        raise RowError("delimiter must be text")
    if (side := str(row.get("held_out")).strip().lower()) not in _SIDES:
        raise RowError("held_out must be true or false")
    passage = row.get("passage_id")
    return labels.task_of(row) or task, delimiter, "" if passage is None else str(passage), _SIDES[side]


def stem(name: str) -> str:
    """A file's name without its format and compression."""
    return Path(Path(name).stem if codec(name) else name).stem


def is_readable(name: str) -> bool:
    return suffix(name) in _READERS


def _rows(file: Traversable, layout: Layout) -> Rows:
    if not is_readable(file.name):
        raise QuadmixError(f"{file} is of no known type. Give a {', '.join(_READERS)}, .pt or .valset file.")
    with file.open("rb") as stream:
        if codec(file.name):
            import pyarrow as pa

            stream = pa.CompressedInputStream(stream, codec(file.name))
        read, buffered = _READERS[suffix(file.name)], io.BufferedReader(stream, 1 << 16)  # type: ignore[type-var]
        yield from read(buffered, layout) if read is _table else read(buffered)


def _json(stream: io.BufferedReader) -> Rows:
    """One array, or objects one after another, as in JSON Lines."""
    if stream.peek(3).startswith(BOM_UTF8):
        stream.read(3)
    is_array = stream.peek().lstrip().startswith(b"[")
    if stream.peek().strip():
        limited = _LimitedJson(stream, input_limits.JsonDepth(-is_array))
        for numbered in enumerate(ijson.items(limited, "item" if is_array else "", multiple_values=True), 1):
            limited.row_bytes = 0
            yield numbered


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
        return _whole_characters(piece)


def _whole_characters(data: bytes) -> bytes:
    """JSON with U+FFFD for each half of a surrogate pair, as is left where an emoji was cut in two."""
    if b"\\ud" not in data and b"\\uD" not in data:
        return data
    return _HALF_CHARACTER.sub(lambda escape: escape[1] or rb"\ufffd", data)


def _json_lines(stream: io.BufferedReader) -> Rows:
    if stream.peek().removeprefix(BOM_UTF8).lstrip().startswith(b"["):
        yield from _json(stream)
        return
    for number, line in enumerate(_filled_lines(stream), 1):
        data = line.removeprefix("\ufeff").encode()  # joined files keep their byte-order marks
        input_limits.check_json_depth(data)
        try:
            row = orjson.loads(data)
        except orjson.JSONDecodeError as error:
            try:  # Python's own JSON has NaN and Infinity, which here mean no value
                row = orjson.loads(json.dumps(json.loads(_whole_characters(data), parse_constant=lambda _: None)))
            except ValueError:
                raise ValueError(f"row {number} is not JSON: {error.msg}") from None
        yield number, row


def _parquet(stream: io.BufferedReader) -> Rows:
    import pyarrow.parquet as pq

    batches = pq.ParquetFile(stream, page_checksum_verification=True).iter_batches(1024)
    yield from enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1)


def _table(stream: io.BufferedReader, layout: Layout) -> Rows:
    header, rows = spreadsheet.read_table(_text(stream), layout.names_an_item)
    if header is None or not layout.names_an_item(header.names):
        first = f"; it starts with {header.names}" if header else ""
        fault = f"no header names the columns text; or context and continuation; or query, choices and gold{first}"
        raise RowError(fault, NAME_THE_COLUMNS)
    names = [name.lower() for name in header.names]
    mapped = [path.lower() for role in ("choices", "messages") for path in layout.columns.get(role, ())]
    lists = [name for name in names if name in (*_LIST_COLUMNS, *_MAYBE_LISTS, *(mapped if len(mapped) == 1 else ()))]
    for number, (line, cells) in enumerate(rows, 1):
        yield number, _with_lists(dict(zip(names, header.fit(line, cells), strict=True)), lists, number)


def _with_lists(row: Row, names: list[str], number: int) -> Row:
    for name in names:
        if name in _LIST_COLUMNS or not row[name] or row[name].startswith(("[", "{")):
            try:
                row[name] = orjson.loads(_whole_characters(row[name].encode()) or b"null")
            except orjson.JSONDecodeError:
                raise ValueError(f'{name} in row {number} is not a JSON list, such as ["yes", "no"]') from None
    return row


def _lines(stream: io.BufferedReader) -> Rows:
    yield from enumerate(({"text": line.rstrip()} for line in _filled_lines(stream)), 1)


def _filled_lines(stream: IO[bytes]) -> Iterator[str]:
    return (line for line in input_limits.bounded_lines(_text(stream)) if not line.isspace())


def _text(stream: IO[bytes]) -> IO[str]:
    return io.TextIOWrapper(stream, encoding="utf-8-sig")


_READERS: dict[str, Callable[..., Rows]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".parquet": _parquet,
    ".csv": _table,
    ".tsv": _table,
    ".txt": _lines,
}
