"""Tables of runs, as RegMix and Olmix write them: one of mixtures and one of losses, joined by run id.

One table may hold both, with the losses to the right of the shares.
A file of no known table format is read as CSV. What is left out, such as a run in only one table, gets a note.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from quadmix.base.arrays import Floats
from quadmix.base.messages import first_few
from quadmix.base.names import folded, suffix
from quadmix.errors import QuadmixError
from quadmix.io import input_limits, spreadsheet
from quadmix.io.tables import SHARD_FORMATS, open_table

MIN_MIXTURES = 3  # two to fit on and one to hold out

_ROUNDED_SUM = 0.0101  # shares that miss 1 by less were only rounded
_WRONG_SUM = 0.05
# Columns that label a run, best id first. RegMix has `index`; Olmix has `run` or `run_id`, and may add the others.
LABELS = ("run", "run_id", "id", "name", "run_name", "index")

_WITH_UNIT = re.compile(r"\W*\d+([.,\s']\d{3})*[.,]\d+\D*")  # a measurement, so its column is not mere text


def name_key(name: str) -> str:
    """What stays of a column's name through a change of letter case or spacing, or in `to_csv`."""
    return re.sub(r"[\s_]+", "_", folded(name).removeprefix("'"))


@dataclass(frozen=True)
class Sheet:
    """One table of runs, as text: an id column and columns of numbers."""

    path: Path
    header: list[str]
    rows: list[list[str]]  # as wide as the header
    lines: list[int]  # where each row is in the file
    decimal_commas: bool

    @classmethod
    def read(cls, path: Path) -> "Sheet":
        try:
            with open_table(path, _has_label, None if suffix(path.name) in SHARD_FORMATS else ".csv") as table:
                header, below = (table.header, table.rows) if table.header else _as_cells(list(table.rows))
                body = [(line, cells) for line, cells in below if len(cells) > 1]  # a lone cell is a remark
            if not body:
                raise QuadmixError(f"{path} holds no table. It needs a header, then a row for each run, with its id.")
            rows = [[cell.strip() for cell in header.fit(line, cells)] for line, cells in body]
        except FileNotFoundError:
            raise QuadmixError(f"{path} does not exist. Check the path.") from None
        except (OSError, ValueError) as error:
            raise QuadmixError(f"{path} cannot be read ({error}). Mend it, and save it as CSV in UTF-8.") from None
        decimal_commas = header.separator == ";" or any(map(spreadsheet.shows_decimal_commas, rows))
        return cls(path, header.names, rows, [line for line, _ in body], decimal_commas)

    def column(self, index: int) -> list[str]:
        return [cells[index] for cells in self.rows]

    def without(self, names: list[str]) -> "Sheet":
        kept = [index for index, name in enumerate(self.header) if name not in names]
        rows = [[cells[index] for index in kept] for cells in self.rows]
        return replace(self, header=[self.header[index] for index in kept], rows=rows)

    def labels(self) -> dict[str, int]:
        """The index of each column named in LABELS, best id first."""
        keys = [name_key(name) for name in self.header]
        return {label: keys.index(label) for label in LABELS if label in keys}

    def numbers(self, id_index: int | None) -> tuple[list[str], Floats, list[str]]:
        """The names and values [rows, columns] of the columns of numbers, and the names of the columns without any."""
        skipped = {id_index, *self.labels().values()}
        indices = [
            index
            for index, name in enumerate(self.header)
            if index not in skipped and name and not name.startswith("Unnamed: ")  # pandas' row numbers
        ]
        if len(indices) > (most := input_limits.LABELS):
            raise QuadmixError(f"{self.path} has {len(indices):,} columns. Give up to {most:,} domains or losses.")
        names, columns, textual = [], [], []
        for index in indices:
            cells = self.column(index)
            values = spreadsheet.parse_numbers(cells, self.decimal_commas)
            numberless = all(value is None or math.isnan(value) for value in values)
            if None in values and numberless and not any(map(_WITH_UNIT.fullmatch, cells)):
                textual.append(self.header[index])
            elif None in values:
                row = values.index(None)
                raise QuadmixError(
                    f"{self.path}, line {self.lines[row]}: {cells[row]!r} in {self.header[index]!r} is not a plain "
                    "number like the others. Write it as 0.25 or 25%, or leave it empty."
                )
            else:
                names.append(self.header[index])
                columns.append(values)
        if not names or not self.rows:
            raise QuadmixError(f"{self.path} has no column of numbers. It needs one for each domain or loss.")
        return names, np.array(columns, dtype=np.float64).T, textual


