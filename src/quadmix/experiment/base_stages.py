"""What `--base` adds to a run: a probe of the learning rate, the untouched base's losses, and forgetting.

Each is made of ordinary trials, so a resumed run reads them. The probe costs two to six proxies.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from quadmix.base.arrays import Floats
from quadmix.base.progress import log
from quadmix.errors import QuadmixError
from quadmix.experiment.base import UNTOUCHED, Base
from quadmix.experiment.ladder import ALSO_SCORED_SEEDS, verdict_pool
from quadmix.experiment.prepare import PreparedRun
from quadmix.experiment.trials import Trial
from quadmix.proxy.backend import ProxySpec
from quadmix.search.learning_rate import choose_rate
from quadmix.search.verdict import estimate_gain
from quadmix.valset.valset import ValSet
from quadmix.valset.variance import PassageSample

_SEED_INDEX = 99  # neither the search's nor the verdict's


def with_learning_rate(run: PreparedRun) -> PreparedRun:
    """`run`, with the base's rate in its plan. Without a base it is unchanged."""
    if (base := run.base) is None:
        return run
    if (rate := base.learning_rate) is None:
        rate, probe = _probe(run, base)
        base = replace(base, learning_rate=rate, probe=probe)
    return replace(run, base=base, plan=run.plan.with_proxy(_at_rate(base.proxy, rate)))


def _probe(run: PreparedRun, base: Base) -> tuple[float, dict[str, Any]]:
    """Whole proxies on a random selection, scored on corpus text that no proxy trains on."""
    proxy, scored_tokens = run.plan.verdict_proxy, base.scale.scored_tokens
    # General text takes an eighth of what it is given.
    if (text := run.runner.reserve.part(False, scored_tokens and 2 * scored_tokens, proxy.shape.context)) is None:
        raise QuadmixError("The corpus has too few documents to choose a learning rate on. Give --learning-rate.")
    path, weights = run.runner.folder.keep_valset(text.valset), text.weights

    def measure(rates: Sequence[float]) -> list[float]:
        trials = [_trial(run, _at_rate(proxy, rate), path) for rate in rates]
        return (run.runner.run(trials, f"Learning rates {rates[0]:g} and {rates[-1]:g}")[0] @ weights).tolist()

    before = float(_untouched_losses(run, text.valset) @ weights)
    rate, losses = choose_rate(before, measure)
    log.info("The learning rate is %g. It moves the loss on corpus text by %+.3f nats.", rate, losses[rate] - before)
    rates = [{"rate": each, "loss": loss if np.isfinite(loss) else None} for each, loss in losses.items()]
    return rate, {"untouched": before, "rates": rates}


def _untouched_losses(run: PreparedRun, valset: ValSet) -> Floats:
    """[documents], of the base with no training."""
    assert run.base
    trial = _trial(run, run.base.proxy, run.runner.folder.keep_valset(valset))
    (losses,) = run.runner.run([trial], "Scoring the untouched base")[0]
    if not np.isfinite(losses).all():
        raise QuadmixError(f"{run.base.proxy.preset} gives losses that are not finite. Check its weights.")
    return losses


def untouched_arm(run: PreparedRun) -> dict[str, Floats]:
    """The verdict's arms that need no training, with their held-out losses."""
    return {UNTOUCHED: _untouched_losses(run, run.target.held_out)} if run.base else {}


def forgetting_sets(run: PreparedRun) -> list[Path]:
    """The verdict scores its proxies on these as it trains them, since their weights are not kept."""
    return [run.runner.folder.keep_valset(run.base.data)] if run.base and run.base.data else []


def with_forgetting(run: PreparedRun, trials: dict[str, list[Trial]]) -> PreparedRun:
    """`run`, with each arm's rise in loss on --base-data over the untouched base. Texts count equally."""
    if not run.base or not (data := run.base.data):
        return run
    paths, before = tuple(forgetting_sets(run)), _untouched_losses(run, data)
    weights = np.full(len(data), 1 / len(data))
    sample, arms = PassageSample(data.task, data.passage, weights), {}
    for arm, own in trials.items():
        (losses,) = run.runner.run([replace(trial, valsets=paths) for trial in own[:ALSO_SCORED_SEEDS]], "Forgetting")
        rise = estimate_gain(losses - before, weights, sample)
        arms[arm] = {"rise": rise.gain, "low": rise.low, "high": rise.high, "seeds": len(losses)}
    record = {"data": data.metadata["name"], "documents": len(data), "untouched": float(before @ weights), "arms": arms}
    return replace(run, base=replace(run.base, forgetting=record))


def _at_rate(proxy: ProxySpec, rate: float) -> ProxySpec:
    return replace(proxy, training=replace(proxy.training, learning_rate=rate))


def _trial(run: PreparedRun, proxy: ProxySpec, valset: Path) -> Trial:
    rung, recipe = run.plan.rungs[-1], run.space.recipe(run.space.natural())
    return run.runner.trial(recipe, _SEED_INDEX, proxy, verdict_pool(run, rung), rung.windows[0], [valset])
