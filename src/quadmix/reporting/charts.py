"""Coordinates for the report's charts. They are percentages of the width, so text keeps its size on a phone."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quadmix.recipe.equations import sampling_curve


@dataclass(frozen=True)
class Axis:
    low: float
    high: float

    @classmethod
    def around(cls, values: Iterable[float | None]) -> "Axis":
        known = [value for value in values if value is not None] or [0.0]
        margin = 0.07 * (max(known) - min(known)) or 0.01
        return cls(min(known) - margin, max(known) + margin)

    def at(self, value: float) -> float:
        """From 0 to 100."""
        return round(100 * (value - self.low) / (self.high - self.low), 2)

    @property
    def ticks(self) -> list[float]:
        """Two to five round values."""
        least = (self.high - self.low) / 5
        power = 10.0 ** math.floor(math.log10(least))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor > least)
        return [round(step * n, 12) for n in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]


def gain_axis(gains: Iterable[Mapping[str, float | None]]) -> Axis:
    return Axis.around([0.0, *(gain.get(figure) for gain in gains for figure in ("gain", "low", "high"))])


def plot_y(axis: Axis, value: float) -> float:
    """In the units of the `plot` macro, whose area is 300 by 190."""
    return round(195 - 1.9 * axis.at(value), 1)


def plot_x(values: Sequence[float]) -> list[float]:
    """Rising `values` on a logarithmic axis. Where that would crowd their labels, they are spaced evenly."""
    steps = np.diff(np.log(values))
    steps = steps if len(steps) and steps.min() > 0.3 * steps.sum() else np.ones(len(steps))
    return (100 + 220 * np.append(0, steps.cumsum() / steps.sum())).round(1).tolist() if len(steps) else [210.0]


def scaled(gain: Mapping[str, float | None], factor: float, key: str = "gain") -> dict[str, float | None]:
    """An interval in another unit, or with the opposite sign."""
    value, low, high = (None if (figure := gain[name]) is None else factor * figure for name in (key, "low", "high"))
    return {"gain": value, "low": low if factor > 0 else high, "high": high if factor > 0 else low}


def ladder_lines(verdict: dict[str, Any]) -> dict[str, list[dict[str, float | None]]]:
    """The chosen arm's gain at each rung, over random and the strongest baseline. For random, its rival's over it."""
    gains, against = [rung["comparisons"] for rung in verdict["rungs"]], verdict["against"]
    if verdict["chosen"] == "random":
        return {"random": [scaled(rung[against], -1) for rung in gains]}
    return {name: [rung[name] for rung in gains] for name in ("random", against)}


def by_domain(general: dict[str, Any], arm: str) -> list[tuple[str, dict[str, float]]]:
    """The arm's gain on each domain's general text, worst first."""
    gains = ((name, entry["arms"][arm]) for name, entry in general["domains"].items())
    return sorted(gains, key=lambda item: item[1]["gain"])


def threshold_of(curve: Mapping[str, float]) -> float:
    """ω, less the trace that rounding leaves in a domain that is drawn at random."""
    return round(curve["omega"], 12)


def curve_points(curve: Mapping[str, float], max_repeats: float) -> list[tuple[float, float]]:
    """A domain's expected copies along the root of the rank, which gives room to the best few percent."""
    omega = threshold_of(curve)
    threshold = min(omega, 1.0)
    ranks = threshold * (1 - np.cos(np.linspace(0, np.pi, 24))) / 2  # dense at both ends
    copies = sampling_curve(ranks, curve["lambda"], omega, curve["eta"], curve["epsilon"], max_repeats)
    points = list(zip(np.sqrt(ranks).tolist(), copies.tolist(), strict=True))
    floor = min(curve["epsilon"], max_repeats)
    return [*points, (threshold**0.5, floor), (1.0, floor)] if threshold < 1 else points


def weights_of(evidence: dict[str, Any], domain: str) -> dict[str, float]:
    """The weights of the criteria that the domain's sources have. Empty if it is ranked at random."""
    absent = evidence.get("absent_criteria", {}).get(domain, ())
    alpha = evidence["recipe"]["domains"][domain]["alpha"]
    weights = {name: weight for name, weight in alpha.items() if name not in absent}
    return weights if any(weights.values()) else {}
