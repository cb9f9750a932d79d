"""RegMix's and Olmix's tables: mixtures and losses, joined by run id."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quadmix.base.arrays import Floats
from quadmix.base.messages import first_few
from quadmix.errors import QuadmixError
from quadmix.mixtures.sheet import LABELS, Sheet, name_key

MIN_MIXTURES = 3  # two to fit on and one to hold out

_ROUNDED_SUM = 0.0101  # shares that miss 1 by less were only rounded
_WRONG_SUM = 0.05


@dataclass(frozen=True)
class Runs:
    id_column: str
    ids: list[str]
    domains: list[str]
    tasks: list[str]
    shares: Floats  # [runs, domains]; each row sums to 1
    losses: Floats  # [runs, tasks]; NaN where missing


def read_runs(mixtures: Path, losses: Path, notes: list[str]) -> Runs:
    """The runs in both tables, in the order of `mixtures`. What is left out is added to `notes`."""
    mixture_sheet, loss_sheet = Sheet.read(mixtures), Sheet.read(losses)
    mixture_id, loss_id = _id_places(mixture_sheet, loss_sheet)
    domains, shares = _numbers(mixture_sheet, mixture_id, notes)
    shares = _as_shares(mixture_sheet, domains, shares, notes)
    tasks, values = _numbers(loss_sheet, loss_id, notes)
    values[np.isinf(values)] = np.nan

    ids, loss_ids = mixture_sheet.column(mixture_id), loss_sheet.column(loss_id)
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
    if not usable.any():
        raise QuadmixError(
            f"A fit needs losses for at least {MIN_MIXTURES} different mixtures, but {mixtures} and {losses} share "
            f"{counts.max()}. Add runs: about twice as many as there are domains."
        )
    if not usable.all():
        sparse = first_few(np.array(tasks)[~usable].tolist())
        notes.append(f"Left out losses measured on fewer than {MIN_MIXTURES} mixtures: {sparse}.")
    if gaps := np.array(ids)[~seen[:, usable].all(axis=1)].tolist():
        notes.append(f"Some runs lack a finite loss, and count only for the losses they have: {first_few(gaps)}.")
    kept = seen[:, usable].any(axis=1)
    return Runs(
        id_column=mixture_sheet.header[mixture_id] or "run",
        ids=np.array(ids)[kept].tolist(),
        domains=domains,
        tasks=np.array(tasks)[usable].tolist(),
        shares=shares[kept],
        losses=values[kept][:, usable],
    )


def read_candidates(path: Path, runs: Runs, notes: list[str]) -> tuple[str, list[str], Floats]:
    """A table of mixtures to predict: its id column's name, its ids, and its shares in the order of `runs.domains`."""
    sheet = Sheet.read(path)
    keys, domain_keys = [name_key(name) for name in sheet.header], [name_key(name) for name in runs.domains]
    if name_key(runs.id_column) in keys:
        id_place: int | None = keys.index(name_key(runs.id_column))
    else:
        id_place = next(iter(sheet.labels().values()), None if keys[0] in domain_keys else 0)
    names, values = _numbers(sheet, id_place, notes)
    places = {name_key(name): place for place, name in enumerate(names)} | {name: at for at, name in enumerate(names)}
    order = [places.get(domain, places.get(key, -1)) for domain, key in zip(runs.domains, domain_keys, strict=True)]
    if missing := [domain for domain, place in zip(runs.domains, order, strict=True) if place < 0]:
        raise QuadmixError(f"{path} has no shares for {first_few(missing)}. Add those columns, with 0 where unused.")
    if unknown := [name for place, name in enumerate(names) if place not in order and np.nansum(values[:, place])]:
        raise QuadmixError(
            f"{path} has shares for {first_few(unknown)}, which no measured run has. Remove those columns."
        )
    shares = _as_shares(sheet, runs.domains, values[:, order], notes)
    if id_place is None:
        return runs.id_column, [str(row + 1) for row in range(len(shares))], shares
    return sheet.header[id_place] or runs.id_column, sheet.column(id_place), shares


def _id_places(first: Sheet, second: Sheet) -> tuple[int, int]:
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


def _numbers(sheet: Sheet, id_place: int | None, notes: list[str]) -> tuple[list[str], Floats]:
    names, values, wordy = sheet.numbers(id_place)
    if wordy:
        notes.append(f"Left out columns of text in {sheet.path.name}: {first_few(wordy)}.")
    return names, values


def _as_shares(sheet: Sheet, domains: list[str], values: Floats, notes: list[str]) -> Floats:
    """Rows that sum to 1, from fractions or percentages. An empty cell is 0."""
    values = np.where(np.isnan(values), 0.0, values)
    if (values < 0).any():
        row, place = np.argwhere(values < 0)[0]
        raise QuadmixError(
            f"{sheet.path}, line {sheet.lines[row]}: the share of {domains[place]!r} is negative. Mend that cell."
        )
    totals = values.sum(axis=1)
    misses = np.minimum(np.abs(totals - 1), np.abs(totals / 100 - 1))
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
