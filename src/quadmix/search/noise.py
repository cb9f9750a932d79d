"""Which targets can tell recipes apart: the spread of the loss across recipes, against its noise across seeds."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadmix.search.objective import Objective, task_losses, task_sizes
from quadmix.valset.valset import ValSet


def signal_and_noise(
    valset: ValSet, objective: Objective, losses: NDArray[np.float64], repeats: NDArray[np.float64]
) -> dict[str, Any]:
    """`losses` is [recipes, documents]. Row i of `repeats` is recipe i again, on a seed of its own.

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