def _as_cells(rows: list[tuple[int, Any]]) -> tuple[spreadsheet.Header, Iterator[spreadsheet.Row]]:
    """Rows with named fields, as CSV would hold them."""
    if not all(isinstance(row, dict) for _, row in rows):
        raise ValueError("a row is not an object with named fields")
    names = list(dict.fromkeys(name for _, row in rows for name in row))
    cells = ((line, ["" if row.get(name) is None else str(row[name]) for name in names]) for line, row in rows)
    return spreadsheet.Header(names, 0, ","), cells


def _has_label(names: list[str]) -> bool:
    return sum(map(bool, names)) > 1 and any(name_key(name) in LABELS for name in names)


@dataclass(frozen=True)
class Listed:
    """Every row of the table of mixtures, trained or not, with the losses that this same table holds."""

    ids: list[str]
    shares: Floats
    tasks: list[str]
    losses: Floats


@dataclass(frozen=True)
class Runs:
    """The runs that have losses. There may be none."""

    id_column: str
    ids: list[str]
    domains: list[str]
    tasks: list[str]
    shares: Floats  # [runs, domains]; each row sums to 1
    losses: Floats  # [runs, tasks]; NaN where missing
    listed: Listed
    unlisted: Sequence[str] = ()  # the ids that have losses but no mixture

    @classmethod
    def untrained(cls, domains: list[str], id_column: str = "run", listed: Listed | None = None) -> "Runs":
        shares, losses = np.empty((0, len(domains))), np.empty((0, 0))
        return cls(id_column, [], domains, [], shares, losses, listed or Listed([], shares, [], losses))

    @property
    def pending(self) -> Floats:
        """The mixtures that are listed but have no losses yet."""
        return self.listed.shares[~np.isin(self.listed.ids, self.ids)]


