"""The back end and the evaluator of `--trainer`.

Each proxy gets a new scratch folder with its data, its items and `job.json`. What the command leaves there counts only
once it has exited with status 0. That is checked and copied to the proxy's folder, and the scratch folder is removed.
"""

import math
import shlex
import shutil
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from quadmix.base.arrays import Floats
from quadmix.base.messages import first_few
from quadmix.base.progress import log
from quadmix.dataset.formats import FORMATS
from quadmix.errors import DiskFull, QuadmixError
from quadmix.execution.jobs import ATTEMPTS
from quadmix.io.storage import holds_array, naming_full_disk, save_array, write_json
from quadmix.proxy.backend import ProxyData, ProxySpec, Trained
from quadmix.tokenizer import load_tokenizer
from quadmix.trainer.checkpoint import CONFIG, check_tokenizer, checkpoint_losses, discard_checkpoint, keep_checkpoint
from quadmix.trainer.command import TrainerCommand, log_tail
from quadmix.trainer.data import write_data
from quadmix.trainer.losses import ITEMS, LOSSES, read_losses, write_items
from quadmix.valset.store import read_valset
from quadmix.valset.valset import ValSet

VERSION = 1  # of what the command is given
JOB, LOG = "job.json", "trainer.log"


@dataclass(eq=False)
class TrainerBackend:
    command: TrainerCommand
    format: str
    scratch: Path
    device: str  # the kind that the command trains on, which may be on another machine
    environment: Mapping[str, str] | None = field(default=None, repr=False)  # in place of the worker's
    key: tuple[str, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.key = "trainer", str(VERSION), self.command.key, self.format

    def train(self, spec: ProxySpec, data: ProxyData, seed: int, folder: Path, device: str) -> Trained:
        self.command.check_unchanged()
        for abandoned in self.scratch.glob(f"{folder.name}-*"):  # by a worker that died
            shutil.rmtree(abandoned, ignore_errors=True)
        # The name is new each time, so that a job that outlived an earlier command cannot leave a result in it.
        work = self.scratch / f"{folder.name}-{uuid.uuid4().hex[:8]}"
        valsets = list(map(read_valset, data.valsets))
        with naming_full_disk(work):
            work.mkdir(parents=True)
            self._write_job(spec, data, seed, valsets, work)
        given = {"data": work / "data", "output": work / "output", "seed": seed % 2**31, "tokens": spec.tokens}
        given |= {"size": spec.preset, "job": work / JOB} | ({"base": spec.start} if spec.start else {})
        arguments = [word for name, value in given.items() for word in (f"--{name}", str(value))]
        try:
            self._run(arguments, work / "output", folder / LOG)
            self._collect(work / "output", folder, valsets, data.tokenizer)
        except DiskFull:
            raise
        except QuadmixError as error:
            repeat = f"To try this proxy by hand, add to the command: {shlex.join(arguments)}"
            raise QuadmixError(f"{error}\n{log_tail(folder / LOG)}\n{repeat}") from None
        shutil.rmtree(work, ignore_errors=True)  # a container may have left files that only root can remove
        return Trained(np.empty(0, np.float32), False)  # the evaluator finds a proxy that diverged

    def estimate_seconds(self, spec: ProxySpec, device: str) -> float:
        """Unknown, as only running the command could tell."""
        return math.nan

    def _write_job(self, spec: ProxySpec, data: ProxyData, seed: int, valsets: list[ValSet], work: Path) -> None:
        stream, tokenizer = data.stream(spec, seed), load_tokenizer(data.tokenizer)
        files = write_data(stream, work / "data", self.format, data.tokenizer, seed)
        write_items(work / ITEMS, valsets, data.tokenizer)
        shutil.copyfile(tokenizer.path, work / "tokenizer.json")  # a compute node may not see the Hub's cache
        job = {
            "version": VERSION,
            "format": self.format,
            "files": files,
            "items": work / ITEMS,
            "tokenizer": work / "tokenizer.json",
            "end_of_text": tokenizer.end_of_text,
            "device": self.device,
            "model": asdict(spec.shape),
            "learning_rate": spec.training.learning_rate,
        }
        write_json(work / JOB, job)

    def _run(self, arguments: list[str], output: Path, log_file: Path) -> None:
        for attempt in range(1, ATTEMPTS + 1):
            output.mkdir()
            if not (failure := self.command.run(arguments, log_file, self.environment)):
                return
            if attempt < ATTEMPTS:
                log.warning("The trainer %s. Its proxy starts again.", failure)
                with suppress(FileNotFoundError):  # moved first, since some of its files may not be ours to remove
                    shutil.rmtree(output.rename(output.with_name(f"failed-{attempt}")), ignore_errors=True)
        raise QuadmixError(
            f"The trainer failed {ATTEMPTS} times on one proxy, and last {failure}. "
            "Mend the cause and run the command again."
        )

    def _collect(self, output: Path, folder: Path, valsets: list[ValSet], tokenizer: str) -> None:
        self.command.check_unchanged()
        discard_checkpoint(folder)
        if (output / LOSSES).is_file():
            for valset, losses in zip(valsets, read_losses(output / LOSSES, valsets), strict=True):
                save_array(_reported(folder, valset), losses)
        elif (output / CONFIG).is_file():
            check_tokenizer(output, tokenizer, valsets[0], required=_is_text(self.format))
            keep_checkpoint(output, folder)
        else:
            left = first_few(sorted(path.name for path in output.glob("*")))
            raise QuadmixError(
                f"The trainer left neither {LOSSES} nor a checkpoint's {CONFIG} in its --output folder, which holds "
                f"{left}. It must write one of them there before it exits, so give sbatch --wait."
            )


@dataclass(eq=False)
class TrainerEvaluator:
    """The losses that the trainer reported, or else its checkpoint's."""

    tokenizer: str
    format: str
    key: tuple[str, ...] = ()

    def evaluate(self, checkpoint: Path, valsets: Sequence[ValSet], device: str) -> list[Floats]:
        files, tokenizer = [_reported(checkpoint, valset) for valset in valsets], load_tokenizer(self.tokenizer)
        if all(map(holds_array, files)):
            losses = [np.load(file) for file in files]
        else:
            losses = checkpoint_losses(checkpoint, valsets, self.tokenizer, _is_text(self.format), device)
        # The same bound as on a built-in proxy: twice the loss of guessing uniformly.
        if not (mean := np.concatenate(losses).mean()) <= 2 * math.log(tokenizer.vocab_size):
            log.warning("A proxy's mean loss is %.3g, where nats per token are due. See %s.", mean, checkpoint / LOG)
            return [np.full(len(valset), np.nan) for valset in valsets]
        return losses

    def estimate_seconds(self, spec: ProxySpec, valsets: Sequence[ValSet], device: str) -> float:
        return math.nan


def _reported(folder: Path, valset: ValSet) -> Path:
    return folder / f"reported-{valset.fingerprint()}.npy"


def _is_text(format: str) -> bool:
    return FORMATS[format].content != "tokens"
