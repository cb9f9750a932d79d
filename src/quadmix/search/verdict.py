"""Whether the recommendation is ahead of the alternatives, beyond the noise of seeds and of the held-out items."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from scipy.special import stdtrit

from quadmix.arrays import Floats
from quadmix.valset.losses import mean
from quadmix.valset.valset import ValSet

RECOMMENDED, BEST_MEASURED = "recommended", "best_measured"
_LARGE_TASK = 5  # documents; a smaller task's mean is too rough to measure its items against


@dataclass(frozen=True)
class Gain:
    """An arm's loss minus the recommendation's, with its 95% interval. Above zero, the recommendation is ahead."""

    gain: float
    low: float
    high: float


def judge(losses: dict[str, Floats], valset: ValSet, weights: Floats) -> dict[str, Any]:
    """Each arm's `losses` is [seeds, documents], on the same seeds. `weights` [documents] has sum 1."""
    gains = {name: _gain(arm - losses[RECOMMENDED], valset, weights) for name, arm in losses.items()}
    del gains[RECOMMENDED]
    rivals = {name: gain for name, gain in gains.items() if name != BEST_MEASURED}
    better = [name for name, gain in gains.items() if gain.high < 0]
    chosen = min(better, key=lambda name: gains[name].gain, default=RECOMMENDED)

    arms = {}
    for name, arm in losses.items():
        seeds, parts = arm @ weights, mean(valset, arm.mean(0))
        arms[name] = {"loss": float(seeds.mean()), "seeds": seeds.tolist()}
        arms[name] |= asdict(gains[name]) if name in gains else {}
        arms[name]["tasks"] = {task: estimate.value for task, estimate in parts.tasks.items()}
        arms[name]["categories"] = {category: estimate.value for category, estimate in parts.categories.items()}
    return {
        "summary": _summary(rivals, chosen, gains),
        "beats_baselines": all(gain.low > 0 for gain in rivals.values()),
        "chosen": chosen,
        "arms": arms,
    }


def _gain(differences: Floats, valset: ValSet, weights: Floats) -> Gain:
    by_seed, by_document = differences @ weights, differences.mean(0)
    gain, seeds = float(by_seed.mean()), len(by_seed)
    seed_variance = by_seed.var(ddof=1) / seeds

    # The tasks are given; only the items within each are a sample.
    sizes = np.bincount(valset.task)[valset.task]
    centres = np.where(sizes >= _LARGE_TASK, np.bincount(valset.task, by_document)[valset.task] / sizes, gain)
    deviations = (by_document - centres) * np.sqrt(sizes / (sizes - (sizes >= _LARGE_TASK)))
    item_variance = mean(valset, len(valset) * weights * deviations).overall.standard_error ** 2
    item_freedom = len(np.unique(valset.passage)) - 1

    variance = seed_variance + item_variance
    if variance == 0:
        return Gain(gain, gain, gain)
    freedom = variance**2 / (seed_variance**2 / (seeds - 1) + item_variance**2 / item_freedom)  # Welch–Satterthwaite
    margin = float(stdtrit(freedom, 0.975) * np.sqrt(variance))
    return Gain(gain, gain - margin, gain + margin)


def _summary(rivals: dict[str, Gain], chosen: str, gains: dict[str, Gain]) -> str:
    closest = min(rivals, key=lambda name: rivals[name].low)
    gain = rivals[closest]
    figures = f"{gain.gain:+.3f} nats, 95% interval {gain.low:+.3f} to {gain.high:+.3f}"
    if gain.low > 0:
        text = f"The recommended recipe beats every baseline on held-out items. Against {closest}: {figures}."
    else:
        text = f"The recommended recipe is not ahead of the baselines beyond noise. Against {closest}: {figures}."
    if chosen != RECOMMENDED:
        text += f" {chosen} is clearly better, by {-gains[chosen].gain:.3f} nats, so the dataset is its selection."
    return text
