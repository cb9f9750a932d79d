"""Parse and format counts such as 30B, 1.2M and 500k."""

import re

from quadmix.errors import QuadmixError

_UNITS = {"T": 10**12, "B": 10**9, "M": 10**6, "k": 10**3, "": 1}
_SIZE = re.compile(r"(\d+\.?\d*(?:e\d+)?)\s*([tbmk]?)", re.IGNORECASE)


def parse_size(size: float | str) -> int:
    if match := _SIZE.fullmatch(str(size).strip().replace("_", "")):
        count = float(match[1]) * {unit.lower(): scale for unit, scale in _UNITS.items()}[match[2].lower()]
        if 1 <= count < 1e18:
            return round(count)
    raise QuadmixError(f"{size!r} is not a size. Give a positive number such as 30B, 1.2M or 500k.")


def format_size(count: float) -> str:
    for unit, scale in _UNITS.items():
        if count >= scale * 0.9995:
            return f"{count / scale:.3g}{unit}"
    return f"{count:.3g}"
