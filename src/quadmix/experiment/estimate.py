"""A dry run: the plan, with its cost in time and disk, stage by stage.

A proxy's time comes from a few real steps on the device. How many arms stop early, and how far the token multiple
must be measured, depend on the losses, so the estimate takes a typical run's.
"""

import math
from functools import partial

from quadmix.dataset.costs import corpus_costs
from quadmix.experiment.ladder import ALSO_SCORED_SEEDS
from quadmix.experiment.prepare import PreparedRun
from quadmix.experiment.report import describe
from quadmix.experiment.trials import Engine
from quadmix.io.storage import fingerprint
from quadmix.proxy.backend import ProxySpec
from quadmix.results import RunResult
from quadmix.search.ladder import curve_seeds
from quadmix.search.problem import find_method
from quadmix.search.verdict import controls, early_looks
from quadmix.valset.valset import ValSet

_KEPT_OF_VERDICT = 2  # checkpoints


def dry_run(run: PreparedRun) -> RunResult:
    plan, index, executor, engine = run.plan, run.runner.index, run.runner.executor, run.runner.engine
    slots, seconds, trainings = executor.slots(engine.device), dict[str, float](), 0

    def timed(spec: ProxySpec, *valsets: list[ValSet]) -> list[float]:
        return next(executor.map_models(partial(_trial_seconds, engine), [(spec, valsets)], engine.device))

    def add(stage: str, batches: list[int], each: float) -> None:
        """A batch starts when the one before has ended."""
        seconds[stage] = seconds.get(stage, 0) + each * sum(math.ceil(count / slots) for count in batches)

    searched = find_method(run.config.method).rounds(plan.proxies) if plan.proxies else []
    if searched:
        searched[0] += plan.repeats
        add("search", searched, sum(timed(plan.search_proxy, list(run.target.strategies.values()))))
    for number, rung in enumerate(plan.rungs):
        training, scoring = timed(rung.proxy, [run.target.held_out])
        add("verdict", batches := _verdict_batches(run, number), training + scoring)
        trainings += sum(batches)
    if run.base:
        add("untouched base", [1], scoring)
        if run.base.learning_rate is None:  # a probe takes one to three pairs of proxies
            add("learning rate", [2, 2], training + scoring / 2)
            trainings += 4
        if run.base.data:
            add("forgetting", [ALSO_SCORED_SEEDS * sum(batches) // len(rung.windows)], scoring / 2)
    for multiple in (each for each in plan.multiples if each in (0.5, 2)):
        add("token multiple", [curve_seeds(multiple)], multiple * training + scoring)
        trainings += curve_seeds(multiple)

    pooled = plan.search_window[1] + sum(stop - start for start, stop in {rung.span for rung in plan.rungs})
    shares = {"pooled": pooled, "kept": plan.pooled_share, "selected": plan.tokens / int(index.domain_tokens.sum())}
    costs = corpus_costs(index, workers=executor.workers, format=run.config.format, **shares)
    seconds |= {stage: each for stage, each in costs.seconds.items() if each and (searched or stage != "write")}
    kept = sum(searched) * plan.search_proxy.shape.parameters + _KEPT_OF_VERDICT * plan.verdict_proxy.shape.parameters
    disk = (
        costs.disk_bytes
        | {"proxies": 0 if engine.trainer or run.base else 4 * kept}
        | ({} if searched else {"dataset": 0})
    )
    stages = {stage: None if math.isnan(each) else round(each) for stage, each in seconds.items()}
    estimate = {
        "seconds": None if None in stages.values() else round(sum(seconds.values())),
        "stages": stages,
        "trainings": sum(searched) + trainings,
        "rungs": [
            {"proxy": rung.proxy.preset, "tokens": rung.proxy.tokens, "seeds": len(rung.windows)} for rung in plan.rungs
        ],
        "at_once": slots,
        "disk_bytes": {name: round(size) for name, size in disk.items() if size},
        "download_bytes": costs.download_bytes,
    }
    return RunResult(describe(run), estimate=estimate)


def _verdict_batches(run: PreparedRun, number: int) -> list[int]:
    """The proxies that a rung trains before each look. Half of the arms that may stop do so at each."""
    searches, seeds = bool(run.plan.proxies), len(run.plan.rungs[number].windows)
    certain = (
        len({fingerprint(arm.recipe.to_json()) for arm in run.given.values()}) + 1 + searches
    )  # with random and the recommendation
    others = len(controls(run.space)) - 1 + searches * (len(run.space.criteria) + 1)
    others, strongest = min(others, 1) if number else others, min(others, searches)
    batches, done = [], 0
    for look, count in enumerate([*early_looks(seeds) * bool(others), seeds]):
        batches.append((count - done) * (certain + strongest + round((others - strongest) / 2**look)))
        done = count
    return batches


def _trial_seconds(engine: Engine, job: tuple[ProxySpec, tuple[list[ValSet], ...]]) -> list[float]:
    """To train the proxy, and to score it on each list of sets."""
    spec, groups = job
    scoring = [engine.evaluator.estimate_seconds(spec, valsets, engine.device) for valsets in groups]
    return [engine.backend.estimate_seconds(spec, engine.device), *scoring]
