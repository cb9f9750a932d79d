"""What else a selection moved: the verdict's paired intervals again, for groups of items and for answer options.

A gain is the rival's loss less the arm's, or the arm's margin or accuracy less the rival's. Above zero is better.
"""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadmix.base.arrays import Floats
from quadmix.search.verdict import estimate_gain
from quadmix.valset.variance import PassageSample

Interval = dict[str, Any]  # gain, low and high; the last two are None for a single passage


def paired(rival: Floats, arm: Floats) -> Floats:
    """`rival` less `arm`, each [seeds, items], on the seeds that both have. A stopped arm has the first few."""
    seeds = min(len(rival), len(arm))
    return rival[:seeds] - arm[:seeds]


def intervals(
    differences: Sequence[Floats], weights: Floats, task: NDArray[np.int32], passage: NDArray[np.uint64]
) -> list[Interval]:
    """The weighted mean of each of `differences` [seeds, items]. Items of weight 0 do not count."""
    kept = np.flatnonzero(weights)
    weights, differences = weights[kept] / weights.sum(), [each[:, kept] for each in differences]
    if len(np.unique(passage[kept])) < 2:  # one passage shows nothing of how items vary
        return [{"gain": float(each.mean(0) @ weights), "low": None, "high": None} for each in differences]
    sample = PassageSample(task[kept], passage[kept], weights)
    return [asdict(estimate_gain(each, weights, sample)) for each in differences]


def option_differences(rival: Floats, arm: Floats) -> dict[str, Floats]:
    """From [seeds, 3, questions]: the right option's loss, the margin, and whether the answer was right."""
    right, margin, correct = paired(rival, arm).swapaxes(0, 1)
    return {"right": right, "wrong": right + margin, "margin": -margin, "accuracy": -correct}


def is_topic_only(gains: dict[str, Interval]) -> bool:
    """Whether wrong options gain as much as right ones.

    A margin within noise is not enough, since few questions give that too. Most of the gain must also be shared.
    """
    right, wrong, margin = (gains[name] for name in ("right", "wrong", "margin"))
    return margin["low"] is not None and margin["low"] <= 0 < right["gain"] / 2 < wrong["gain"]
