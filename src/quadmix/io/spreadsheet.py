"""CSV and TSV as people save them: where the header is, how cells are separated and quoted, how numbers are spelt.

Corpora, targets and run tables all go by these rules. A fault is a ValueError, to which the reader adds the file.
"""

import csv
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import IO, Any

from quadmix.io import input_limits

HEAD_BYTES = 4 << 20  # of a file, from which its header and its quoting are judged

_SEPARATORS = "\t;|,"  # where two fit, the one that is rarer in text wins
_NO_SEPARATOR = "\x1f"  # a lone column has none, so its commas are text
_TITLE_ROWS, _SAMPLE_LINES = 20, 100
_NOT_A_NAME = re.compile(r"[+-]?\d*[.,]\d+|.{200,}", re.DOTALL)

_MISSING = frozenset({"", "-", "–", "—", "na", "n/a", "#n/a", "none", "null", "missing", "failed"})
_GROUPED = re.compile(r"[+−-]?[1-9]\d{0,2}(,\d{3})+\s*%?")
_WITH_COMMA = re.compile(r"[+−-]?\d*,\d+([eE][+-]?\d+)?\s*%?")
# Spreadsheets may trim a cell before they judge it, and some take the full-width signs too.
_FORMULA = re.compile(r"(?!-[\d.]+\Z)(?:[\t\r\n]|\s*[-=+@\uff1d\uff0b\uff0d\uff20])")

Row = tuple[int, list[str]]  # the cells, with the number of their last line


@dataclass(frozen=True)
class Header:
    names: list[str]  # trimmed; a column may have an empty one
    line: int  # its last, from 1
    separator: str
    padded: bool = False  # a space follows each separator, and is not part of the cell
    quoted: bool = True  # many TSV files quote nothing

    @property
    def cell_pattern(self) -> str:
        """A regular expression for one cell. A quoted one may be cut off by the end of the text."""
        plain = f"[^{self.separator}\r\n]*+"
        return " *+" * self.padded + (f'(?:"[^"]*+(?:""[^"]*+)*+(?:" *+|\\Z)|(?!"){plain})' if self.quoted else plain)

    def fit(self, line: int, cells: list[str]) -> list[str]:
        """As many cells as there are names. Only empty ones at the end may be spare or lacking."""
        if _width(cells) > len(self.names) or len(cells) < _width(self.names):
            raise ValueError(self.mismatch(f"line {line}", len(cells)))
        return cells[: len(self.names)] + [""] * (len(self.names) - len(cells))

    def mismatch(self, row: str, cells: int) -> str:
        cause = "it may be cut short" if cells < len(self.names) else "a cell that holds the separator needs quotes"
        return f"{row} has {cells} cells, but the header has {_width(self.names)}; {cause}"


def find_header(head: Sequence[str], is_header: Callable[[list[str]], bool]) -> Header | None:
    """The first row that `is_header` accepts, or else any, with a preference for one as wide as the rows below it.

    `head` is the file's first lines, with their ends. None means that they are blank.
    """
    if "\0" in "".join(head[:1]):
        raise ValueError("it is not UTF-8 text")
    csv.field_size_limit(max(input_limits.ROW_BYTES, csv.field_size_limit()))
    candidates = []
    for separator in _SEPARATORS:
        rows = list(_split(head[:_SAMPLE_LINES], delimiter=separator, skipinitialspace=True))
        for index, (line, cells) in enumerate(rows[:_TITLE_ROWS]):
            names, below = [cell.strip() for cell in cells], [cells for _, cells in rows[index + 1 :]]
            accepted = not any(map(_NOT_A_NAME.fullmatch, names)) and is_header(names)
            fits = max(_usual(map(_width, below)), 2) <= _width(names) <= _usual(map(len, below))
            rank = accepted and fits, accepted, fits, -line, _width(names), len(names)
            candidates.append((rank, Header(names, line, separator if len(names) > 1 else _NO_SEPARATOR)))
    if not candidates:
        return None
    header = max(candidates, key=lambda candidate: candidate[0])[1]
    if twice := [name for name, count in Counter(filter(None, header.names)).items() if count > 1]:
        raise ValueError(f"it has two columns named {twice[0]!r}")
    after_separators = head[header.line - 1].rstrip(f" \r\n{header.separator}").split(header.separator)[1:]
    header = replace(header, padded={piece[:1] for piece in after_separators} == {" "})
    if header.separator not in ("\t", _NO_SEPARATOR):
        return header
    # Where nothing is quoted, the texts' own quotation marks show it by breaking CSV's rules.
    well_quoted = f"(?:{header.cell_pattern}(?:[{header.separator}\r\n]|\\Z))*+"
    return replace(header, quoted=re.fullmatch(well_quoted, "".join(head[header.line :])) is not None)


