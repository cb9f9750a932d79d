"""One table of runs in a CSV file: an id column and columns of numbers."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quadmix.base.arrays import Floats
from quadmix.base.names import folded
from quadmix.errors import QuadmixError
from quadmix.io import input_limits, spreadsheet

# Columns that label a run, best id first. RegMix has `index`; Olmix has `run` or `run_id`, and may add the others.
LABELS = ("run", "run_id", "id", "name", "run_name", "index")

_WITH_UNIT = re.compile(r"\W*\d+([.,\s']\d{3})*[.,]\d+\D*")  # a measurement, so its column is not mere text


def name_key(name: str) -> str:
    """What stays of a column's name through a change of letter case or spacing, or in `to_csv`."""
    return re.sub(r"[\s_]+", "_", folded(name).removeprefix("'"))


@dataclass(frozen=True)
class Sheet:
    path: Path
    header: list[str]
    rows: list[list[str]]  # as wide as the header
    lines: list[int]  # where each row is in the file
    decimal_commas: bool

    @classmethod
    def read(cls, path: Path) -> "Sheet":
        try:
            with path.open(encoding="utf-8-sig") as text:
                header, below = spreadsheet.read_table(text, _has_label)
                body = [(line, cells) for line, cells in below if len(cells) > 1]  # a lone cell is a remark
            if not (header and body):
                raise QuadmixError(f"{path} holds no table. It needs a header, then a row for each run, with its id.")
            rows = [[cell.strip() for cell in header.fit(line, cells)] for line, cells in body]
        except FileNotFoundError:
            raise QuadmixError(f"{path} does not exist. Check the path.") from None
        except (OSError, ValueError) as error:
            raise QuadmixError(f"{path} cannot be read ({error}). Mend it, and save it as CSV in UTF-8.") from None
        decimal_commas = header.separator == ";" or any(map(spreadsheet.shows_decimal_commas, rows))
        return cls(path, header.names, rows, [line for line, _ in body], decimal_commas)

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
        if len(places) > (most := input_limits.LABELS):
            raise QuadmixError(f"{self.path} has {len(places):,} columns. Give up to {most:,} domains or losses.")
        names, columns, wordy = [], [], []
        for place in places:
            cells = self.column(place)
            values = spreadsheet.parse_numbers(cells, self.decimal_commas)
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


def _has_label(names: list[str]) -> bool:
    return sum(map(bool, names)) > 1 and any(name_key(name) in LABELS for name in names)
