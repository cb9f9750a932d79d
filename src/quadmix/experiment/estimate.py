"""A dry run: the plan, with its cost in time and disk, stage by stage.

A proxy's time comes from a few real steps on the device. How many arms stop early, and how far the token multiple
must be measured, depend on the losses, so the estimate takes a typical run's.
"""

import math
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from quadmix.dataset.costs import corpus_costs
from quadmix.experiment.effects import planned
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
_USUAL_MULTIPLES = (2, 0.5)  # one where the arms are ahead of random, and both where one is not
_CHOOSING = 7.5e-9  # seconds of the search's own arithmetic, for each proxy and token of its pool
_CHOOSING_PROXIES, _CHOOSING_TOKENS = 26, 200e6  # what the last fits cost, in proxies; the most tokens that it reads


class _Stage(NamedTuple):
    name: str
    batches: list[int]  # of proxies; each starts when the one before has ended
    seconds: float  # for one proxy
    trains: bool = True


def dry_run(run: PreparedRun) -> RunResult:
    plan, index, executor, engine = run.plan, run.runner.index, run.runner.executor, run.runner.engine
    slots, tokens, effects = executor.slots(engine.device), int(index.domain_tokens.sum()), planned(run)
    stages = [*_search_stages(run, effects[:1]), *_verdict_stages(run, effects)]
    pooled = plan.search_window[1] + sum(stop - start for start, stop in {rung.span for rung in plan.rungs})
    shares = {"pooled": pooled, "kept": plan.pooled_share, "selected": plan.tokens / tokens}
    costs = corpus_costs(index, workers=executor.workers, format=run.config.format, **shares)
    seconds = dict(costs.seconds)
    for stage in stages:
        rounds = sum(math.ceil(count / slots) for count in stage.batches)
        seconds[stage.name] = seconds.get(stage.name, 0) + rounds * stage.seconds
    # In fp16. A shared base is in fp32, with the optimiser's two moments.
    kept = (plan.proxies + plan.repeats + 6 * bool(plan.shared_base)) * plan.search_proxy.shape.parameters
    kept += _KEPT_OF_VERDICT * plan.verdict_proxy.shape.parameters
    disk = costs.disk_bytes | {"proxies": 0 if engine.trainer or run.base else 2 * kept}
    if plan.proxies:
        read = min(plan.search_window[1] * tokens, _CHOOSING_TOKENS)
        seconds["search"] += _CHOOSING * (plan.proxies + _CHOOSING_PROXIES) * read * (run.config.method == "guided")
    else:
        del seconds["write"], disk["dataset"]
    known = {name: None if math.isnan(each) else round(each) for name, each in seconds.items() if each}
    rungs = [
        {"proxy": each.proxy.preset, "tokens": each.proxy.tokens, "seeds": len(each.windows)} for each in plan.rungs
    ]
    estimate = {
        "seconds": None if None in known.values() else round(sum(seconds.values())),
        "stages": known,
        "trainings": sum(sum(stage.batches) for stage in stages if stage.trains),
        "rungs": rungs,
        "at_once": slots,
        "disk_bytes": {name: round(size) for name, size in disk.items() if size},
        "download_bytes": costs.download_bytes,
    }
    return RunResult(describe(run), estimate=estimate)


def _search_stages(run: PreparedRun, general: list[ValSet]) -> Iterator[_Stage]:
    if run.plan.shared_base:
        yield _Stage("shared base", [1], sum(_timed(run, run.plan.shared_base, [run.target.search])))
    if run.plan.proxies:
        rounds = find_method(run.config.method).rounds(run.plan.proxies)
        rounds[0] += run.plan.repeats
        valsets = [*run.target.strategies.values(), *general * (run.config.method == "guided")]
        yield _Stage("search", rounds, sum(_timed(run, run.plan.search_proxy, valsets)))


def _verdict_stages(run: PreparedRun, effects: list[ValSet]) -> Iterator[_Stage]:
    for number, rung in enumerate(run.plan.rungs):
        further = effects if rung is run.plan.rungs[-1] else []
        training, scoring, also = _timed(run, rung.proxy, [run.target.held_out], further)
        batches = [(after - before) * arms for before, after, arms in _looks(run, number)]
        yield _Stage("verdict", batches, training + scoring)
    first_seeds = [max(0, min(after, ALSO_SCORED_SEEDS) - before) * arms for before, after, arms in _looks(run, number)]
    yield _Stage("other effects", first_seeds, also, trains=False)
    for multiple in (each for each in run.plan.multiples if each in _USUAL_MULTIPLES):
        yield _Stage("token multiple", [curve_seeds(multiple)], multiple * training + scoring)
    if run.base:
        yield _Stage("untouched base", [1], scoring, trains=False)
        if run.base.learning_rate is None:  # a probe takes one to three pairs of proxies
            yield _Stage("learning rate", [2, 2], training + scoring / 2)
        if run.base.data:
            yield _Stage("forgetting", first_seeds, scoring / 2, trains=False)


def _looks(run: PreparedRun, number: int) -> Iterator[tuple[int, int, int]]:
    """A rung's seeds before and after each look, and the arms that take them. Half of those that may stop do so."""
    searches, seeds = bool(run.plan.proxies), len(run.plan.rungs[number].windows)
    given = len({fingerprint(arm.recipe.to_json()) for arm in run.given.values()})
    stoppable = len(controls(run.space)) - 1 + searches * (len(run.space.criteria) + 1)
    stoppable = min(stoppable, 1) if number else stoppable
    strongest = min(stoppable, searches)
    certain = given + 1 + searches + strongest  # with random and the recommendation
    for look, (before, after) in enumerate(pairwise([0, *early_looks(seeds) * bool(stoppable), seeds])):
        yield before, after, certain + round((stoppable - strongest) / 2**look)


def _timed(run: PreparedRun, spec: ProxySpec, *groups: list[ValSet]) -> list[float]:
    """A worker's seconds to train the proxy, and to score it on each group of sets."""
    engine = run.runner.engine
    return next(run.runner.executor.map_models(partial(_trial_seconds, engine), [(spec, groups)], engine.device))


def _trial_seconds(engine: Engine, job: tuple[ProxySpec, tuple[list[ValSet], ...]]) -> list[float]:
    spec, groups = job
    scoring = [engine.evaluator.estimate_seconds(spec, sets, engine.device) if sets else 0.0 for sets in groups]
    return [engine.backend.estimate_seconds(spec, engine.device), *scoring]
