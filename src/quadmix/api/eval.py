"""`quadmix eval`: the accuracy of one model or several, on CORE or on the user's own questions."""

from math import isnan
from typing import Any

from quadmix.api.parts import load_tasks, with_targets_of_run
from quadmix.base.names import as_list, each_once
from quadmix.config.commands import EvalConfig
from quadmix.config.model import command
from quadmix.evaluate.jobs import answer_tasks
from quadmix.evaluate.models import describe_model
from quadmix.evaluate.summary import Figures, Summary, summarise
from quadmix.evaluate.tasks import Task
from quadmix.execution import open_executor
from quadmix.execution.device import choose_device
from quadmix.results import EvalResult


@command(EvalConfig)
def eval(config: EvalConfig) -> EvalResult:
    """The first model's figures, with every model's under `models` and each later one's gap under `differences`."""
    fallback = config.tokenizer if "tokenizer" in config.given else None
    models = [describe_model(name, fallback) for name in as_list(config.models)]
    config = with_targets_of_run(config, "val_set")
    names = each_once(config.val_set or "core")
    tasks = load_tasks(names, config, each_once(config.task), tokenizer=models[0].tokenizer)
    with open_executor(config.workers, config.ray) as executor:
        device = choose_device(config.device, executor, bool(config.ray))
        answers = answer_tasks(models, tasks, executor, device, config.dtype)
    pairs = list(zip(models, answers, strict=True))
    figures = [{"model": model.name} | _table(tasks, summarise(tasks, own)) for model, own in pairs]
    differences = [
        {"model": model.name, "baseline": models[0].name} | _table(tasks, summarise(tasks, own, answers[0]))
        for model, own in pairs[1:]
    ]
    return EvalResult(figures[0], part=config.part, models=figures, differences=differences)


def _table(tasks: list[Task], summary: Summary) -> dict[str, Any]:
    def cell(figures: Figures, questions: int) -> dict[str, Any]:
        found: dict[str, Any] = {"questions": questions}
        for name, (value, error) in figures._asdict().items():
            found |= {name: None if isnan(value) else value, f"{name}_standard_error": None if isnan(error) else error}
        return found

    overall = cell(summary.overall, sum(len(task.ids) for task in tasks))
    each = {task.name: cell(summary.tasks[task.name], len(task.ids)) for task in tasks}
    return {"core": overall["centered"], "standard_error": overall["centered_standard_error"], **overall, "tasks": each}
