"""`quadmix eval`: the accuracy of one model or several, on CORE or on the user's own questions."""

from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from math import isnan
from pathlib import Path
from typing import Any

from quadmix.base.names import as_list, each_once
from quadmix.config.commands import EvalConfig
from quadmix.config.model import command
from quadmix.errors import QuadmixError
from quadmix.evaluate.jobs import answer_tasks
from quadmix.evaluate.models import describe_model
from quadmix.evaluate.summary import Figures, Summary, summarise
from quadmix.evaluate.tasks import Task, tasks_of_bundle, tasks_of_set
from quadmix.execution import open_executor
from quadmix.execution.device import choose_device
from quadmix.experiment.folder import HELD_OUT
from quadmix.io.storage import read_json
from quadmix.results import EvalResult
from quadmix.valset.bundle import bundle_entries, is_bundle
from quadmix.valset.download import bundle_file
from quadmix.valset.load import load_valset

_UNCUT = 2**30  # tokens; each model's own context cuts a question later


@command(EvalConfig)
def eval(config: EvalConfig) -> EvalResult:
    """The first model's figures, with every model's under `models` and each later one's gap under `differences`."""
    fallback = config.tokenizer if "tokenizer" in config.given else None
    models = [describe_model(name, fallback) for name in as_list(config.models)]
    tasks = _tasks(config, models[0].tokenizer)
    with open_executor(config.workers, config.ray) as executor:
        device = choose_device(config.device, executor, bool(config.ray))
        answers = answer_tasks(models, tasks, executor, device, config.dtype)
    pairs = list(zip(models, answers, strict=True))
    figures = [{"model": model.name} | _table(tasks, summarise(tasks, own)) for model, own in pairs]
    differences = [
        {"model": model.name, "baseline": models[0].name} | _table(tasks, summarise(tasks, own, answers[0]))
        for model, own in pairs[1:]
    ]
    part = "held-out" if config.held_out_of else config.part
    return EvalResult(figures[0], part=part, models=figures, differences=differences)


def _tasks(config: EvalConfig, tokenizer: str) -> list[Task]:
    """Bundles are asked with solved examples, and all other sets without."""
    names, wanted, cap = each_once(config.val_set or "core"), each_once(config.task), config.num_samples_per_task
    if config.held_out_of and config.part == "search":
        raise QuadmixError("--held-out-of gives held-out items, and --part search the others. Give one of them.")
    ids = read_json(Path(config.held_out_of).expanduser() / HELD_OUT) if config.held_out_of else None
    by_part, held_out = ids is None and config.part != "all", config.part == "held-out"
    bundles = [name for name in names if name.lower() == "core" or is_bundle(Path(name).expanduser())]
    tasks, known = [], []
    for name in bundles:
        with _bundle(name, config) as path:
            known += (labels := [entry.label for entry in bundle_entries(path)])
            if chosen := [label for label in labels if not wanted or label in wanted]:
                side = ids
                if by_part:
                    valset = load_valset("core", tokenizer=tokenizer, eval_bundle=path, source="local", cap=0)
                    side = valset.item_id[valset.side(held_out)].tolist()
                tasks += tasks_of_bundle(path, chosen, cap, side)
    if others := [name for name in names if name not in bundles]:
        options: dict[str, Any] = {"cap": (ids is None and cap) or 0, "block_size": _UNCUT, "seed": config.seed}
        valset = load_valset(others, tokenizer=tokenizer, **config.loading() | options)
        known += valset.tasks
        if chosen := [label for label in valset.tasks if not wanted or label in wanted]:
            valset = valset.with_tasks(chosen)
            tasks += tasks_of_set(valset.take(valset.side(held_out)) if by_part else valset, ids, cap)
    if unknown := [name for name in wanted if name not in known]:
        raise QuadmixError(f"There is no task {unknown[0]!r}. Choose from {', '.join(known)}.")
    if twice := [name for name, count in Counter(task.name for task in tasks).items() if count > 1]:
        raise QuadmixError(f"Two of the sets have a task {twice[0]!r}. Evaluate them one at a time.")
    return tasks


def _bundle(name: str, config: EvalConfig) -> AbstractContextManager[Path]:
    given = config.eval_bundle if name.lower() == "core" else name
    path = Path(given or "eval_bundle").expanduser()
    return nullcontext(path) if given or is_bundle(path) else bundle_file()


def _table(tasks: list[Task], summary: Summary) -> dict[str, Any]:
    def cell(figures: Figures, questions: int) -> dict[str, Any]:
        found: dict[str, Any] = {"questions": questions}
        for name, (value, error) in figures._asdict().items():
            found |= {name: None if isnan(value) else value, f"{name}_standard_error": None if isnan(error) else error}
        return found

    overall = cell(summary.overall, sum(len(task.ids) for task in tasks))
    each = {task.name: cell(summary.tasks[task.name], len(task.ids)) for task in tasks}
    return {"core": overall["centered"], "standard_error": overall["centered_standard_error"], **overall, "tasks": each}
