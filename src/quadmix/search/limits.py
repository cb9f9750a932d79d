"""The user's limits on each domain's share of the tokens, and options that give a number to each name."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from quadmix.base.arrays import Floats
from quadmix.base.names import folded
from quadmix.config.options import NamedValues
from quadmix.errors import QuadmixError

_SLACK = 1e-9  # rounding in a sum of shares


def named_values(given: NamedValues | None, names: Sequence[str], default: float, option: str) -> Floats:
    """One number for each name, from `NAME=VALUE` items. A bare `VALUE` is for every name without its own."""
    pairs: list[tuple[str | None, object]]
    if isinstance(given, Mapping):
        pairs = [(str(name), value) for name, value in given.items()]
    else:
        items = [] if given is None else [given] if isinstance(given, str | int | float) else given
        parts = (str(item).rpartition("=") for item in items)
        pairs = [(name if equals else None, value) for name, equals, value in parts]
    values = np.full(len(names), default, dtype=np.float64)
    for name, value in sorted(pairs, key=lambda pair: pair[0] is not None):
        values[slice(None) if name is None else _index_of(name, names, option)] = _number(value, option)
    return values


def _index_of(name: str, names: Sequence[str], option: str) -> int:
    found = [i for i, known in enumerate(names) if known == name] or [
        i for i, known in enumerate(names) if folded(known) == folded(name)
    ]
    if len(found) != 1:
        raise QuadmixError(f"{option} names {name!r}, which is not known. Use one of: {', '.join(names)}.")
    return found[0]


def _number(value: object, option: str) -> float:
    text = str(value).strip()
    try:
        number = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise QuadmixError(f"{option} cannot use {text!r}. Give NAME=VALUE or VALUE, such as 0.1 or 10%, not below 0.")
    return number


@dataclass(frozen=True)
class ShareLimits:
    """The least and the most of the tokens that each domain may have. Some mixture meets them."""

    low: Floats  # [M]
    high: Floats  # [M]

    @classmethod
    def parse(
        cls,
        min_share: NamedValues | None,
        max_share: NamedValues | None,
        domains: Sequence[str],
        capacity: Floats | None = None,
    ) -> "ShareLimits":
        """`capacity` is the largest share that each domain can supply."""
        low = named_values(min_share, domains, 0.0, "--min-share")
        high = named_values(max_share, domains, 1.0, "--max-share")
        supply = np.ones(len(domains)) if capacity is None else capacity
        for name, least, most, held in zip(domains, low, high, supply, strict=True):
            for option, share in (("--min-share", least), ("--max-share", most)):
                if share > 1:
                    raise QuadmixError(f"{option} of {name!r} is {share:g}, above 1. Write a share as 0.1 or 10%.")
            if least > most:
                raise QuadmixError(
                    f"--min-share of {name!r} ({_percent(least)}) is above its --max-share ({_percent(most)}). "
                    "Change one of them."
                )
            if least > held + _SLACK:
                raise QuadmixError(
                    f"--min-share of {name!r} is {_percent(least)}, but it can supply only {_percent(held)} of the "
                    "budget. Lower --min-share or --tokens, or raise --max-repeats."
                )
        if low.sum() > 1 + _SLACK:
            raise QuadmixError(f"The --min-share limits add up to {_percent(low.sum())}, over 100%. Lower some.")
        if high.sum() < 1 - _SLACK:
            raise QuadmixError(f"The --max-share limits add up to {_percent(high.sum())}, under 100%. Raise some.")
        remedy = "Raise --max-share or --max-repeats" if (high < supply.clip(max=1)).any() else "Raise --max-repeats"
        high = np.clip(supply, low, high)
        if high.sum() < 1 - _SLACK:
            raise QuadmixError(
                f"The domains can supply only {_percent(high.sum())} of the budget. {remedy}, or lower --tokens."
            )
        return cls(low, high)

    def project(self, shares: Floats) -> Floats:
        """clip(t·shares, low, high) for the one t that makes the sum 1, so unlimited domains keep their ratios.

        Domains at zero get only their minimum, unless the others cannot fill the budget.
        """
        shares = np.asarray(shares, dtype=np.float64)
        total = shares.sum()
        scaled = shares if abs(total - 1) <= _SLACK or total <= 0 else shares / total
        if total > 0 and ((self.low <= scaled) & (scaled <= self.high)).all():
            return scaled
        present = scaled > 1e-200  # smaller ones would overflow below
        filled = np.where(present, self.high, self.low)
        if filled.sum() <= 1:
            return _scale_onto((~present).astype(np.float64), filled, self.high)
        return _scale_onto(np.where(present, scaled, 0.0), self.low, self.high)


def _scale_onto(shares: Floats, low: Floats, high: Floats) -> Floats:
    # The sum is piecewise linear in t, with a knot wherever a domain meets a limit.
    present = shares > 0
    knots = np.sort(np.concatenate(([0.0], low[present] / shares[present], high[present] / shares[present])))
    sums = np.minimum(np.maximum(knots[:, None] * shares, low), high).sum(axis=1)
    after = min(int(np.searchsorted(sums, 1 - 1e-13)), len(knots) - 1)
    before = max(after - 1, 0)
    scale = np.interp(1.0, sums[[before, after]], knots[[before, after]])
    return np.minimum(np.maximum(scale * shares, low), high)


def _percent(share: float) -> str:
    return f"{100 * share:.4g}%"
