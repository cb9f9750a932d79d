"""Options that give a number to each name: `--task-weight`, `--min-share` and `--max-share`.

An item is `VALUE`, `NAME=VALUE` or `PATTERN=VALUE`, and for tasks also `FAMILY=VALUE`. Where items overlap, the one
that covers the fewest names wins, so their order matters only between equals.
"""

import math
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

import numpy as np

from quadmix.base.arrays import Floats
from quadmix.base.messages import listed, nearest
from quadmix.base.names import folded
from quadmix.config.options import NamedValues
from quadmix.errors import QuadmixError


def parse_task_weights(given: NamedValues | None, tasks: Sequence[str]) -> Floats:
    return named_values(given, tasks, 1.0, "--task-weight", families=True)


def named_values(
    given: NamedValues | None, names: Sequence[str], default: float, option: str, families: bool = False
) -> Floats:
    """One number for each name. A bare value or a pattern's goes to each name; a family's is split among its names."""
    pairs: list[tuple[str | None, object]]
    if isinstance(given, Mapping):
        pairs = [(str(name), value) for name, value in given.items()]
    else:
        items = [] if given is None else [given] if isinstance(given, str | int | float) else given
        parts = (str(item).rpartition("=") for item in items)
        pairs = [(name if equals else None, value) for name, equals, value in parts]
    rules = []
    for key, value in pairs:
        if key is None:
            breadth, covered, split = math.inf, list(range(len(names))), False
        elif len(covered := _equal(key, names)) == 1:
            breadth, split = 0, False
        else:
            covered, split = _covered(key, names, option, families)
            breadth = len(covered)
        rules.append((breadth, covered, split, _number(value, option)))

    values, taken = np.full(len(names), default, dtype=np.float64), set[int]()
    for _, covered, split, number in sorted(reversed(rules), key=lambda rule: rule[0]):
        if own := [index for index in covered if index not in taken]:
            values[own] = number / len(own) if split else number
            taken.update(own)
    return values


def _equal(key: str, names: Sequence[str]) -> list[int]:
    return [index for index, name in enumerate(names) if name == key] or [
        index for index, name in enumerate(names) if folded(name) == folded(key)
    ]


def _matching(pattern: str, names: Sequence[str]) -> list[int]:
    if not set(pattern) & set("*?["):
        return []
    return [index for index, name in enumerate(names) if fnmatchcase(folded(name), folded(pattern))]


def _family(start: str, names: Sequence[str]) -> list[int]:
    """The names that go on from `start` after a separator, as mmlu_law and mmlu:law do from mmlu."""
    member = re.compile(re.escape(folded(start)) + r"[\W_]")
    return [index for index, name in enumerate(names) if folded(start) and member.match(folded(name))]


def _covered(key: str, names: Sequence[str], option: str, families: bool) -> tuple[list[int], bool]:
    """The names that a pattern or a family covers, and whether it is a family."""
    if found := _matching(key, names):
        return found, False
    if families and not _equal(key, names):  # equal to two names, which differ in letter case
        if found := _family(key, names):
            return found, True
        parts = [_equal(part, names) or _matching(part, names) or _family(part, names) for part in key.split("+")]
        if all(parts):
            return sorted(set().union(*parts)), True
        key = key.split("+")[parts.index([])] or key
    raise QuadmixError(
        f"{option} names {key!r}, which is not known.{nearest(key, names)} Use a pattern with *, or one of: "
        f"{listed(names, 30)}."
    )


def _number(value: object, option: str) -> float:
    text = str(value).strip()
    try:
        number = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise QuadmixError(f"{option} cannot use {text!r}. Give NAME=VALUE or VALUE, such as 0.1 or 10%, not below 0.")
    return number
