"""What the verdict says beyond one proxy: how a gain changes with size, and what it is worth in random tokens.

The token multiple inverts paired intervals. An arm's gain over random data is measured at several multiples of its
tokens; the gain and both ends of its interval are joined by lines in log tokens, and each is read where it is zero.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from quadmix.base.arrays import Floats
from quadmix.search.verdict import RANDOM, ArmLosses, Gain, estimate_gain
from quadmix.valset.variance import Variance

TRENDS = {
    "grows": "grows with size",
    "fades": "fades with size, so a larger model may not see it",
    "reverses": "changes sign with size",
    "steady": "does not change with size beyond noise",
}


def arms_going_up(arms: ArmLosses, always: list[str]) -> list[str]:
    """For the next rung: the arms in `always`, random, and the strongest of the other baselines."""
    others = [name for name in arms.baselines if name in arms.stoppable]
    strongest = min(others, key=lambda name: arms.gain(arms.named[0], name).gain, default=None)
    return [name for name in arms.losses if name in (*always, RANDOM, strongest)]


def trend(first: ArmLosses, last: ArmLosses, arm: str) -> str:
    """A key of TRENDS, for the arm's gain over random. Both rungs are scored on the same items, which pairs them."""
    seeds = min(len(rung.losses[arm]) for rung in (first, last))
    before, after = (rung.losses[RANDOM][:seeds] - rung.losses[arm][:seeds] for rung in (first, last))
    change, ends = (
        estimate_gain(after - before, last.weights, last.sample),
        [r.gain(arm, RANDOM) for r in (first, last)],
    )
    if (ends[0].low > 0 > ends[1].high) or (ends[0].high < 0 < ends[1].low):
        return "reverses"
    return "grows" if change.low > 0 else "fades" if change.high < 0 else "steady"


def curve_seeds(multiple: float) -> int:
    """For random data at this multiple of the tokens. Shorter trainings are cheaper and noisier."""
    return 2 if multiple > 1 else 3


def gains_over_random(arms: ArmLosses, arm: str, curve: Mapping[float, Floats]) -> dict[float, Gain]:
    """By multiple of the tokens. `curve` has random data's losses [its seeds, documents] at multiples other than 1."""
    own, gains = arms.losses[arm], {1.0: arms.gain(arm, RANDOM)}
    # The curve has few seeds, so it borrows the variance of this pair or of all pairs, whichever is larger.
    paired = Variance(float(((arms.losses[RANDOM] - own) @ arms.weights).var(ddof=1)), arms.seeds - 1)
    noise = Variance(max(paired.value, (arms.noise(arms.seeds) or paired).value), paired.freedom)
    for multiple, losses in curve.items():
        gains[multiple] = estimate_gain(losses - own[: len(losses)], arms.weights, arms.sample, noise=noise)
    return dict(sorted(gains.items()))


def needs_measuring(multiple: float, gains: Mapping[float, Gain]) -> bool:
    """Whether the answer lies past what is measured, on the side of `multiple`. Beside 1, so may its interval."""
    edge = max(gains) if multiple > 1 else min(gains)
    gain = gains[edge] if multiple > 1 else gains[edge].reversed()
    return (gain.high if edge == 1 else gain.gain) > 0


def crossings(gains: Mapping[float, Gain]) -> tuple[float, float, float]:
    """The multiple and the ends of its interval: 0 below the measured multiples, and infinite above them."""
    multiples = np.array(list(gains))
    value, low, high = np.array([[gain.gain, gain.low, gain.high] for gain in gains.values()]).T
    # Where noise makes a line cross zero twice, the interval takes the outer crossing.
    last = _first_zero(multiples[::-1], -high[::-1], outside=(math.inf, 0.0))
    return _first_zero(multiples, value), _first_zero(multiples, low), last


def token_multiple(gains: Mapping[float, Gain]) -> dict[str, Any]:
    """`value`, `low` and `high`, each None outside the measured multiples, and `text`, which says on which side."""
    found = dict(zip(("value", "low", "high"), crossings(gains), strict=True))
    words = {0.0: f"less than {min(gains):g}x", math.inf: f"more than {max(gains):g}x"}
    text, least, most = (words.get(each, f"{each:.2f}x") for each in found.values())
    inside = {name: None if each in words else each for name, each in found.items()}
    if least == most:
        return inside | {"text": text}
    one_sided = {math.inf: f"at least {least}", 0.0: f"at most {most}"}  # for a value outside what was measured
    ends = one_sided.get(found["value"], f"{least} to {most}")
    return inside | {"text": f"{text} (95% interval {ends})"}


def _first_zero(multiples: Floats, values: Floats, outside: tuple[float, float] = (0.0, math.inf)) -> float:
    """Where `values` first fall to zero; `outside` if they start below it, or never reach it."""
    if values[0] < 0 or (values > 0).all():
        return outside[int(values[0] > 0)]
    if not (i := int(np.argmax(values <= 0))):
        return float(multiples[0])
    return float(multiples[i - 1] * (multiples[i] / multiples[i - 1]) ** (values[i - 1] / (values[i - 1] - values[i])))
