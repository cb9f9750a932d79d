"""The user's limits on each domain's share of the tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quadmix.base.arrays import Floats
from quadmix.config.named_values import named_values
from quadmix.config.options import NamedValues
from quadmix.errors import QuadmixError

_SLACK = 1e-9  # rounding in a sum of shares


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
