"""Training for the verdict: the arms of one rung, a few seeds at a time, and random data at other token counts.

A rung costs a proxy for each arm and seed, less the arms that stop early. Identical recipes share their proxies.
Once a batch is scored, its checkpoints are discarded, except the largest rung's first few, which later stages use.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from quadmix.base.arrays import Floats
from quadmix.base.sizes import format_size
from quadmix.corpus.pool import Pool
from quadmix.errors import QuadmixError
from quadmix.experiment.plan import Rung
from quadmix.experiment.prepare import PreparedRun
from quadmix.experiment.trials import TOO_MANY_DIVERGED, Trial, have_diverged
from quadmix.recipe.recipe import Recipe
from quadmix.search.ladder import curve_seeds, gains_over_random, needs_measuring
from quadmix.search.verdict import RANDOM, ArmLosses, early_looks
from quadmix.valset.variance import PassageSample

ALSO_SCORED_SEEDS = 3
_FIRST_SEED_INDEX, _INDICES_PER_RUNG, _SEED_ATTEMPTS = 100, 1000, 4


@dataclass(frozen=True)
class TrainedRung:
    rung: Rung
    arms: ArmLosses
    trials: dict[str, list[Trial]]  # by arm, one per seed
    seed_indices: list[int]
    diverged: dict[str, int]


@dataclass(frozen=True)
class Ladder:
    run: PreparedRun
    named: Sequence[str]  # the arms that can claim a win
    stoppable: set[str]
    untrained: Mapping[str, Floats]  # [documents]

    def train(self, number: int, recipes: Mapping[str, Recipe], also_scored: Sequence[Path] = ()) -> TrainedRung:
        """A diverged proxy costs every arm that seed, so that the arms are still compared on the same ones."""
        rung, diverged = self.run.plan.rungs[number], Counter[str]()
        seeds, first = len(rung.windows), _FIRST_SEED_INDEX + _INDICES_PER_RUNG * number
        attempts = np.zeros(seeds, int)
        while attempts.max() < _SEED_ATTEMPTS:
            indices = (first + np.arange(seeds) + seeds * attempts).tolist()
            arms, trials = self._train_seeds(rung, recipes, indices, also_scored)
            failed = {name: np.flatnonzero(have_diverged([losses])) for name, losses in arms.losses.items()}
            if not len(lost := np.concatenate(list(failed.values()))):
                return TrainedRung(rung, arms, trials, indices, dict(diverged))
            diverged.update(name for name, own in failed.items() for _ in own)
            discard_checkpoints(trial for own in trials.values() for seed, trial in enumerate(own) if seed in lost)
            attempts[lost] += 1
        raise QuadmixError(TOO_MANY_DIVERGED)

    def _train_seeds(
        self, rung: Rung, recipes: Mapping[str, Recipe], indices: list[int], also_scored: Sequence[Path]
    ) -> tuple[ArmLosses, dict[str, list[Trial]]]:
        """All seeds of the arms that are not stopped, or those up to the first look at which one has diverged."""
        runner, held_out, pool = self.run.runner, self.run.target.held_out, verdict_pool(self.run, rung)
        weights, valset = self.run.target.objective.document_weights(held_out), runner.folder.keep_valset(held_out)
        sample, seeds = PassageSample(held_out.task, held_out.passage, weights), len(indices)
        sets = [[valset, *also_scored] if seed < ALSO_SCORED_SEEDS else [valset] for seed in range(seeds)]
        # Proxies that are not scored on the further sets now need their weights for that later.
        kept = 0 if rung is not self.run.plan.rungs[-1] else 1 if also_scored else ALSO_SCORED_SEEDS
        running, losses, trials = list(recipes), dict[str, Floats](), dict[str, list[Trial]]()
        for count in [*early_looks(seeds) * any(name in self.stoppable for name in recipes), seeds]:
            for name in running:
                each = zip(indices[:count], rung.windows, sets, strict=False)
                trials[name] = [runner.trial(recipes[name], i, rung.proxy, pool, at, on) for i, at, on in each]
            description = f"Verdict, {rung.proxy.preset}, {count} of {seeds} seeds"
            found = runner.run([trial for name in running for trial in trials[name]], description)[0]
            discard_checkpoints(trial for name in running for trial in trials[name][kept:])
            losses |= zip(running, found.reshape(len(running), count, -1), strict=True)
            fixed = {name: np.tile(row, (seeds, 1)) for name, row in self.untrained.items()}
            arms = ArmLosses(losses | fixed, weights, sample, seeds, self.named, self.stoppable)
            if count == seeds or have_diverged([found]).any():
                break
            stopped = arms.to_stop(running)
            running = [name for name in running if name not in stopped]
        return arms, trials

    def random_curve(self, top: TrainedRung, names: Sequence[str]) -> dict[float, Floats]:
        """Random data's losses [seeds, documents] at the multiples of the rung's tokens that the arms `names` need.

        Each is a training with a schedule of its own, on a selection of that multiple of the budget.
        """
        run, rung, random, curve = self.run, top.rung, top.trials[RANDOM][0], dict[float, Floats]()
        for multiple in run.plan.multiples:
            if not any(needs_measuring(multiple, gains_over_random(top.arms, name, curve)) for name in names):
                continue
            runner, pool = replace(run.runner, budget=round(multiple * run.plan.tokens)), verdict_pool(run, rung)
            proxy = replace(rung.proxy, tokens=round(multiple * rung.proxy.tokens))
            seeds = zip(top.seed_indices[: curve_seeds(multiple)], rung.windows, strict=False)
            trials = [runner.trial(random.recipe, i, proxy, pool, at, random.valsets[:1]) for i, at in seeds]
            losses = runner.run(trials, f"Random data, {format_size(proxy.tokens)} tokens")
            discard_checkpoints(trials)
            if not have_diverged(losses).any():
                curve[multiple] = losses[0]
        return curve


def verdict_pool(run: PreparedRun, rung: Rung) -> Pool:
    """Rungs with the same span of documents share one."""
    number = [each.span for each in run.plan.rungs].index(rung.span)
    return run.runner.pool(f"verdict-{number + 1}" if number else "verdict", rung.span)


def discard_checkpoints(trials: Iterable[Trial]) -> None:
    """Their losses stay, so a rerun trains nothing. A proxy that must be scored on another set is trained again."""
    for trial in trials:
        for path in trial.folder.glob("*.safetensors"):
            path.unlink(missing_ok=True)
