"""CORE accuracy on one core, beside the plain loop and lm-evaluation-harness, and `score` on the same models."""

import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from benchmarks.harness import Row, in_fresh_processes
from benchmarks.plain import evaluation as plain
from benchmarks.plain.valset import document_losses
from quadmix.evaluate.jobs import answer_tasks
from quadmix.evaluate.models import Scorer, describe_model
from quadmix.evaluate.tasks import Task, tasks_of_bundle
from quadmix.valset.load import load_valset
from quadmix.valset.valset import ValSet

MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
ITEMS = int(os.environ.get("QUADMIX_BENCHMARK_ITEMS", "40"))
_BATCH_SIZES = (1, 4)  # that the harness is tried at
_IN_PROCESS = SimpleNamespace(map_models=lambda function, jobs, device: map(function, jobs))

Work = Callable[[], object]


def measure(data: Path, scratch: Path) -> list[Row]:
    bundle, rows = data / "eval_bundle", []
    whole = tasks_of_bundle(bundle)
    # Evenly spaced among all items, so each task has its share of them.
    bounds = np.cumsum([0, *(len(task.ids) for task in whole)])
    counts = np.histogram((np.arange(ITEMS) + 0.5) * bounds[-1] / ITEMS, bounds)[0]
    tasks = [_first(task, count) for task, count in zip(whole, counts, strict=True) if count]
    warm_up = _first(next(task for task in whole if task.name == "copa"), 1)
    for name in MODELS:
        ours, note = _seconds(_ours, name, tasks, warm_up), f"{ITEMS} items of {len(tasks)} tasks"
        rows.append(Row(f"`eval`, {name}", ours, "s", _seconds(_plain_loop, name, tasks, bundle), note))
        if find_spec("lm_eval"):
            best, size = min((_seconds(_harness, name, tasks, size), size) for size in _BATCH_SIZES)
            rows.append(Row("The same, beside lm-evaluation-harness", ours, "s", best, f"its batch size is {size}"))
        valset = load_valset("core", tokenizer=name, eval_bundle=bundle, block_size=1024)
        sample = valset.take(np.linspace(0, len(valset) - 1, 2 * ITEMS).astype(np.intp))
        times = [_seconds(prepare, name, sample) for prepare in (_score, _plain_score)]
        rows.append(Row(f"`score`, {name}", times[0], "s", times[1], f"{len(sample)} documents"))
    return rows


def _first(task: Task, count: int) -> Task:
    return replace(task, questions=task.questions[:count], ids=task.ids[:count], passage=task.passage[:count])


def _seconds(prepare: Callable[..., Work], *arguments: object) -> float:
    """CPU seconds of the work that `prepare` returns, in a fresh process. Loading the model does not count."""
    return in_fresh_processes(1, partial(_time, prepare, *arguments))[0]


def _time(prepare: Callable[..., Work], *arguments: object) -> float:
    torch.set_num_threads(1)
    work = prepare(*arguments)
    start = time.process_time()
    work()
    return time.process_time() - start


def _ours(name: str, tasks: list[Task], warm_up: Task) -> Work:
    evaluate = partial(answer_tasks, [describe_model(name, None)], executor=_IN_PROCESS, device="cpu")
    evaluate([warm_up])
    return partial(evaluate, tasks)


def _plain_loop(name: str, tasks: list[Task], bundle: Path) -> Work:
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), Tokenizer.from_pretrained(name)
    named = {task.label: task for task in plain.read_tasks(bundle)}
    answer = partial(plain.answer, model, tokenizer, max_seq_len=describe_model(name, None).context)
    answer(named["copa"], 0)
    return lambda: [answer(named[task.name], index) for task in tasks for index in range(len(task.ids))]


def _harness(name: str, tasks: list[Task], batch_size: int) -> Work:
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    model = HFLM(name, device="cpu", dtype="float32", batch_size=batch_size)
    requests = [
        Instance("loglikelihood", {}, ("".join(question.examples) + context, continuation), 0)
        for task in tasks
        for question in task.questions
        for context, continuation in question.options
    ]
    model.loglikelihood([Instance("loglikelihood", {}, ("A", " start"), 0)], disable_tqdm=True)
    return partial(model.loglikelihood, requests, disable_tqdm=True)


def _score(name: str, sample: ValSet) -> Work:
    scorer = Scorer(describe_model(name, None), "cpu", "float32")
    scorer(sample.take(np.arange(1)))
    return partial(scorer, sample)


def _plain_score(name: str, sample: ValSet) -> Work:
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    documents = [(sample.tokens[a:b].astype(np.int64), sample.scored[a:b]) for a, b in pairwise(sample.offsets)]
    document_losses(model, documents[:1])
    return partial(document_losses, model, documents)
