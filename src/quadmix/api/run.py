"""`quadmix run` and `quadmix rescore`. Both call `prepare`, then the stages in `experiment.pipeline`."""

from functools import partial
from pathlib import Path
from typing import Any

from quadmix.api.corpus import open_corpus
from quadmix.config.commands import RescoreConfig, RunConfig
from quadmix.config.model import command
from quadmix.config.saving import SavedCommand, command_line, to_yaml
from quadmix.corpus.describe import describe_corpus
from quadmix.corpus.spec import CorpusSpec
from quadmix.errors import QuadmixError
from quadmix.execution import open_executor
from quadmix.experiment.base import with_base
from quadmix.experiment.earlier import EarlierRun
from quadmix.experiment.engine import make_engine
from quadmix.experiment.estimate import dry_run
from quadmix.experiment.folder import RunFolder
from quadmix.experiment.pipeline import run_stages
from quadmix.experiment.prepare import prepare
from quadmix.experiment.reading import at_commits_of
from quadmix.results import RunResult

# What belongs to one validation set does not carry over to another.
_OF_THE_SET = ("val_column", "num_samples_per_task", "strategy", "task_weight")


@command(RunConfig)
def run(config: RunConfig) -> RunResult:
    """Find a recipe for `corpus`, check it against baselines and write the dataset. Call it again to resume."""
    folder, config = RunFolder(Path(config.output).absolute()), with_base(config)
    describe = partial(describe_corpus, config.corpus, **config.layout(), quick=config.quick, exclude=folder.path)
    with at_commits_of(folder), open_corpus(describe(), config) as (corpus, executor):
        prepared = prepare(corpus, config, folder, executor, engine := make_engine(config, executor))
        if config.dry_run:
            return dry_run(prepared)
        # The kind of device sets the default sizes, so both name it.
        changes: dict[str, Any] = {"device": engine.trains_on, "compare": prepared.config.compare}
        saved = SavedCommand([command_line("run", config, **changes)], to_yaml("run", config, **changes))
        return run_stages(prepared, saved)


@command(RescoreConfig)
def rescore(config: RescoreConfig) -> RunResult:
    """Choose a recipe for a new target or objective from a finished run's proxies. Only the verdict trains new ones.

    Options that are not given keep their values in that run.
    """
    folder, source = RunFolder(Path(config.output).resolve()), RunFolder(Path(config.run).resolve())
    if folder == source:
        raise QuadmixError(f"rescore would overwrite the result in {config.run}. Give another folder to -o.")
    earlier = EarlierRun.read(source)
    changes = {name: getattr(config, name) for name in config.given - {"run"}}
    reset = dict.fromkeys(_OF_THE_SET) if "val_set" in changes else {}
    before = {"dedup": "off"} | earlier.description["settings"]  # version 1 kept every copy
    settings = RunConfig(
        **before | reset | changes | {"device": config.device, "ray": config.ray, "trainer": config.trainer}
    )
    settings = with_base(settings)
    with at_commits_of(source, rescoring=True), open_executor(config.workers, config.ray) as executor:
        corpus, engine = CorpusSpec.from_json(earlier.description["corpus"]), make_engine(settings, executor)
        prepared, device = prepare(corpus, settings, folder, executor, engine, earlier), engine.trains_on
        changes = {"device": device, "compare": prepared.config.compare if config.compare else None}
        lines = [*earlier.commands, command_line("rescore", config, **changes)]
        saved = SavedCommand(lines, to_yaml("rescore", config, config.given, **changes))
        return run_stages(prepared, saved)
