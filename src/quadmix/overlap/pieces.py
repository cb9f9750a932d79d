"""The pieces of a benchmark's row that a page may quote: the item, its question, a quiz made of it, each field.

A row comes as one string: the whole item, then each text field of its source row, with U+001F between them.
"""

import re
from collections.abc import Iterable, Iterator

SEPARATOR = "\x1f"
Row = list[str]  # the item, then the fields
# The kinds of piece. The later the kind, the longer a piece must be to count as evidence.
ITEM, QUESTION, FIELD = range(3)

_LONG = 300  # characters; a longer piece is found by its n-grams
_LONG_QUESTION = 160
_LONG_QUIZ = 70  # characters; a quiz this long needs no more options
_QUIZ_OPTIONS = 5
_NEAR_FIELDS = 12  # options are sought this far from their question
_QUESTION = re.compile(r"\n(?i:question|q|problem) ?\d*:\s*")
_LABEL = re.compile(r"[^:\n]{1,30}:\s+")


def distinct_rows(rows: Iterable[str]) -> Iterator[Row]:
    """Without repeats. Where a row gives several items, as a chat does, only the first keeps the fields."""
    seen: set[str] = set()
    previous: Row = []
    for row in rows:
        texts = row.split(SEPARATOR)
        if texts[0] in previous and set(texts) == set(previous):
            row = texts[0]
        if row not in seen:
            seen.add(row)
            yield texts[:1] if row is texts[0] else texts
        previous = texts


def passages(row: Row) -> list[str]:
    """The item, and the fields that are not in it."""
    item = row[0]
    return [item, *[field for field in row[1:] if not (item.startswith(field) or field in item)]]


def pieces(row: Row) -> dict[str, int]:
    """Each piece with its kind. A piece of several kinds has the first."""
    item, *fields = row
    found = {field: FIELD for field in fields if len(field) < _LONG or not (item.startswith(field) or field in item)}
    if len(item) < _LONG and "\n" in item:  # the first line may be an instruction
        rest = item.partition("\n")[2].lstrip()
        found[_unlabelled(rest.partition("\n")[0])] = FIELD
        found[rest] = QUESTION
    for question, options in _questions(item, fields):
        found[question] = QUESTION
        for first, option in enumerate(options):  # options may be shuffled, or follow a field such as the subject
            quiz = f"{question}\n{option}"
            found[quiz] = QUESTION
            if len(quiz) < _LONG_QUIZ and len(options) > 1:
                for second in options:
                    if second is not option:
                        found[f"{quiz}\n{second}"] = QUESTION
                for later in options[first + 1 : first + _QUIZ_OPTIONS]:
                    found[quiz := f"{quiz}\n{later}"] = QUESTION
    found[item] = ITEM
    return found


def _questions(item: str, fields: list[str]) -> list[tuple[str, list[str]]]:
    """Each short question, with the texts that may be its options."""
    questions = []
    if len(parts := _QUESTION.split("\n" + item[-2 * _LONG :])) > 1:
        question, *lines = parts[-1].split("\n")
        questions.append((question, [line for line in lines if line]))
    fields = fields or [item]
    opening = None  # the longest field that the item opens with: its question, unless the item is a chat's reply
    for field in fields:
        if (opening is None or len(field) > len(opening)) and item.startswith(field.rstrip()):
            opening = field
    opening = fields[0] if opening is None else opening
    for index, field in enumerate(fields):
        if field.rstrip().endswith(("?", "？", "؟")):
            field = field.rstrip().rpartition("\n")[2]
        elif field is not opening:
            continue
        if len(field) < _LONG_QUESTION:
            near = fields[max(index - _NEAR_FIELDS, 0) : index] + fields[index + 1 : index + 1 + _NEAR_FIELDS]
            options = [other for other in near if len(other) < _LONG_QUESTION]
            questions.append((field, options))
            if ":" in field:
                questions.append((_unlabelled(field), options))
    return questions


def _unlabelled(text: str) -> str:
    label = _LABEL.match(text)
    return text[label.end() :] if label else text
