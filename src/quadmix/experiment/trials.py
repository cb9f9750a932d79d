"""One proxy as a job: what it trains on, what it is scored on, and where both results are kept."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quadmix.execution import Executor
from quadmix.experiment.plan import Proxy, Window
from quadmix.progress import progress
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
        """Each document's loss, in the set's order."""
        return self.folder / f"losses-{valset.stem}.npy"

    @property
    def unscored(self) -> list[Path]:
        return [valset for valset in self.valsets if not self.losses_file(valset).exists()]


def run_trials(trials: Sequence[Trial], executor: Executor, description: str) -> list[NDArray[np.float64]]:
    """Finish the trials that are not finished. Returns [trials, documents] for each of their validation sets."""
    if waiting := list({trial.folder: trial for trial in trials if trial.unscored}.values()):
        with progress(description, len(waiting)) as advance:
            for _ in executor.map_models(_work, waiting, waiting[0].device):
                advance(1)
    return [np.array([np.load(trial.losses_file(valset)) for trial in trials]) for valset in trials[0].valsets]


def _work(trial: Trial) -> None:
    from quadmix.experiment.worker import run_trial  # only workers pay for importing PyTorch

    run_trial(trial)
