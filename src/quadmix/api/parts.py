"""The items that `--part` and `--held-out-of` choose, for `eval`, `score` and `valset build`.

The sets are loaded whole and joined as a run joins them, so that ids and sides are the run's.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from quadmix.base.progress import log
from quadmix.config.commands import BuildValsetConfig, EvalConfig, ScoreConfig
from quadmix.errors import QuadmixError
from quadmix.evaluate.tasks import Task, tasks_of_bundle, tasks_of_set
from quadmix.experiment.folder import DESCRIPTION, HELD_OUT, RunFolder
from quadmix.io.storage import read_json
from quadmix.valset.bundle import bundle_entries, is_bundle
from quadmix.valset.download import bundle_file
from quadmix.valset.draw import cap_documents
from quadmix.valset.load import join, load_uncapped
from quadmix.valset.valset import ValSet

Config = TypeVar("Config", EvalConfig, ScoreConfig, BuildValsetConfig)

_UNCUT = 2**30  # tokens; each model's own context cuts a question later


def with_targets_of_run(config: Config, sets: str) -> Config:
    """The run's own targets, in the option named `sets`, and its way of reading them. What the user gave stays."""
    if not config.held_out_of:
        return config
    if config.part == "search":
        raise QuadmixError("--held-out-of gives held-out items, and --part search the others. Give one of them.")
    settings = _run(config).read(DESCRIPTION)["settings"]
    saved = {name: settings.get(name) for name in ("eval_bundle", "val_source", "val_column", "seed")}
    if saved["eval_bundle"] and not Path(saved["eval_bundle"]).exists():  # as on another machine
        saved["eval_bundle"] = None
    if sets not in config.given:
        saved[sets] = settings["val_set"]
        if lost := [name for name in settings["val_set"] if Path(name).is_absolute() and not Path(name).exists()]:
            raise QuadmixError(f"The run's target {lost[0]} is not there. Put it back, or name the run's sets again.")
    changes = {name: value for name, value in saved.items() if name not in config.given and value is not None}
    return replace(config, part="held-out", **changes)


def load_part(names: Sequence[str], config: Config, **options: Any) -> ValSet:
    """The chosen items of the sets, as one set. The cap counts those alone. `options` go to `load_valset`."""
    whole = join([_load_whole(name, config, **options) for name in names])
    part = whole.take(np.flatnonzero(_chosen(whole, config)))
    part = part.with_tasks([part.tasks[task] for task in np.unique(part.task)])
    return part.take(cap_documents(part, cap, config.seed)) if (cap := config.num_samples_per_task) else part


def load_tasks(names: Sequence[str], config: Config, wanted: Sequence[str] = (), **options: Any) -> list[Task]:
    """The chosen items of the `wanted` tasks, or of all. Only a bundle's are asked with solved examples.

    A task that several sets have takes its set's number in front.
    """
    load = cache(partial(_load_whole, config=config, block_size=_UNCUT, **options))
    ids: list[list[str] | None] = [None] * len(names)
    if config.part != "all":
        sets = list(map(load, names))
        masks = np.split(_chosen(join(sets), config), np.cumsum(list(map(len, sets)))[:-1])
        ids = [valset.item_id[mask].tolist() for valset, mask in zip(sets, masks, strict=True)]
    cap, known, found = config.num_samples_per_task, list[str](), []
    for number, (name, own) in enumerate(zip(names, ids, strict=True), 1):
        with _bundle_of(name, config) as bundle:
            known += (labels := [entry.label for entry in bundle_entries(bundle)] if bundle else load(name).tasks)
            if chosen := [label for label in labels if not wanted or label in wanted]:
                if bundle:
                    tasks = tasks_of_bundle(bundle, chosen, cap, own)
                else:
                    tasks = tasks_of_set(load(name).with_tasks(chosen), own, cap)
                found += [(number, task) for task in tasks]
    if unknown := [name for name in wanted if name not in known]:
        raise QuadmixError(f"There is no task {unknown[0]!r}. Choose from {', '.join(known)}.")
    if not found:
        raise QuadmixError(
            f"{' + '.join(names)} has no question among the chosen items. Give items with a context and an answer. "
            "Measure plain text with `quadmix score`, which takes the same options."
        )
    uses = Counter(known)
    return [replace(task, name=f"{number}:{task.name}") if uses[task.name] > 1 else task for number, task in found]


@contextmanager
def _bundle_of(name: str, config: Config) -> Iterator[Path | None]:
    """The eval bundle that a set's name stands for, if it stands for one."""
    path = Path(config.eval_bundle or "eval_bundle" if name.lower() == "core" else name).expanduser()
    if name.lower() != "core":
        yield path if path.exists() and is_bundle(path) else None
    elif config.eval_bundle or is_bundle(path):
        yield path
    else:
        with bundle_file() as downloaded:
            yield downloaded


def _load_whole(name: str, config: Config, **options: Any) -> ValSet:
    """`core` comes from the bundle, as its published copy numbers its rows otherwise and has no wrong options."""
    with _bundle_of(name, config) as bundle:
        local = {"eval_bundle": bundle, "source": "local"} if bundle else {}
        return load_uncapped(name, **config.loading() | {"seed": config.seed} | options | local)


def _chosen(joined: ValSet, config: Config) -> NDArray[np.bool_]:
    chosen = np.full(len(joined), config.part == "all")
    if config.held_out_of:
        chosen = _held_out_of(_run(config), joined)
    elif config.part != "all":
        chosen[joined.side(held_out=config.part == "held-out")] = True
    if not chosen.any():
        raise QuadmixError(f"The {config.part} part of {joined.metadata['source']} is empty. Give --part all.")
    return chosen


def _run(config: Config) -> RunFolder:
    return RunFolder(Path(str(config.held_out_of)).expanduser())


def _held_out_of(run: RunFolder, valset: ValSet) -> NDArray[np.bool_]:
    ids, source = read_json(run.path / HELD_OUT), valset.metadata["source"]
    if not isinstance(ids, list) or not all(isinstance(name, str) for name in ids):
        raise QuadmixError(f"{run.path / HELD_OUT} is not a list of items' ids. Restore it.")
    wanted = set(ids)
    chosen = np.array([name in wanted for name in valset.ids()])
    # An id is a row's number, while its side follows from its text. So rows that have moved show on the wrong side.
    # Version 1 split by passage alone, which puts some items on the other side than today's split does.
    tolerated = chosen.sum() // 2 if run.read(DESCRIPTION)["quadmix_run"] == 1 else 0
    if not chosen.any() or (chosen & ~valset.held_out).sum() > tolerated:
        raise QuadmixError(
            f"{source} is not the set that {run.path} held items out of, or its rows have changed, so the ids in "
            f"{HELD_OUT} do not name unseen items. Name the run's sets as they were. The ids of the Hub's published "
            "copy of core do not fit the eval bundle."
        )
    if missing := len(wanted) - chosen.sum():
        log.warning("%d of the run's %d held-out items are not in %s.", missing, len(wanted), source)
    return chosen
