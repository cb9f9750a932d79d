"""A dry run: the plan, with its cost in time and disk.

Time comes from a few real steps on the device. It leaves out choosing recipes and writing the dataset.
"""

import math
from functools import partial

from quadmix.experiment.prepare import PreparedRun
from quadmix.experiment.report import describe
from quadmix.experiment.trials import Engine
from quadmix.proxy.backend import ProxySpec
from quadmix.results import RunResult
from quadmix.search.problem import find_method
from quadmix.tokenizer import load_tokenizer
from quadmix.valset.valset import ValSet


def dry_run(run: PreparedRun) -> RunResult:
    plan, index, executor, engine = run.plan, run.runner.index, run.runner.executor, run.runner.engine
    slots = executor.slots(engine.device)
    stages = [(plan.search_proxy, list(run.target.strategies.values())), (plan.verdict_proxy, [run.target.held_out])]
    search_seconds, verdict_seconds = (
        next(executor.map_models(partial(_trial_seconds, engine), [stage], engine.device)) for stage in stages
    )
    rounds = find_method(run.config.method).rounds(plan.proxies)
    rounds[0] += plan.repeats
    arms = (3 + len(index.criteria)) * len(plan.verdict_windows)
    seconds = search_seconds * sum(math.ceil(count / slots) for count in rounds)
    seconds += verdict_seconds * math.ceil(arms / slots)

    corpus_tokens = int(index.domain_tokens.sum())
    pooled = sum(stop - start for start, stop in (plan.search_window, plan.verdict_span))
    disk = {
        "pools": pooled * corpus_tokens * load_tokenizer(index.tokenizer).dtype.itemsize,
        "proxies": 4 * (sum(rounds) * plan.search_proxy.shape.parameters + arms * plan.verdict_proxy.shape.parameters),
        "dataset": sum(part.text_bytes for part in index.parts) * plan.tokens / corpus_tokens,  # before compression
    }
    sizes = {name: round(size) for name, size in disk.items()}
    estimate = {"seconds": round(seconds), "trainings": sum(rounds) + arms, "at_once": slots, "disk_bytes": sizes}
    return RunResult(describe(run), estimate=estimate)


def _trial_seconds(engine: Engine, stage: tuple[ProxySpec, list[ValSet]]) -> float:
    spec, valsets = stage
    training = engine.backend.estimate_seconds(spec, engine.device)
    return training + engine.evaluator.estimate_seconds(spec, valsets, engine.device)
