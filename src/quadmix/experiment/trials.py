"""One proxy as a job: what it trains on, what it is scored on, and where both results are kept."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quadmix.base.progress import log, progress
from quadmix.errors import QuadmixError
from quadmix.execution import Executor
from quadmix.experiment.plan import Proxy, Window
from quadmix.io.storage import holds_array
from quadmix.recipe.recipe import Recipe


@dataclass(frozen=True)
class Trial:
    folder: Path
    recipe: Recipe
    seed: int
    proxy: Proxy
    pool: Path
    window: Window
    selected_share: float  # the budget over the corpus's tokens
    tokenizer: str
    valsets: tuple[Path, ...]
    device: str

    def losses_file(self, valset: Path) -> Path:
        """Each document's loss, in the set's order. All are NaN if the proxy diverged."""
        return self.folder / f"losses-{valset.stem}.npy"

    @property
    def unscored(self) -> list[Path]:
        return [valset for valset in self.valsets if not holds_array(self.losses_file(valset))]


def are_sound(losses: Sequence[NDArray[np.float64]]) -> NDArray[np.bool_]:
    """[trials], from what `run_trials` returns: false for a proxy that diverged."""
    return np.all([np.isfinite(runs).all(1) for runs in losses], axis=0)


def too_many_diverged() -> QuadmixError:
    return QuadmixError(
        "Too many proxies diverged for the rest to be trusted: their losses are not finite, or have blown up. "
        "Check the device, and run the command again with another --seed or with --softmax exact."
    )


def run_trials(trials: Sequence[Trial], executor: Executor, description: str) -> list[NDArray[np.float64]]:
    """Finish the trials that are not finished. Returns [trials, documents] for each of their validation sets."""
    tolerated = max(2, len(trials) // 4)
    if waiting := list({trial.folder: trial for trial in trials if trial.unscored}.values()):
        diverged = 0
        with progress(description, len(waiting)) as advance:
            for sound in executor.map_models(_work, waiting, waiting[0].device):
                advance(1)
                if not sound:
                    log.warning("A proxy diverged. It is left out, and counted in the result.")
                    if (diverged := diverged + 1) > tolerated:
                        raise too_many_diverged()
    losses = [np.array([np.load(trial.losses_file(valset)) for trial in trials]) for valset in trials[0].valsets]
    if (~are_sound(losses)).sum() > tolerated:
        raise too_many_diverged()
    return losses


def _work(trial: Trial) -> bool:
    from quadmix.experiment.worker import run_trial  # only workers pay for importing PyTorch

    return run_trial(trial)
