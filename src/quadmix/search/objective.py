"""The one number that the search lowers, a weighted mean of the tasks' losses, and how well it tells recipes apart."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from quadmix.base.arrays import Floats
from quadmix.config.named_values import parse_task_weights
from quadmix.config.options import NamedValues
from quadmix.errors import QuadmixError
from quadmix.valset.valset import ValSet


@dataclass(frozen=True)
class Objective:
    mean: str  # what counts equally
    emphasis: Floats  # [tasks], the user's factor on each

    @classmethod
    def parse(cls, mean: str, task_weight: NamedValues | None, valset: ValSet) -> "Objective":
        return cls(mean, parse_task_weights(task_weight, valset.tasks))

    def task_weights(self, valset: ValSet) -> Floats:
        """[tasks], with sum 1. A task without documents has none."""
        sizes = task_sizes(valset)
        weights = sizes if self.mean == "documents" else (sizes > 0).astype(np.float64)
        if self.mean == "categories":
            members = Counter(name for name, size in zip(valset.categories, sizes, strict=True) if size)
            weights = weights / [members[name] or 1 for name in valset.categories]
        if not (weights := weights * self.emphasis).any():
            raise QuadmixError("--task-weight leaves no document to score. Give some task a weight above 0.")
        return weights / weights.sum()

    def document_weights(self, valset: ValSet) -> Floats:
        """[documents], with sum 1."""
        return self.task_weights(valset)[valset.task] / task_sizes(valset)[valset.task]


def task_sizes(valset: ValSet) -> Floats:
    return np.bincount(valset.task, minlength=len(valset.tasks)).astype(np.float64)


def task_losses(valset: ValSet, losses: Floats) -> Floats:
    """[runs, documents] to [runs, tasks]. A task without documents gets 0."""
    sums = [np.bincount(valset.task, row, len(valset.tasks)) for row in losses]
    return np.reshape(sums, (-1, len(valset.tasks))) / np.maximum(task_sizes(valset), 1)


def signal_and_noise(valset: ValSet, objective: Objective, losses: Floats, repeats: Floats) -> dict[str, Any]:
    """The spread of the loss across recipes, against its noise across seeds.

    `losses` is [recipes, documents]. Row i of `repeats` is recipe i again, on a seed of its own.
    A ratio near 1 means that the recipes differ no more than two seeds of one recipe do.
    """
    weights = objective.task_weights(valset)
    first, second = (task_losses(valset, runs) for runs in (losses, repeats))
    first, second = (np.column_stack([runs @ weights, runs]) for runs in (first, second))
    spread = first.std(0, ddof=min(1, len(first) - 1))
    noise = np.sqrt(((first[: len(second)] - second) ** 2).mean(0) / 2)
    overall, *tasks = (
        {"spread": across, "noise": within, "ratio": across / within if within else None}
        for across, within in zip(spread.tolist(), noise.tolist(), strict=True)
    )
    named = zip(valset.tasks, tasks, task_sizes(valset), strict=True)
    return overall | {"tasks": {name: task for name, task, size in named if size}}
