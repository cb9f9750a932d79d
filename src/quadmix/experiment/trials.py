"""Trials: one proxy each, trained on a recipe's selection from a pool, saved and scored by a worker.

A trial's folder is named after all that its result depends on, so a finished trial costs only the reading of its
losses. A diverged proxy is not tried again: at a lower learning rate, its loss would not be comparable.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import dropwhile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quadmix.base.arrays import Floats
from quadmix.base.progress import log, progress
from quadmix.corpus.index import CorpusIndex
from quadmix.corpus.pool import Pool, build_pool, open_pool
from quadmix.errors import QuadmixError
from quadmix.evaluate.evaluator import Evaluator, LossEvaluator
from quadmix.execution import Executor
from quadmix.experiment.folder import VERSION, RunFolder
from quadmix.experiment.general import Reserve, is_reserved, open_reserve
from quadmix.experiment.plan import Window
from quadmix.io.storage import fingerprint, holds_array, save_array, write_json
from quadmix.proxy.backend import Backend, LlamaBackend, ProxyData, ProxySpec
from quadmix.recipe.budget import UnreachableBudget
from quadmix.recipe.recipe import Recipe
from quadmix.selection.in_memory import Documents
from quadmix.valset.store import read_valset

RECORD = "trial.json"
TOO_MANY_DIVERGED = (
    "Too many proxies diverged for the rest to be trusted: their losses are not finite, or have blown up. "
    "Check the device, and run the command again with another --seed or with --softmax exact."
)


@dataclass(frozen=True)
class Engine:
    """What trains and scores the proxies, and on which kind of device."""

    device: str
    backend: Backend = LlamaBackend()  # noqa: RUF009 (it has no state)
    evaluator: Evaluator = LossEvaluator()  # noqa: RUF009
    trainer: dict[str, str] | None = None  # the name and key of the user's command
    remote_gpus: bool = False  # that command finds its GPUs elsewhere, as `srun` does

    @property
    def trains_on(self) -> str:
        """The kind of device that sets the default sizes."""
        return "cuda" if self.remote_gpus else self.device


@dataclass(frozen=True)
class Trial:
    folder: Path
    recipe: Recipe
    seed: int
    proxy: ProxySpec
    pool: Path
    window: Window
    selected_share: float  # the budget over the corpus's tokens
    tokenizer: str
    valsets: tuple[Path, ...]
    engine: Engine
    reserved: tuple[int, ...]  # the keys of the documents that are kept for general text

    def losses_file(self, valset: Path) -> Path:
        """Each document's loss, in the set's order. All are NaN if the proxy diverged."""
        return self.folder / f"losses-{valset.stem}.npy"

    @property
    def unscored(self) -> list[Path]:
        """The sets from the first without losses on. Those that are scored together are so again after a kill."""
        return list(dropwhile(lambda valset: holds_array(self.losses_file(valset)), self.valsets))


@dataclass(frozen=True)
class TrialRunner:
    """Makes and runs the trials of one corpus, budget and seed."""

    index: CorpusIndex
    budget: int
    seed: int
    folder: RunFolder
    executor: Executor
    engine: Engine

    @cached_property
    def reserve(self) -> Reserve:
        return open_reserve(self.index, self.folder.path / "pools" / "general", self.executor, self.seed)

    def pool(self, name: str, window: Window) -> Pool:
        folder = self.folder.path / "pools" / name
        return build_pool(self.index, folder, self.executor, start=window[0], stop=window[1], seed=self.seed)

    def proxy_seed(self, seed_index: int) -> int:
        """Index 0 is the search's, the next ones are its repeats', and those from 100 the verdict's."""
        return int(np.random.SeedSequence([self.seed, seed_index]).generate_state(1)[0])

    def trial(
        self, recipe: Recipe, seed_index: int, proxy: ProxySpec, pool: Pool, window: Window, valsets: Sequence[Path]
    ) -> Trial:
        seed, index, engine = self.proxy_seed(seed_index), self.index, self.engine
        inputs = index.fingerprint, self.budget, window, proxy.key, recipe.to_json(), seed, self.reserve.keys
        folder = self.folder.proxy(fingerprint(VERSION, *inputs, *engine.backend.key, *engine.evaluator.key))
        share = self.budget / int(index.domain_tokens.sum())
        data = pool.folder, window, share, index.tokenizer
        return Trial(folder, recipe, seed, proxy, *data, tuple(valsets), engine, self.reserve.keys)

    def run(self, trials: Sequence[Trial], description: str) -> list[Floats]:
        """Finish the trials that are not finished. Returns [trials, documents] for each set that they all have."""
        tolerated = max(2, len(trials) // 4)
        if waiting := list({trial.folder: trial for trial in trials if trial.unscored}.values()):
            diverged = 0
            with progress(description, len(waiting)) as advance:
                for finite in self.executor.map_models(_run_trial, waiting, self.engine.device):
                    advance(1)
                    if not finite:
                        log.warning("A proxy diverged. It is left out, and counted in the result.")
                        if (diverged := diverged + 1) > tolerated:
                            raise QuadmixError(TOO_MANY_DIVERGED)
        valsets = [valset for valset in trials[0].valsets if all(valset in trial.valsets for trial in trials)]
        losses = [np.array([np.load(trial.losses_file(valset)) for trial in trials]) for valset in valsets]
        if have_diverged(losses).sum() > tolerated:
            raise QuadmixError(TOO_MANY_DIVERGED)
        return losses


def have_diverged(losses: Sequence[Floats]) -> NDArray[np.bool_]:
    """[trials], from what `TrialRunner.run` returns."""
    return ~np.all([np.isfinite(of_set).all(1) for of_set in losses], axis=0)


def _run_trial(trial: Trial) -> bool:
    """A worker's job: score the saved proxy, or train it first. False if it diverged."""
    paths, engine, values = trial.unscored, trial.engine, None
    valsets = [read_valset(path) for path in paths]
    if (trial.folder / RECORD).exists():
        with suppress(QuadmixError):  # the checkpoint is absent or damaged
            values = engine.evaluator.evaluate(trial.folder, valsets, engine.device)
    if values is None:
        trained = engine.backend.train(trial.proxy, _select(trial), trial.seed, trial.folder, engine.device)
        record = {"recipe": trial.recipe.to_json(), "seed": trial.seed, "proxy": trial.proxy.to_json()}
        write_json(trial.folder / RECORD, record | {"training_loss": trained.losses})
        missing = [np.full(len(valset), np.nan) for valset in valsets]
        values = missing if trained.diverged else engine.evaluator.evaluate(trial.folder, valsets, engine.device)
    for path, losses in reversed(list(zip(paths, values, strict=True))):  # the first is saved last: see `unscored`
        save_array(trial.losses_file(path), np.where(np.isfinite(losses).all(), losses, np.nan))
    return all(np.isfinite(losses).all() for losses in values)


def _select(trial: Trial) -> ProxyData:
    """The recipe's selection from the trial's window of the pool, at the budget scaled to that window."""
    # A damaged pool is made again with the same description, and reading the old file's mapping would crash.
    stamp = (trial.pool / "pool.json").read_bytes() + b"%d" % (trial.pool / "pool.bin").stat().st_ino
    pool, inside, documents = _open_window(trial.pool, stamp, trial.window, trial.seed, trial.reserved)
    copies = np.zeros(len(inside))
    copies[inside] = window_copies(documents, trial.recipe, trial.selected_share)
    return ProxyData(pool, copies, trial.tokenizer, trial.valsets)


def window_copies(documents: Documents, recipe: Recipe, selected_share: float) -> Floats:
    """Each document's expected copies, when the recipe selects that share of their tokens."""
    with suppress(UnreachableBudget):  # near the corpus's limit, a sample may fall a little short
        return documents.select(recipe, round(selected_share * documents.domain_tokens.sum()))[1]
    return documents.expected_copies(replace(recipe, shares=None))


@lru_cache(maxsize=1)
def _open_window(
    folder: Path, stamp: bytes, window: Window, seed: int, reserved: tuple[int, ...]
) -> tuple[Pool, NDArray[np.bool_], Documents]:
    """`stamp` tells a pool from an earlier one in the same folder."""
    pool = open_pool(folder)
    inside = (pool.draw >= window[0]) & (pool.draw < window[1]) & ~is_reserved(pool.table.key, reserved)
    return pool, inside, Documents.from_pool(pool, seed, inside)
