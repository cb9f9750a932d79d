"""A plan's cost in time and disk, before anything is trained."""

import math
from typing import Any

from quadmix.experiment.lab import Lab
from quadmix.experiment.plan import Proxy
from quadmix.search.problem import find_method
from quadmix.tokenizer import load_tokenizer
from quadmix.valset.valset import ValSet


def estimate_cost(lab: Lab) -> dict[str, Any]:
    """Time comes from a few real steps on the device. It leaves out choosing recipes and writing the dataset."""
    plan, index, slots = lab.plan, lab.index, lab.executor.slots(lab.device)
    stages = [(plan.search_proxy, list(lab.target.strategies.values())), (plan.verdict_proxy, [lab.target.held_out])]
    search_seconds, verdict_seconds = (
        next(lab.executor.map_models(_time, [(proxy, valsets, lab.device)], lab.device)) for proxy, valsets in stages
    )
    rounds = find_method(lab.settings.method).rounds(plan.proxies)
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
    return {
        "seconds": round(seconds),
        "trainings": sum(rounds) + arms,
        "at_once": slots,
        "disk_bytes": {name: round(size) for name, size in disk.items()},
    }


def _time(job: tuple[Proxy, list[ValSet], str]) -> float:
    from quadmix.experiment.worker import time_proxy

    return time_proxy(*job)