def read_runs(mixtures: Path, losses: Path | None, notes: list[str], may_be_untrained: bool = False) -> Runs:
    """The runs in both tables, in the order of `mixtures`. What is left out is added to `notes`."""
    mixture_sheet, losses = Sheet.read(mixtures), losses or mixtures
    one_table = losses.resolve() == mixtures.resolve()
    mixture_sheet, loss_sheet = _split(mixture_sheet) if one_table else (mixture_sheet, Sheet.read(losses))
    mixture_id, loss_id = _id_indices(mixture_sheet, loss_sheet or mixture_sheet)
    id_column = mixture_sheet.header[mixture_id] or "run"
    domains, shares = _numbers(mixture_sheet, mixture_id, notes)
    shares = _as_shares(mixture_sheet, domains, shares, notes)
    ids = mixture_sheet.column(mixture_id)
    listed = Listed(ids, shares, [], np.empty((len(ids), 0)))
    if loss_sheet is None:
        if may_be_untrained:
            return Runs.untrained(domains, id_column, listed)
        raise QuadmixError(f"{mixtures} has only shares. Give --losses, or add a column for each loss after them.")
    tasks, values = _numbers(loss_sheet, loss_id, notes)
    values[np.isinf(values)] = np.nan
    if one_table:
        listed = Listed(ids, shares, tasks, values)

    loss_ids = loss_sheet.column(loss_id)
    # A spreadsheet turns 007 into 7, so ids are compared loosely wherever that confuses no two of them.
    loose = all(len(set(map(_id_key, column))) == len(set(column)) for column in (ids, loss_ids))
    mixture_rows = _rows_by_id(mixture_sheet, [_id_key(run) if loose else run for run in ids], shares)
    loss_rows = _rows_by_id(loss_sheet, [_id_key(run) if loose else run for run in loss_ids], values)
    shared = [key for key in mixture_rows if key in loss_rows]
    if not shared:
        raise QuadmixError(
            f"No run id is in both {mixtures} ({first_few(ids)}) and {losses} ({first_few(loss_ids)}). Give the "
            "tables of the same runs."
        )
    for path, column, rows, other in (
        (mixtures, ids, mixture_rows, loss_rows),
        (losses, loss_ids, loss_rows, mixture_rows),
    ):
        if alone := [column[row] for key, row in rows.items() if key not in other]:
            notes.append(f"Left out runs that are only in {path.name}: {first_few(alone)}.")
    ids = [ids[mixture_rows[key]] for key in shared]
    shares, values = shares[[mixture_rows[key] for key in shared]], values[[loss_rows[key] for key in shared]]

    seen = np.isfinite(values)
    mixture = np.unique(shares, axis=0, return_inverse=True)[1]
    counts = np.array([len(set(mixture[column])) for column in seen.T])
    usable = counts >= MIN_MIXTURES
    if not usable.any() and may_be_untrained:
        return Runs.untrained(domains, id_column, listed)
    if not usable.any():
        raise QuadmixError(
            f"A fit needs losses for at least {MIN_MIXTURES} different mixtures, but {mixtures} and {losses} share "
            f"{counts.max()}. Add runs: about twice as many as there are domains."
        )
    if not usable.all():
        sparse = first_few(np.array(tasks)[~usable].tolist())
        notes.append(f"Left out losses measured on fewer than {MIN_MIXTURES} mixtures: {sparse}.")
    kept = seen[:, usable].any(axis=1)
    if gaps := np.array(ids)[~seen[:, usable].all(axis=1)].tolist():
        notes.append(f"Some runs lack a finite loss, and count only for the losses they have: {first_few(gaps)}.")
    return Runs(
        id_column=id_column,
        ids=np.array(ids)[kept].tolist(),
        domains=domains,
        tasks=np.array(tasks)[usable].tolist(),
        shares=shares[kept],
        losses=values[kept][:, usable],
        listed=listed,
        unlisted=[loss_ids[row] for key, row in loss_rows.items() if key not in mixture_rows],
    )


def _split(sheet: Sheet) -> tuple[Sheet, Sheet | None]:
    """One table as two. Its first columns of numbers add up to 1 or 100, and any others are losses."""
    names, values, textual = sheet.numbers(_id_indices(sheet, sheet)[0])
    count = int(_misses(np.nancumsum(values, axis=1)).mean(axis=0).argmin()) + 1
    # Shares within the rounding of the total may follow. An empty column is a loss that is not yet measured.
    while count < len(names) and np.fmax.reduce(np.abs(values[:, count])) <= _ROUNDED_SUM:
        count += 1
    return sheet.without(names[count:]), sheet.without(names[:count] + textual) if names[count:] else None


def read_candidates(path: Path, runs: Runs, notes: list[str]) -> tuple[str, list[str], Floats]:
    """A table of mixtures to predict: its id column's name, its ids, and its shares in the order of `runs.domains`."""
    sheet = Sheet.read(path)
    keys, domain_keys = [name_key(name) for name in sheet.header], [name_key(name) for name in runs.domains]
    if name_key(runs.id_column) in keys:
        id_index: int | None = keys.index(name_key(runs.id_column))
    else:
        id_index = next(iter(sheet.labels().values()), None if keys[0] in domain_keys else 0)
    names, values = _numbers(sheet, id_index, notes)
    indices = {name_key(name): index for index, name in enumerate(names)} | {name: at for at, name in enumerate(names)}
    order = [indices.get(domain, indices.get(key, -1)) for domain, key in zip(runs.domains, domain_keys, strict=True)]
    if missing := [domain for domain, index in zip(runs.domains, order, strict=True) if index < 0]:
        raise QuadmixError(f"{path} has no shares for {first_few(missing)}. Add those columns, with 0 where unused.")
    if unknown := [name for index, name in enumerate(names) if index not in order and np.nansum(values[:, index])]:
        raise QuadmixError(
            f"{path} has shares for {first_few(unknown)}, which no measured run has. Remove those columns."
        )
    shares = _as_shares(sheet, runs.domains, values[:, order], notes)
    if id_index is None:
        return runs.id_column, [str(row + 1) for row in range(len(shares))], shares
    return sheet.header[id_index] or runs.id_column, sheet.column(id_index), shares


