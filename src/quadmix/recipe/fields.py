"""Strict reading of a recipe's JSON, which people edit by hand: a misspelt or repeated key is an error."""

import json
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

from quadmix.base.messages import listed, nearest
from quadmix.errors import QuadmixError
from quadmix.io import input_limits, spreadsheet


def read_strictly(path: Path) -> Any:
    """Unlike `read_json`, this sees a key that is given twice, and reads the NaN that Python writes."""
    try:
        with path.open("rb") as file:
            data = file.read(input_limits.ROW_BYTES + 1)
        input_limits.check_size(len(data), "it")
        input_limits.check_json_depth(data)
        return json.loads(data.decode("utf-8-sig"), object_pairs_hook=each_key_once)
    except FileNotFoundError:
        raise QuadmixError("The file does not exist. Check the path.") from None
    except (OSError, ValueError) as error:
        raise QuadmixError(f"The file cannot be read as UTF-8 JSON ({error}). Mend or replace it.") from None


def each_key_once(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    if len(entries := dict(pairs)) < len(pairs):
        raise QuadmixError(f"{Counter(name for name, _ in pairs).most_common(1)[0][0]!r} is given twice. Remove one.")
    return entries


def as_object(value: Any, what: str) -> dict[str, Any]:
    """An object whose keys are the user's own names."""
    if not isinstance(value, Mapping):
        raise QuadmixError(f"{what} is missing or is not a JSON object. Give an object keyed by name.")
    return dict(value)


def as_fields(value: Any, what: str, known: Collection[str] | None = None) -> dict[str, Any]:
    """An object whose keys are the format's, in lower case. A misspelt key must not pass for its default."""
    entries = each_key_once([(name.strip().lower(), entry) for name, entry in as_object(value, what).items()])
    if known is not None:
        check_keys(entries, what, known)
    return entries


def check_keys(keys: Collection[str], what: str, known: Collection[str]) -> None:
    if unknown := [key for key in keys if key not in known]:
        remedy = nearest(unknown[0], known) or f" Remove it; the keys are {listed(list(known))}."
        raise QuadmixError(f"{what} has the unknown key {unknown[0]!r}.{remedy}")


def as_number(value: Any, what: str) -> float:
    if isinstance(value, str):
        number = spreadsheet.parse_numbers([value], spreadsheet.shows_decimal_commas([value]))[0]
    else:
        number = float(str(value)) if isinstance(value, Real) and not isinstance(value, bool) else None
    if number is None:
        raise QuadmixError(f"{what} is {'missing' if value is None else repr(value)}. Give a number, such as 0.5.")
    return number
