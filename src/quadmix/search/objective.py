"""The one number that the search lowers: a weighted mean of the tasks' losses."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from quadmix.errors import QuadmixError
from quadmix.search.limits import NamedValues, named_values
from quadmix.valset.valset import ValSet


@dataclass(frozen=True)
class Objective:
    mean: str  # what counts equally
    emphasis: NDArray[np.float64]  # [tasks], the user's factor on each

    @classmethod
    def parse(cls, mean: str, task_weight: NamedValues | None, valset: ValSet) -> "Objective":
        return cls(mean, named_values(task_weight, valset.tasks, 1.0, "--task-weight"))

    def task_weights(self, valset: ValSet) -> NDArray[np.float64]:
        """[tasks], with sum 1. A task without documents has none."""
        sizes = task_sizes(valset)
        weights = sizes if self.mean == "documents" else (sizes > 0).astype(np.float64)
        if self.mean == "categories":
            members = Counter(name for name, size in zip(valset.categories, sizes, strict=True) if size)
            weights = weights / [members[name] or 1 for name in valset.categories]
        if not (weights := weights * self.emphasis).any():
            raise QuadmixError("--task-weight leaves no document to score. Give some task a weight above 0.")
        return weights / weights.sum()

    def document_weights(self, valset: ValSet) -> NDArray[np.float64]:
        """[documents], with sum 1."""
        return self.task_weights(valset)[valset.task] / task_sizes(valset)[valset.task]


def task_sizes(valset: ValSet) -> NDArray[np.float64]:
    return np.bincount(valset.task, minlength=len(valset.tasks)).astype(np.float64)


def task_losses(valset: ValSet, losses: NDArray[np.float64]) -> NDArray[np.float64]:
    """[runs, documents] to [runs, tasks]. A task without documents gets 0."""
    sums = [np.bincount(valset.task, row, len(valset.tasks)) for row in losses]
    return np.reshape(sums, (-1, len(valset.tasks))) / np.maximum(task_sizes(valset), 1)