def read_table(text: IO[str], is_header: Callable[[list[str]], bool]) -> tuple[Header | None, Iterator[Row]]:
    """The header, and the rows below it that are neither blank nor the header again."""
    lines, head, size = input_limits.bounded_lines(text), list[str](), 0
    while size < HEAD_BYTES and (line := next(lines, "")):
        head.append(line)
        size += len(line)
    if (header := find_header(head, is_header)) is None:
        return None, iter(())
    rows = _split(
        islice(chain(head, lines), header.line, None),
        header.line,
        delimiter=header.separator,
        skipinitialspace=header.padded,
        quoting=csv.QUOTE_MINIMAL if header.quoted else csv.QUOTE_NONE,
        strict=True,
    )
    return header, (row for row in rows if [cell.strip(" \ufeff") for cell in row[1]] != header.names)


def _split(lines: Iterable[str], lines_before: int = 0, **dialect: Any) -> Iterator[Row]:
    reader, done = csv.reader(lines, **dialect), lines_before
    try:
        for cells in reader:
            done = lines_before + reader.line_num
            if any(map(str.strip, cells)):
                yield done, cells
    except csv.Error as error:
        input_limits.check_size(csv.field_size_limit() + 1 if "field limit" in str(error) else 0)
        raise ValueError(broken_quotes(f"line {done + 1}")) from None


def broken_quotes(row: str) -> str:
    return f'{row} has a quoted cell that does not close properly; it is cut short, or a " in it is not doubled'


def _width(cells: list[str]) -> int:
    return next((index for index in range(len(cells), 0, -1) if cells[index - 1].strip()), 0)


def _usual(widths: Iterable[int]) -> int:
    return max(((count, width) for width, count in Counter(widths).items()), default=(0, 0))[1]


def shows_decimal_commas(cells: Iterable[str]) -> bool:
    """Whether some comma cannot be one between thousands, as that of 1,234 could."""
    return any(_WITH_COMMA.fullmatch(cell) and not _GROUPED.fullmatch(cell) for cell in map(str.strip, cells))


def parse_numbers(cells: Sequence[str], decimal_commas: bool) -> list[float | None]:
    """One column's values: NaN where a cell says that it has none, and None where it is no number.

    Beside a decimal point, a comma is never taken for one.
    """
    if decimal_commas and not any("." in cell for cell in cells):
        cells = [cell.replace(",", ".") for cell in cells]
    return [_number(cell.strip()) for cell in cells]


def _number(cell: str) -> float | None:
    if cell.casefold() in _MISSING:
        return math.nan
    try:
        return float(cell.replace("−", "-").removesuffix("%")) / (100 if cell.endswith("%") else 1)
    except ValueError:
        return None


def to_csv(header: Sequence[str], rows: Iterable[Sequence[str | float]]) -> bytes:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    return "".join(",".join(map(_cell, row)) + "\n" for row in chain([header], rows)).encode()


def _cell(value: str | float) -> str:
    if not isinstance(value, str):
        return str(value) if isinstance(value, int) else f"{value:.9g}"
    text = f"'{value}" if _FORMULA.match(value) else value
    # Unlike `csv.writer`, this quotes every separator that a spreadsheet may split at, so no formula starts mid-cell.
    return '"' + text.replace('"', '""') + '"' if re.search(f'[{_SEPARATORS}"\r\n]', text) else text
