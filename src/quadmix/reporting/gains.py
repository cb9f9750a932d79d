"""Where the chosen arm gains and loses: the verdict's comparison again, for each task and category."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadmix.base.arrays import Floats
from quadmix.results.arms import roles_of
from quadmix.search.effects import intervals, paired
from quadmix.search.verdict import RANDOM
from quadmix.valset.valset import ValSet


def rivals_of(verdict: dict[str, Any]) -> list[str]:
    """A random selection, and the strongest other: the best baseline or given arm, or the search's if that lost."""
    chosen, arms, roles = verdict["chosen"], verdict["arms"], roles_of(verdict)
    others = [name for name in arms if name != chosen and roles[name] != "searched"]
    first = next(iter(arms))
    strongest = min(others, key=lambda name: arms[name]["loss"]) if roles[chosen] == roles[first] else first
    return [name for name in dict.fromkeys([RANDOM, strongest]) if name != chosen]


def gains_by_group(chosen: Floats, rivals: list[Floats], valset: ValSet) -> dict[str, Any]:
    """Each rival's loss less the chosen arm's, with its 95% interval. Losses are [seeds, documents]."""
    differences = [paired(rival, chosen) for rival in rivals]

    def compare(members: NDArray[np.bool_]) -> dict[str, Any]:
        gains = intervals(differences, members.astype(np.float64), valset.task, valset.passage)
        return {"documents": int(members.sum()), "gains": gains}

    labels = {"categories": valset.categories, "tasks": valset.tasks}
    by_document = {kind: np.array(names, dtype=object)[valset.task] for kind, names in labels.items()}
    return {kind: {name: compare(own == name) for name in dict.fromkeys(own)} for kind, own in by_document.items()}
