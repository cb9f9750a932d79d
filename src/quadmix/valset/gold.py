"""Which option a multiple-choice label names.

A label may be the option's text, its letter, or its number from 0 or from 1. `readings` lists those that are possible
for one row, and `candidates` narrows them by what fits the whole column.
"""

import re
from collections.abc import Sequence, Set
from string import ascii_uppercase
from typing import Any

FROM_0, FROM_1 = "from 0", "from 1"
_NUMBER = re.compile(r"\d{1,9}(\.0)?")
_LETTER = re.compile(r"\(?([A-Za-z])[.):]{0,2}")
_LETTER_AND_TEXT = re.compile(r"\(?([A-Z])[.):]{1,2}\s*(.+)", re.DOTALL)
_LIKE_A_LABEL = re.compile(r"-?\d+(\.0)?|(?i:option|choice)\W*\w|\W*[a-z]\W*|\W*(?:[A-J]\W*)+")


def is_number(label: Any) -> bool:
    return bool(_NUMBER.fullmatch(str(label).strip()))


def looks_like_label(answer: Any, choices: Sequence[str]) -> bool:
    """Whether an answer that names no option still means to, as `E`, `-1` or `A, C` do. Among numbers, 7 does not."""
    return bool(_LIKE_A_LABEL.fullmatch(str(answer).strip())) and not all(map(is_number, (answer, *choices)))


def letter_index(label: Any) -> int | None:
    """0 for `A`, `a.` or `(A)`, and so on."""
    letter = _LETTER.fullmatch(str(label).strip())
    return ascii_uppercase.index(letter[1].upper()) if letter else None


def readings(label: Any, choices: Sequence[str], names: Sequence[str] = ()) -> dict[str, int]:
    """The option's index under each way to read the label. `names` are the options' own labels, where they have any."""
    given = str(label).strip()
    if given in names:
        return {"name": names.index(given)}
    texts = [choice.strip() for choice in choices]
    if isinstance(label, bool):
        words = ("yes", "true") if label else ("no", "false")
        given = next((text for text in texts if text.lower() in words), given)
    found = {"text": texts.index(given) if given in texts else None, "letter": letter_index(given)}
    if (both := _LETTER_AND_TEXT.fullmatch(given)) and both[2] in texts:
        found["letter"] = letter_index(both[1])
    if is_number(given):
        found |= {FROM_0: int(float(given)), FROM_1: int(float(given)) - 1}
    return {way: index for way, index in found.items() if index is not None and 0 <= index < len(choices)}


def candidates(found: dict[str, int], fitting: Set[str], base: str | None, typed_number: bool) -> set[int]:
    """The options that a label may still name.

    `fitting` are the ways that fit its whole column: none where that is unknown, or the column is mixed. `base` is how
    the layout counts unless the column shows otherwise. A `typed_number` that can be an index is not an option's text.
    """
    other_bases = {FROM_0, FROM_1} - {base}
    ways = found.keys() & fitting if fitting else found.keys() - other_bases
    if base in ways:
        ways = {base} if typed_number else ways - other_bases
    return {found[way] for way in ways}
