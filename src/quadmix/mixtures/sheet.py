"""One table of runs in a CSV file: an id column and columns of numbers."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quadmix.errors import QuadmixError
from quadmix.mixtures.law import Floats

# Columns that label a run, best id first. RegMix has `index`; Olmix has `run` or `run_id`, and may add the others.
LABELS = ("run", "run_id", "id", "name", "run_name", "index")

_MISSING = frozenset({"", "-", "–", "—", "na", "n/a", "#n/a", "none", "null", "missing", "failed"})
_WITH_UNIT = re.compile(r"\W*\d+[.,]\d+\D*")  # a measurement, so its column is not mere text
_FORMULA_START = ("=", "+", "-", "@", "\t", "\r")


def name_key(name: str) -> str:
    """What stays of a column's name through a change of letter case or spacing, or through `to_csv`."""
    return re.sub(r"[\s_]+", "_", name.strip().removeprefix("'").casefold())


@dataclass(frozen=True)
class Sheet:
    path: Path
    header: list[str]
    rows: list[list[str]]  # as wide as the header
    lines: list[int]  # where each row is in the file

    @classmethod
    def read(cls, path: Path) -> "Sheet":
        try:
            text = path.read_text(encoding="utf-8-sig")
            separator = max(",;\t|", key=lambda candidate: _usual_width(_split(text, candidate, limit=50)))
            rows = _split(text, separator)
        except FileNotFoundError:
            raise QuadmixError(f"{path} does not exist. Check the path.") from None
        except (OSError, UnicodeError, csv.Error) as error:
            raise QuadmixError(f"{path} cannot be read ({error}). Give a table saved as CSV in UTF-8.") from None
        # A title above the header and a remark below the table are narrower than the table.
        width = _usual_width(rows)
        wide = [place for place, (_, cells) in enumerate(rows) if _width(cells) >= max(width, 2)]
        labelled = (place for place in wide[:5] if any(name_key(cell) in LABELS for cell in rows[place][1]))
        top = next(labelled, min(wide, default=len(rows)))
        if top >= len(rows) - 1:
            raise QuadmixError(f"{path} holds no table. It needs a header, then a row for each run, with its id.")
        header = rows[top][1]
        body = [row for row in rows[top + 1 :] if row[1] != header and (_width(row[1]) > 1 or len(row[1]) > 1)]
        for line, cells in body:
            if _width(cells) > len(header) or len(cells) < _width(header):
                raise QuadmixError(
                    f"{path}, line {line}, has {len(cells)} cells, but the header has {_width(header)}. Mend that row."
                )
        if twice := [name for name, count in Counter(filter(None, header)).items() if count > 1]:
            raise QuadmixError(f"{path} has two columns named {twice[0]!r}. Check its header, and rename one.")
        padded = [cells[: len(header)] + [""] * (len(header) - len(cells)) for _, cells in body]
        return cls(path, header, padded, [line for line, _ in body])

    def column(self, place: int) -> list[str]:
        return [cells[place] for cells in self.rows]

    def labels(self) -> dict[str, int]:
        """The place of each column named in LABELS, best id first."""
        keys = [name_key(name) for name in self.header]
        return {label: keys.index(label) for label in LABELS if label in keys}

    def numbers(self, id_place: int | None) -> tuple[list[str], Floats, list[str]]:
        """The names and values [rows, columns] of the columns of numbers, and the names of the columns without any."""
        skipped = {id_place, *self.labels().values()}
        places = [
            place
            for place, name in enumerate(self.header)
            if place not in skipped and name and not name.startswith("Unnamed: ")  # pandas' row numbers
        ]
        names, columns, wordy = [], [], []
        for place in places:
            cells = self.column(place)
            # Beside decimal points, a comma could group thousands.
            decimal_comma = not any("." in cell for cell in cells)
            values = [_number(cell.replace(",", ".") if decimal_comma else cell) for cell in cells]
            numberless = all(value is None or math.isnan(value) for value in values)
            if None in values and numberless and not any(map(_WITH_UNIT.fullmatch, cells)):
                wordy.append(self.header[place])
            elif None in values:
                row = values.index(None)
                raise QuadmixError(
                    f"{self.path}, line {self.lines[row]}: {cells[row]!r} in {self.header[place]!r} is not a plain "
                    "number like the others. Write it as 0.25 or 25%, or leave it empty."
                )
            else:
                names.append(self.header[place])
                columns.append(values)
        if not names or not self.rows:
            raise QuadmixError(f"{self.path} has no column of numbers. It needs one for each domain or loss.")
        return names, np.array(columns, dtype=np.float64).T, wordy


def _split(text: str, separator: str, limit: int | None = None) -> list[tuple[int, list[str]]]:
    """The rows that hold anything, with their line numbers."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows = []
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            rows.append((reader.line_num, cells))
        if len(rows) == limit:
            break
    return rows


def _width(cells: list[str]) -> int:
    return next(place for place in range(len(cells), 0, -1) if cells[place - 1])


def _usual_width(rows: list[tuple[int, list[str]]]) -> int:
    """The commonest width. 0 if the first row that has it, or more, is no header, as when split at decimal commas."""
    widths = [_width(cells) for _, cells in rows]
    usual = max(Counter(widths).items(), key=lambda item: (item[1] * (item[0] > 1), item[0]), default=(0, 0))[0]
    header = next((cells for width, (_, cells) in zip(widths, rows, strict=True) if width >= usual), [])
    return 0 if any(mark in cell for cell in header[:1] for mark in ";\t") else usual


def _number(cell: str) -> float | None:
    try:
        return float(cell)
    except ValueError:
        if cell.casefold() in _MISSING:
            return math.nan
    try:
        return float(cell.replace("−", "-").removesuffix("%")) / (100 if cell.endswith("%") else 1)
    except ValueError:
        return None


def to_csv(header: Sequence[str], rows: Iterable[Sequence[str | float]]) -> bytes:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in (header, *rows):
        writer.writerow(_inert(cell) if isinstance(cell, str) else f"{cell:.9g}" for cell in row)
    return text.getvalue().encode()


def _inert(text: str) -> str:
    return f"'{text}" if text.startswith(_FORMULA_START) and not re.fullmatch(r"-?[\d.]+", text) else text
