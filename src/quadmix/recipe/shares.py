"""Shares of tokens as a recipe: reading them as people write them, and the curve that takes a given amount."""

import re
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numba import njit

from quadmix.base.arrays import Floats
from quadmix.errors import QuadmixError
from quadmix.io import input_limits
from quadmix.io.tables import open_table
from quadmix.recipe.equations import sampling_curve
from quadmix.recipe.fields import as_number, as_object, each_key_once

DEPTHS = (np.arange(256) + 0.5) / 256  # ranks as shares of ω
_TAPER = (2.0, 2000.0)  # λω: from a slope that spans the selection to a step
_ESCAPED = re.compile(r"^'(?=\s*[-=+@])")  # as `fit` writes a name that a spreadsheet would take for a formula


def read_shares(stored: Any) -> tuple[tuple[str, ...], Floats]:
    """Domains and their shares with sum 1, from fractions or percentages. Rounded ones, as 3 × 0.33, are scaled."""
    entries = as_object(stored, "shares")
    shares = np.array([as_number(value, f"The share of {name!r}") for name, value in entries.items()], np.float64)
    for name, share in zip(entries, shares, strict=True):
        if not 0 <= share < np.inf:
            raise QuadmixError(f"The share of {name!r} is {share}. Give a number, 0 or more.")
    for fractions in (shares, shares / 100):
        if (error := abs(fractions.sum() - 1)) < 0.0101 and error * fractions.max() < 0.004:
            return tuple(entries), shares / shares.sum()
    raise QuadmixError(f"The shares add up to {shares.sum():g}. Make them add up to 1, or to 100.")


def read_criteria(stored: Any) -> dict[str, float]:
    """Each score column, as --quality takes it, with its weight. Those of a list count equally."""
    if isinstance(stored, Mapping):
        return {option: as_number(weight, f"The weight of {option!r}") for option, weight in stored.items()}
    options = stored if isinstance(stored, list | tuple) else [stored]
    if not all(isinstance(option, str) for option in options):
        raise QuadmixError(f'quality is {stored!r}. Give score columns, such as ["edu", "ppl:low"].')
    return dict.fromkeys(options, 1.0)


def read_shares_table(path: Path) -> dict[str, str]:
    """From a CSV file with a column per domain, as `fit`'s mixture.csv, or with a row per domain."""
    try:
        with open_table(path, lambda names: len(names) > 1) as table:
            assert table.header
            names, below = table.header.names, islice(table.rows, input_limits.LABELS + 1)
            rows = [table.header.fit(line, cells) for line, cells in below]
    except (OSError, ValueError) as error:
        raise QuadmixError(f"The file cannot be read as CSV ({error}). Check its path, or mend it.") from None
    columns = [cells for column in zip(names, *rows, strict=True) if any(cells := [cell.strip() for cell in column])]
    named = {name.lower(): cells for name, *cells in columns}
    domains = named.get("domain") or named.get("source")
    if domains and ("share" in named or (len(columns) == 2 and columns[0][0].lower() in ("domain", "source"))):
        pairs = list(zip(domains, named.get("share") or columns[1][1:], strict=True))
    elif len(rows) == 1:
        has_id = not re.match(r"[-\d.]", columns[0][1])
        pairs = [(name, share) for name, share in columns[has_id:]]
    else:
        raise QuadmixError("The table needs one row of shares under the domains' names, or the columns domain,share.")
    return each_key_once([(_ESCAPED.sub("", name), share) for name, share in pairs])


def step_curve(rate: float, max_repeats: float) -> tuple[float, ...]:
    """The curve that takes all of a domain as many whole times as fit in `rate`, and its best documents once more."""
    return _curve_for_rate(float(rate), max(float(np.ceil(rate)) - 1, 0.0), 0.0, 0.0, float(max_repeats))


@njit(cache=True, nogil=True)
def curves_for_rates(rates: Floats, floors: Floats, boosts: Floats, sharpness: Floats, cap: float) -> Floats:
    """λ, ω, η and ε = `floors`, [domains, 4], that take `rates` times each domain's tokens.

    `boosts` and `sharpness` are from 0 to 1. Rank is uniform over a domain's tokens, so a curve's area is that rate,
    whatever the documents are.
    """
    curves = np.empty((len(rates), 4))
    for m in range(len(rates)):
        curves[m] = _curve_for_rate(rates[m], floors[m], boosts[m], sharpness[m], cap)
    return curves


@njit(cache=True, nogil=True)
def _curve_for_rate(rate: float, floor: float, boost: float, sharpness: float, cap: float) -> tuple[float, ...]:
    ranked = rate - floor
    if ranked < 1e-12:  # nothing, or rounding
        return 0.0, 0.0, 0.0, floor
    taper, exponent, copies = _shape(0.0, floor, boost, sharpness, cap)
    if copies < ranked:  # the whole domain is too small at this curve, so it repeats more
        low, high = 0.0, 1.0
        for _ in range(16):
            middle = (low + high) / 2
            low, high = (middle, high) if _shape(middle, floor, boost, sharpness, cap)[2] < ranked else (low, middle)
        taper, exponent, copies = _shape(high, floor, boost, sharpness, cap)
    threshold = ranked / max(copies, ranked)
    return taper / threshold, threshold, exponent, floor


@njit(cache=True, nogil=True)
def _shape(push: float, floor: float, boost: float, sharpness: float, cap: float) -> tuple[float, float, float]:
    """λω, η, and the mean copies above ε, with the curve pushed towards its highest."""
    taper = _TAPER[0] * (_TAPER[1] / _TAPER[0]) ** (sharpness + push * (1 - sharpness))
    exponent = float(np.log2(cap)) * (boost + push * (1 - boost))
    depths = DEPTHS if exponent else DEPTHS[:1]  # without η the curve is flat
    area = 0.0
    for depth in depths:
        area += float(sampling_curve(depth, taper, 1.0, exponent, floor, cap))
    return taper, exponent, area / len(depths) - floor
