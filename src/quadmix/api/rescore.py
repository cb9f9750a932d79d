"""`quadmix rescore`."""

from pathlib import Path
from typing import Any

from quadmix.corpus.spec import CorpusSpec
from quadmix.errors import QuadmixError
from quadmix.execution import open_executor
from quadmix.execution.device import choose_device
from quadmix.experiment import pipeline
from quadmix.experiment.earlier import Earlier
from quadmix.experiment.folder import RunFolder
from quadmix.experiment.settings import Settings
from quadmix.reporting.command import command_line

# What belongs to one validation set does not carry over to another.
_OF_THE_SET = ("val_column", "num_samples_per_task", "strategy", "task_weight")
_CHANGEABLE = {"val_set", "eval_bundle", "val_source", "objective", "min_share", "max_share"}
_CHANGEABLE |= {"verdict_proxy", "verdict_seeds", "decontaminate", *_OF_THE_SET}


def rescore(
    run: str | Path,
    output: str | Path,
    *,
    device: str = "auto",
    workers: int | None = None,
    ray: str | None = None,
    **changes: Any,
) -> dict[str, Any]:
    """Choose a recipe for a new target or objective from a finished run's proxies. Only the verdict trains new ones.

    `changes` are options of `run` that leave the proxies as they are. The rest keep their values in `run`.
    """
    if fixed := sorted(changes.keys() - _CHANGEABLE):
        raise QuadmixError(f"rescore cannot change {', '.join(fixed)}, which the proxies depend on. Start a new run.")
    folder = RunFolder(Path(output).resolve())
    if folder.path == Path(run).resolve():
        raise QuadmixError(f"rescore would overwrite the result in {run}. Give another folder to -o.")
    earlier = Earlier.read(RunFolder(Path(run).resolve()))
    given = {name: value for name, value in changes.items() if value is not None}
    reset = dict.fromkeys(_OF_THE_SET) if "val_set" in given else {}
    settings = Settings(**earlier.description["settings"] | reset | given)
    with open_executor(workers, ray) as executor:
        device = choose_device(device, executor, bool(ray))
        corpus = CorpusSpec.from_json(earlier.description["corpus"])
        job = pipeline.prepare(corpus, settings, folder, executor, device, earlier)
        command = command_line("rescore", [run], given | {"device": device, "ray": ray, "output": output})
        return pipeline.conduct(job, [*earlier.commands, command])
