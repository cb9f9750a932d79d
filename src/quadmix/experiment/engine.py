"""The one place where a command's options choose the device, the back end that trains proxies, and their evaluator."""

import os
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from quadmix.base.names import as_list
from quadmix.base.progress import log
from quadmix.config.commands import RunConfig
from quadmix.errors import QuadmixError
from quadmix.execution import Executor
from quadmix.execution.device import choose_device
from quadmix.experiment.base import open_branches
from quadmix.experiment.branches import BranchEvaluator
from quadmix.experiment.folder import DESCRIPTION, RunFolder
from quadmix.experiment.trials import Engine
from quadmix.trainer.backend import TrainerBackend, TrainerEvaluator
from quadmix.trainer.command import TrainerCommand
from quadmix.trainer.data import check_format


def make_engine(config: RunConfig, executor: Executor) -> Engine:
    if config.trainer:
        return _trainer_engine(config, executor)
    if (device := choose_device(config.device, executor, bool(config.ray))) == "cuda":
        from quadmix.evaluate.check import compare_with_cpu  # it imports PyTorch

        log.info("Comparing each GPU with the CPU.")
        list(executor.map_models(compare_with_cpu, [device] * executor.slots(device), device))
    if config.base:
        return Engine(device, branches := open_branches(config, executor, device), BranchEvaluator(branches))
    executor.start_models(_import_trainer, device)  # it takes seconds, and loading the target leaves cores idle
    return Engine(device)


def _import_trainer(_: str) -> None:
    for module in ("quadmix.proxy.train", "quadmix.evaluate.llama"):
        import_module(module)


def check_same_trainer(engine: Engine, earlier: dict[str, str] | None) -> None:
    """`rescore` trains again any proxy that it cannot score, so it needs what trained the others."""
    if earlier and not engine.trainer:
        raise QuadmixError("That run used --trainer, and a command is never taken from a run. Give it again.")
    if engine.trainer and engine.trainer["key"] != (earlier or {}).get("key"):
        raise QuadmixError(
            "That run's proxies were not trained by this --trainer, or its files have changed since. Give the run's "
            "own, or check the run's recipe with `quadmix compare --trainer`."
        )


def warn_of_other_trainer(engine: Engine, folder: RunFolder) -> None:
    with suppress(QuadmixError):  # it holds no run yet
        if folder.read(DESCRIPTION).get("trainer") != engine.trainer:
            log.warning("--trainer or its files differ from the last run's here, so that run's proxies are not reused.")


def _trainer_engine(config: RunConfig, executor: Executor) -> Engine:
    """Where the command finds its GPUs elsewhere, jobs take no GPU here, and --workers alone limits their number."""
    command = TrainerCommand.from_words(as_list(config.trainer or ()))
    check_format(config.format, config.tokenizer)
    no_gpu = command.submits or config.device == "cpu"
    device = "cpu" if no_gpu else choose_device("auto", executor, bool(config.ray))
    trains_on = config.device if config.device != "auto" else "cuda" if command.submits else device
    if config.device == "auto" and trains_on == "cpu":
        log.warning(
            "There is no GPU here, so the default sizes are the CPU's small ones. If the trainer finds GPUs "
            "elsewhere, give --device cuda."
        )
    # A worker's variables give a job one thread and no GPU, and srun would pass them on.
    remote_gpus = trains_on != device
    environment = dict(os.environ) if (command.submits or remote_gpus) and not config.ray else None
    scratch = RunFolder(Path(config.output).absolute()).scratch / "trainer"
    backend = TrainerBackend(command, config.format, scratch, trains_on, environment)
    log.info("The trainer is %s, up to %d at once.", command.name, executor.slots(device))
    record = {"name": command.name, "key": command.key}
    return Engine(device, backend, TrainerEvaluator(config.tokenizer, config.format), record, remote_gpus)
