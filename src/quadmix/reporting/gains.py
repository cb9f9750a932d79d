"""Where the dataset gains and loses: the verdict's comparison again, for each task and category."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadmix.base.arrays import Floats
from quadmix.search.verdict import RANDOM, SEARCHED, estimate_gain
from quadmix.valset.valset import ValSet
from quadmix.valset.variance import PassageSample


def rivals_of(verdict: dict[str, Any], named: Sequence[str] = SEARCHED) -> list[str]:
    """A random selection, and the strongest baseline; or the first named arm, where a baseline was chosen."""
    chosen, arms = verdict["chosen"], verdict["arms"]
    baselines = [name for name in arms if name not in named]
    strongest = named[0] if chosen in baselines else min(baselines, key=lambda name: arms[name]["loss"])
    return [name for name in dict.fromkeys([RANDOM, strongest]) if name != chosen]


def gains_by_group(chosen: Floats, rivals: list[Floats], valset: ValSet) -> dict[str, Any]:
    """Each rival's loss less the chosen arm's, with its 95% interval. Losses are [seeds, documents]."""

    def compare(members: NDArray[np.bool_]) -> dict[str, Any]:
        task, passage, weights = valset.task[members], valset.passage[members], members[members] / members.sum()
        differences = [(rival - chosen)[:, members] for rival in rivals]
        gains: list[dict[str, Any]]
        if len(np.unique(passage)) < 2:  # one passage shows nothing of how items vary
            gains = [{"gain": float(each.mean()), "low": None, "high": None} for each in differences]
        else:
            sample = PassageSample(task, passage, weights)
            gains = [asdict(estimate_gain(each, weights, sample)) for each in differences]
        return {"documents": len(task), "gains": gains}

    labels = {"categories": valset.categories, "tasks": valset.tasks}
    by_document = {kind: np.array(names, dtype=object)[valset.task] for kind, names in labels.items()}
    return {kind: {name: compare(own == name) for name in dict.fromkeys(own)} for kind, own in by_document.items()}
