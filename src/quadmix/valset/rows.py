"""From the rows of a target's file to its items, each with its task, passage and side of the split.

Rows stream one at a time. Unless the caller gives an extractor, each row's own columns say what kind of item it is.
"""

import math
import unicodedata
from collections.abc import Iterator, Mapping
from importlib.resources.abc import Traversable
from itertools import repeat
from typing import Any

import orjson

from quadmix.base.messages import reason
from quadmix.base.names import suffix
from quadmix.base.progress import log
from quadmix.errors import QuadmixError
from quadmix.io import input_limits
from quadmix.io.tables import FORMATS, open_table
from quadmix.io.tables.rows import whole_characters
from quadmix.valset.items import NAME_THE_COLUMNS, Extractor, Item, Row, RowError, extractor_for, filled
from quadmix.valset.layouts import OPTION_LISTS, SOLUTIONS, WRONG_LISTS, Layout, worked_solution

_TASK_COLUMNS = ("task", "task_label", "cluster")
_LIST_COLUMNS = ("choices", "options", "context_options", "conversations", "messages")
_MAYBE_LISTS = (*OPTION_LISTS, *WRONG_LISTS, "answers", "contexts")
_DESCRIBING = {
    *(*_TASK_COLUMNS, "category", "subject", "type", "split", "level", "language", "url", "from", "role", "model_name"),
    *("id", "idx", "uid", "uuid", "hash", "task_id", "question_id", "source_id", "passage_id", "tool_call_id"),
    *("delimiter", "continuation_delimiter", "held_out", "loss_strategy"),
}
_EXPLAINING = frozenset((*SOLUTIONS, "test", "question_concat", "ctx_a", "ctx_b"))
_LONG_TEXT = 60  # characters
_SIDES = {"true": True, "1": True, "false": False, "0": False, "none": None, "": None}


def read_items(
    file: Traversable,
    task: str,
    extractor: Extractor | None = None,
    delimiter: str | None = None,
    categories: dict[str, str] | None = None,
    columns: Mapping[str, str] | None = None,
    sources: bool = True,
) -> Iterator[Item]:
    """The items of `file`, all under `task`.

    Without an `extractor`, each row's columns say what it is, and may give its task, passage, side and delimiter,
    and a category, which goes into `categories`. `columns` gives a role, such as context, the user's own column.
    Without `sources`, `Item.source` is left empty, which is faster.
    """
    number, labels = 0, _Labels({} if categories is None else categories)
    layout: Layout = Layout(lambda: (_tidied(row) for _, row in _rows(file, layout) if isinstance(row, dict)), columns)
    unread = _Unread(file, layout)
    try:
        for number, row in _rows(file, layout):
            if not isinstance(row, dict):
                raise RowError("it is not an object with named fields")
            label, between, passage, side = task, delimiter, "", None
            given = row if extractor else _tidied(row)
            fields = _text_fields(given, []) if sources else []
            if not extractor:
                row = layout.standard(given)
                label, between, passage, side = _describe_row(row, task, labels)
            found = list((extractor or extractor_for(row))(row, between)) or [Item("", "", "")]
            if not extractor:
                unread.check(given, found[0])
            for turn, item in enumerate(found):
                name = f"{label}/{number}.{turn + 1}" if turn else f"{label}/{number}"
                context, continuation, own_passage, _, _, _, is_turn, _, wrong, _ = item
                input_limits.check_size(len(whole := context + continuation))
                source = "\x1f".join([whole, *[field for field in fields if field != whole]]) if sources else ""
                group, solution = passage or own_passage, worked_solution(row, whole)
                yield Item(context, continuation, group, label, name, side, is_turn, source, wrong, solution)
    except RowError as error:
        where = f", row {number}" if number else ""
        raise QuadmixError(f"{file}{where}: {error}. {error.remedy}.") from None
    except UnicodeError:
        raise QuadmixError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, ValueError) as error:
        where = f" after row {number}" if number else ""
        raise QuadmixError(f"{file} cannot be read{where} ({reason(error)}). Mend or replace it.") from None


def _text_fields(value: dict[str, Any] | list[Any] | tuple[Any, ...], found: list[str]) -> list[str]:
    """Adds to `found` the texts of a row at any depth, in order, except those that only describe the row."""
    for name, inner in value.items() if isinstance(value, dict) else zip(repeat(""), value):
        if isinstance(inner, str):
            if inner and name not in _DESCRIBING:
                found.append(inner)
        elif isinstance(inner, (dict, list, tuple)):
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
        if not (named := filled(row, _TASK_COLUMNS)):
            return ""
        label = str(next(iter(named.values()))).strip()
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


def is_readable(name: str) -> bool:
    return suffix(name) in FORMATS


def _rows(file: Traversable, layout: Layout) -> Iterator[tuple[int, Any]]:
    """Each row with its number, from 1. In CSV, a cell that holds a list is JSON."""
    if not is_readable(file.name):
        raise QuadmixError(f"{file} is of no known type. Give a {', '.join(FORMATS)}, .pt or .valset file.")
    with open_table(file, layout.names_an_item) as (rows, header):
        if header is None:
            yield from rows
            return
        if not layout.names_an_item(header.names):
            first = f"; it starts with {header.names}" if header.names else ""
            fault = f"no header names the columns text; or context and continuation; or query, choices and gold{first}"
            raise RowError(fault, NAME_THE_COLUMNS)
        names = [name.lower() for name in header.names]
        mapped = [path.lower() for role in ("choices", "messages") for path in layout.columns.get(role, ())]
        known = (*_LIST_COLUMNS, *_MAYBE_LISTS, *(mapped if len(mapped) == 1 else ()))
        lists = [name for name in names if name in known]
        for number, (line, cells) in enumerate(rows, 1):
            yield number, _with_lists(dict(zip(names, header.fit(line, cells), strict=True)), lists, number)


def _with_lists(row: Row, names: list[str], number: int) -> Row:
    for name in names:
        if name in _LIST_COLUMNS or not row[name] or row[name].startswith(("[", "{")):
            try:
                row[name] = orjson.loads(whole_characters(row[name].encode()) or b"null")
            except orjson.JSONDecodeError:
                raise ValueError(f'{name} in row {number} is not a JSON list, such as ["yes", "no"]') from None
    return row