def _id_indices(first: Sheet, second: Sheet) -> tuple[int, int]:
    first_labels, second_labels = first.labels(), second.labels()
    explicit = [[labels[label] for label in LABELS[:3] if label in labels] for labels in (first_labels, second_labels)]
    shared = [label for label in first_labels if label in second_labels]
    # Olmix's `index` is only a row number, so `run` beside `run_id` is a better pair than two `index` columns.
    if all(explicit) and not set(shared) & set(LABELS[:3]):
        return explicit[0][0], explicit[1][0]
    if shared:
        return first_labels[shared[0]], second_labels[shared[0]]
    if first_labels and second_labels and "index" not in first_labels | second_labels:
        return next(iter(first_labels.values())), next(iter(second_labels.values()))
    name = name_key(first.header[0])
    row_numbers = name in ("", "unnamed:_0") and all(cell.isdigit() for cell in first.column(0))
    if name == name_key(second.header[0]) and not row_numbers:
        return 0, 0
    raise QuadmixError(
        f"{first.path} and {second.path} share no id column: their headers begin {first_few(first.header[:2])} and "
        f"{first_few(second.header[:2])}. Give both a column named 'run'; rows are never joined by their order."
    )


def _id_key(run: str) -> str:
    whole = re.fullmatch(r"0*(\d+)(?:[.,]0*)?", run)
    return whole[1] if whole else run.casefold()


def _rows_by_id(sheet: Sheet, keys: list[str], values: Floats) -> dict[str, int]:
    """A row that is repeated exactly counts once."""
    rows: dict[str, int] = {}
    for row, key in enumerate(keys):
        if not key:
            raise QuadmixError(f"{sheet.path}, line {sheet.lines[row]}, has no run id. Add one, or remove the row.")
        first = rows.setdefault(key, row)
        if first != row and not np.array_equal(values[first], values[row], equal_nan=True):
            raise QuadmixError(
                f"{sheet.path} gives run {key!r} different values on lines {sheet.lines[first]} and "
                f"{sheet.lines[row]}. Remove one, or give each seed an id of its own in both tables."
            )
    return rows


def _numbers(sheet: Sheet, id_index: int | None, notes: list[str]) -> tuple[list[str], Floats]:
    names, values, textual = sheet.numbers(id_index)
    if textual:
        notes.append(f"Left out columns of text in {sheet.path.name}: {first_few(textual)}.")
    return names, values


def _misses(totals: Floats) -> Floats:
    return np.minimum(np.abs(totals - 1), np.abs(totals / 100 - 1))


def _as_shares(sheet: Sheet, domains: list[str], values: Floats, notes: list[str]) -> Floats:
    """Rows that sum to 1, from fractions or percentages. An empty cell is 0."""
    values = np.where(np.isnan(values), 0.0, values)
    if (values < 0).any():
        row, index = np.argwhere(values < 0)[0]
        raise QuadmixError(
            f"{sheet.path}, line {sheet.lines[row]}: the share of {domains[index]!r} is negative. Mend that cell."
        )
    totals = values.sum(axis=1)
    misses = _misses(totals)
    if (misses > _WRONG_SUM).any():
        row = int(np.argmax(misses > _WRONG_SUM))
        raise QuadmixError(
            f"{sheet.path}, line {sheet.lines[row]}: the shares add up to {totals[row]:.4g}, not 1 or 100. Check that "
            f"this is a table of mixtures, with a column for every domain and no other numbers: {first_few(domains)}."
        )
    if (misses > _ROUNDED_SUM).any():
        row = int(misses.argmax())
        notes.append(
            f"Rescaled the rows of {sheet.path.name} to add up to 1; line {sheet.lines[row]} added up to "
            f"{totals[row]:.4g}. Check that no domain is missing."
        )
    return values / totals[:, None]
