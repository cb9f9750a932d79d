"""The time of all of CORE, beside the plain loop and lm-evaluation-harness, and `score` on the same models.

Each task is timed on a few items of typical lengths, and counts by its number of items. Every contender has one thread
in a process of its own, two at a time, which is how each gets the most from two cores. Loading a model does not count.
"""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from benchmarks.harness import Row
from benchmarks.plain import evaluation as plain
from benchmarks.plain.valset import document_losses
from quadmix.evaluate.jobs import Job, run_job, with_start
from quadmix.evaluate.models import Scorer, describe_model
from quadmix.evaluate.tasks import Question, tasks_of_bundle
from quadmix.valset import losses
from quadmix.valset.load import load_valset

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
ITEMS = int(os.environ.get("QUADMIX_BENCHMARK_ITEMS", "24"))  # shared out by size; every task then gets at least one
DOCUMENTS = 60  # for `score`


class Stratum(NamedTuple):
    task: str
    size: int  # the task's items
    indices: list[int]  # of the sampled ones, among its shuffled rows
    questions: list[Question]


Contender = Callable[[str, Path], Callable[[Stratum], object]]  # from a model's name and the bundle


def measure(data: Path, scratch: Path) -> list[Row]:
    bundle, rows = data / "eval_bundle", []
    strata = list(sample(bundle))
    baselines = {"the plain loop": plain_loop} | ({"lm-evaluation-harness": harness} if find_spec("lm_eval") else {})
    note = f"from {sum(len(stratum.indices) for stratum in strata)} items of {len(strata)} tasks"
    with ProcessPoolExecutor(2, multiprocessing.get_context("forkserver"), max_tasks_per_child=1) as pool:
        hours = {
            (name, contender): pool.submit(core_hours, contender, name, bundle, strata)
            for contender in (*baselines.values(), ours)
            for name in MODELS
        }
        scoring = {name: pool.submit(score_seconds, name, bundle) for name in MODELS}
        for name in MODELS:
            for label, baseline in baselines.items():
                own, other = hours[name, ours].result(), hours[name, baseline].result()
                rows.append(Row(f"`eval` of CORE, {name}, beside {label}", own, "core-hours", other, note))
            own, other, gap = scoring[name].result()
            rows.append(Row(f"`score`, {name}", own, "s", other, f"{DOCUMENTS} documents; losses within {gap:.0e}"))
    return rows


def sample(bundle: Path) -> Iterator[Stratum]:
    """Of each task, items at evenly spaced quantiles of length."""
    tasks = tasks_of_bundle(bundle)
    total = sum(len(task.ids) for task in tasks)
    for task in tasks:
        size, count = len(task.ids), max(round(ITEMS * len(task.ids) / total), 1)
        lengths = [sum(map(len, (*each.examples, *each.options[0]))) for each in task.questions]
        indices = np.argsort(lengths, kind="stable")[((np.arange(count) + 0.5) * size / count).astype(int)].tolist()
        yield Stratum(task.name, size, indices, [task.questions[index] for index in indices])


def core_hours(contender: Contender, name: str, bundle: Path, strata: list[Stratum]) -> float:
    torch.set_num_threads(1)
    answer = contender(name, bundle)
    answer(next(stratum for stratum in strata if stratum.task == "copa"))  # a warm-up
    return sum(_timed(answer, stratum)[0] * stratum.size / len(stratum.indices) for stratum in strata) / 3600


def ours(name: str, bundle: Path) -> Callable[[Stratum], object]:
    model = with_start(describe_model(name, None))
    return lambda stratum: run_job(Job("", name, model, "cpu", "float32", stratum.questions))


def plain_loop(name: str, bundle: Path) -> Callable[[Stratum], object]:
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), Tokenizer.from_pretrained(name)
    tasks, context = {task.label: task for task in plain.read_tasks(bundle)}, describe_model(name, None).context
    return lambda stratum: [plain.answer(model, tokenizer, tasks[stratum.task], at, context) for at in stratum.indices]


def harness(name: str, bundle: Path) -> Callable[[Stratum], object]:
    """At its default batch size of 1. Nearly all of CORE's time goes to prompts that fill a core by themselves."""
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    model = HFLM(name, device="cpu", dtype="float32")

    def answer(stratum: Stratum) -> object:
        requests = [
            Instance("loglikelihood", {}, ("".join(question.examples) + context, continuation), 0)
            for question in stratum.questions
            for context, continuation in question.options
        ]
        return model.loglikelihood(requests, disable_tqdm=True)

    return answer


def score_seconds(name: str, bundle: Path) -> tuple[float, float, float]:
    """Ours, the plain loop's, and the largest difference in a document's loss."""
    torch.set_num_threads(1)
    valset = load_valset("core", tokenizer=name, eval_bundle=bundle, block_size=1024)
    valset = valset.take(np.linspace(0, len(valset) - 1, DOCUMENTS).astype(np.intp))
    documents = [(valset.tokens[a:b].astype(np.int64), valset.scored[a:b]) for a, b in pairwise(valset.offsets)]
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    scorer = Scorer(describe_model(name, None), "cpu", "float32")
    document_losses(model, documents[:1]), scorer(valset.take(np.arange(1)))  # warm-ups
    (other, expected), (own, found) = _timed(document_losses, model, documents), _timed(scorer, valset)
    return own, other, float(np.abs(losses.document_losses(valset, found.losses) - expected).max())


def _timed(work: Callable[..., Any], *arguments: object) -> tuple[float, Any]:
    """CPU seconds, and the result."""
    start, result = time.process_time(), work(*arguments)
    return time.process_time() - start, result
