"""From answers to accuracy, CORE and paired differences, with standard errors by passage."""

from collections.abc import Sequence
from math import nan
from typing import NamedTuple

import numpy as np

from quadmix.base.arrays import Floats
from quadmix.evaluate.answers import Answers
from quadmix.evaluate.tasks import Task
from quadmix.valset.losses import Estimate
from quadmix.valset.variance import PassageSample


class Figures(NamedTuple):
    """A value is NaN where no question has it, as with the margin of completions."""

    accuracy: Estimate
    centered: Estimate  # 0 at the task's baseline, and 1 with every answer right
    margin: Estimate
    share: Estimate


class Summary(NamedTuple):
    overall: Figures  # plain means over the tasks; `centered` is CORE
    tasks: dict[str, Figures]


def summarise(tasks: Sequence[Task], answers: Sequence[Answers], against: Sequence[Answers] | None = None) -> Summary:
    """One model's figures. With another model's answers, the first's less the other's, paired by question."""
    values = [_measures(*each) for each in zip(tasks, answers, strict=True)]
    if against is not None:
        values = [ours - _measures(task, theirs) for ours, task, theirs in zip(values, tasks, against, strict=True)]
    each = {task.name: _figures([task], [table]) for task, table in zip(tasks, values, strict=True)}
    return Summary(_figures(tasks, values), each)


def _measures(task: Task, answers: Answers) -> Floats:
    """[figures, questions]"""
    centered = (answers.correct - task.baseline) / (1 - task.baseline)
    return np.stack([answers.correct, centered, answers.margin, answers.share])


def _figures(tasks: Sequence[Task], tables: Sequence[Floats]) -> Figures:
    """Tasks count alike. A passage that several of them ask about, as HellaSwag's two entries do, is one draw."""
    task = np.repeat(np.arange(len(tasks), dtype=np.int32), [len(each.questions) for each in tasks])
    passage, estimates = np.concatenate([each.passage for each in tasks]), []
    for values in np.hstack(tables):
        known = ~np.isnan(values)
        sizes = np.bincount(task[known])
        weights = 1 / (sizes[task[known]] * np.count_nonzero(sizes))
        error = nan
        if len(np.unique(passage[known])) > 1:
            error = PassageSample(task[known], passage[known], weights).variance(values[known]).value ** 0.5
        estimates.append(Estimate(float(weights @ values[known]) if known.any() else nan, error))
    return Figures(*estimates)
