"""gpt2's answers to the first items of every CORE task, by the evaluator and by the plain loop."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from benchmarks.harness import Row
from benchmarks.plain import evaluation as plain
from quadmix.evaluate.jobs import answer_tasks
from quadmix.evaluate.models import describe_model
from quadmix.evaluate.tasks import Task, tasks_of_bundle
from quadmix.execution import open_executor

MODEL, CONTEXT, ITEMS = "openai-community/gpt2", 1024, 30
NEAR_TIE = 0.001  # nats


def measure(data: Path, scratch: Path) -> list[Row]:
    return compare(plain_answers(data / "eval_bundle", scratch), tasks_of_bundle(data / "eval_bundle", cap=ITEMS))


def compare(expected: list[dict[str, Any]], tasks: list[Task]) -> list[Row]:
    with open_executor() as executor:
        [answers] = answer_tasks([describe_model(MODEL, None)], tasks, executor, "cpu")
    found = {task.name: each for task, each in zip(tasks, answers, strict=True)}
    leads, gaps = [], []
    for answer in expected:
        ours, index, losses = found[answer["task"]], answer["index"], answer["losses"]
        gaps.append(np.abs(ours.losses[index, : len(losses)] - losses))
        if ours.correct[index] != answer["correct"]:
            leads.append(answer["lead"])
    ties = sum(answer["lead"] < NEAR_TIE for answer in expected)
    note = f"of {len(expected)}; {ties} are within {NEAR_TIE} nats of a tie"
    return [
        Row("Answers of gpt2 that equal the plain loop's", len(expected) - len(leads), "items", note=note),
        Row("Answers that differ at a near-tie", sum(lead < NEAR_TIE for lead in leads), "items"),
        Row("Answers that differ otherwise", sum(lead >= NEAR_TIE for lead in leads), "items"),
        Row("Largest difference in an option's loss", float(np.nanmax(np.concatenate(gaps))), "nats"),
    ]


def plain_answers(bundle: Path, folder: Path) -> list[dict[str, Any]]:
    """An hour's work for one core. Each answer is appended to a file in `folder`, so a second call resumes."""
    file = folder / "answers.jsonl"
    folder.mkdir(parents=True, exist_ok=True)
    file.touch()
    found = [json.loads(line) for line in file.read_text().splitlines()]
    done = {(answer["task"], answer["index"]) for answer in found}
    tasks = plain.read_tasks(bundle, ITEMS)
    if todo := [(task, index) for index in range(ITEMS) for task in tasks if (task.label, index) not in done]:
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
        tokenizer = Tokenizer.from_pretrained(MODEL)
    for task, index in todo:
        answer = plain.answer(model, tokenizer, task, index, CONTEXT)
        found.append({"task": task.label, "index": index, "row": task.rows[index]["row"]} | answer._asdict())
        with file.open("a") as out:
            print(json.dumps(found[-1]), file=out)
    return found
