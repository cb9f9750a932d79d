"""Putting questions to models on all workers. Each job's answers are cached, so an evaluation resumes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import tokenizers

from quadmix.base.arrays import Floats
from quadmix.base.progress import progress
from quadmix.evaluate.answers import Answers, as_documents, encode, judge
from quadmix.evaluate.models import NamedModel, Scorer, model_version
from quadmix.evaluate.tasks import Question, Task
from quadmix.execution import Executor
from quadmix.io.storage import cache_dir, fingerprint, holds_array, save_array
from quadmix.proxy.arithmetic import keep_freed_memory
from quadmix.tokenizer import load_tokenizer

_RULES = 1  # raise it when a change to the protocol or the measures makes cached answers stale
# Jobs are cut by the task alone, so that answers do not depend on the number of workers.
_JOBS_PER_TASK = 16
_JOB_CHARACTERS = {"cpu": (8000, 250_000), "cuda": (250_000, 4_000_000)}  # the least and the most

_loaded: dict[str, Scorer] = {}  # in a worker: the model of its last job


@dataclass(frozen=True)
class Job:
    key: str  # of all that the answers depend on
    model_key: str
    model: NamedModel
    device: str
    dtype: str
    questions: list[Question]


def answer_tasks(
    models: Sequence[NamedModel], tasks: Sequence[Task], executor: Executor, device: str, dtype: str = "float32"
) -> list[list[Answers]]:
    """The answers of each model to each task, in the order of its questions."""
    parts = [_cut(task.questions, device) for task in tasks]
    batches = [[[task.questions[at] for at in part] for part in cut] for task, cut in zip(tasks, parts, strict=True)]
    digests = [[fingerprint([tuple(question) for question in batch]) for batch in cut] for cut in batches]
    todo: dict[str, Job] = {}
    keys = []  # [models, tasks, parts]
    for model in models:
        model, version = with_start(model), model_version(model.name)
        tokenizer = load_tokenizer(model.tokenizer).fingerprint
        model_key = fingerprint(_RULES, version, tokenizer, model.start, model.context, device, dtype)
        keys.append([[fingerprint(model_key, digest) for digest in cut] for cut in digests])
        jobs = [
            Job(key, model_key, model, device, dtype, batch)
            for cut_keys, cut in zip(keys[-1], batches, strict=True)
            for key, batch in zip(cut_keys, cut, strict=True)
            if not holds_array(_cached(key))
        ]
        # Model by model, so that a worker loads each once. The smallest jobs come last, to level the workers.
        todo |= {job.key: job for job in sorted(jobs, key=_work, reverse=True)}
    if todo:
        with progress("Evaluating", sum(map(_work, todo.values()))) as advance:
            for key, table in executor.map_models(run_job, list(todo.values()), device):
                save_array(_cached(key), table)
                advance(_work(todo[key]))
    return [[_gather(*each) for each in zip(of_model, parts, strict=True)] for of_model in keys]


def run_job(job: Job) -> tuple[str, Floats]:
    """The job's key, and its `Answers` as the columns of one table."""
    if job.model_key not in _loaded:
        _loaded.clear()
        _loaded[job.model_key] = Scorer(job.model, job.device, job.dtype)
        keep_freed_memory()
    prompts = encode(job.questions, load_tokenizer(job.model.tokenizer), job.model.start, job.model.context)
    greedy = any(question.kind == "language_modeling" for question in job.questions)
    if any(prompt.scored for prompt in prompts):
        losses, likeliest = _loaded[job.model_key](as_documents(prompts), greedy)
    else:
        losses, likeliest = np.empty(0, np.float32), None
    return job.key, np.column_stack(judge(job.questions, prompts, losses, likeliest))


def with_start(model: NamedModel) -> NamedModel:
    """With the BOS that nanochat takes. It knows these two only; any other model keeps its own start."""
    tokenizer = load_tokenizer(model.tokenizer)
    named = map(tokenizers.Tokenizer.from_file(str(tokenizer.path)).token_to_id, ("<|bos|>", "<|endoftext|>"))
    start = tuple(token for token in named if token is not None)[:1] or model.start or (tokenizer.end_of_text,)
    return replace(model, start=start)


def _cut(questions: list[Question], device: str) -> list[list[int]]:
    """Jobs of like size, as indices. Questions that start alike stay together, to share their work."""
    order = np.array(sorted(range(len(questions)), key=lambda at: (questions[at].examples, questions[at].options)))
    sizes = np.array([_characters(questions[at]) for at in order])
    job = (sizes.cumsum() - sizes) // np.clip(sizes.sum() / _JOBS_PER_TASK, *_JOB_CHARACTERS[device])
    return [part.tolist() for part in np.split(order, np.flatnonzero(np.diff(job)) + 1)]


def _characters(question: Question) -> int:
    leads, continuations = zip(*question.options, strict=True)
    return sum(map(len, (*question.examples, *set(leads), *continuations)))


def _work(job: Job) -> int:
    return sum(map(_characters, job.questions))


def _cached(key: str) -> Path:
    return cache_dir() / "answers" / f"{key}.npy"


def _gather(keys: list[str], parts: list[list[int]]) -> Answers:
    tables = [np.load(_cached(key)) for key in keys]
    whole = np.full((sum(map(len, parts)), max(table.shape[1] for table in tables)), np.nan)
    for part, table in zip(parts, tables, strict=True):
        whole[part, : table.shape[1]] = table
    return Answers(whole[:, 0], whole[:, 1], whole[:, 2], whole[:, 3:])
