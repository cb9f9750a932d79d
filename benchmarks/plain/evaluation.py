"""CORE by nanochat's protocol: one item at a time, the whole prompt for every option, logits at every position."""

import csv
import json
import random
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml


class Task(NamedTuple):
    label: str
    kind: str
    shots: int
    delimiter: str
    baseline: float
    rows: list[dict[str, Any]]  # shuffled, then capped; each has its number in the file under "row"


class Answer(NamedTuple):
    correct: bool
    losses: list[float]  # the mean over each option's scored tokens
    lead: float  # how far the answer is from changing, in nats


def read_tasks(bundle: Path, cap: int | None = None) -> list[Task]:
    with (bundle / "eval_meta_data.csv").open(encoding="utf-8") as file:
        baselines = {row["Eval Task"]: float(row["Random baseline"]) / 100 for row in csv.DictReader(file)}
    tasks = []
    for entry in yaml.safe_load((bundle / "core.yaml").read_text(encoding="utf-8"))["icl_tasks"]:
        with (bundle / "eval_data" / entry["dataset_uri"]).open(encoding="utf-8") as file:
            rows = [json.loads(line) | {"row": number} for number, line in enumerate(file)]
        random.Random(1337).shuffle(rows)
        label, delimiter = entry["label"], entry.get("continuation_delimiter", " ")
        # The cap comes before examples are drawn, so they too come from the rows that it leaves.
        tasks.append(
            Task(label, entry["icl_task_type"], entry["num_fewshot"][0], delimiter, baselines[label], rows[:cap])
        )
    return tasks


def options(task: Task, row: dict[str, Any]) -> list[tuple[str, str]]:
    """Each option's context and continuation."""
    if task.kind == "multiple_choice":
        return [(row["query"], choice) for choice in row["choices"]]
    if task.kind == "schema":
        return [(context, row["continuation"]) for context in row["context_options"]]
    return [(row["context"].strip(), row["continuation"])]


def sequences(task: Task, index: int, tokenizer: Any, max_seq_len: int | None) -> list[tuple[list[int], int]]:
    """Each option's tokens, and how many at their end are scored. `tokenizer` is a `tokenizers.Tokenizer`."""
    others = [row for number, row in enumerate(task.rows) if number != index]
    solved = ""
    for example in random.Random(1234 + index).sample(others, task.shots):
        solved += task.delimiter.join(options(task, example)[example.get("gold", 0)]) + "\n\n"
    bos = next(token for token in map(tokenizer.token_to_id, ("<|bos|>", "<|endoftext|>")) if token is not None)

    def encode(text: str) -> list[int]:
        return [bos, *tokenizer.encode(text, add_special_tokens=False).ids]

    pairs = options(task, task.rows[index])
    tokens = [encode(solved + context + task.delimiter + continuation) for context, continuation in pairs]
    if task.kind == "multiple_choice":
        scored = [len(option) - agreement(tokens) for option in tokens]
    elif task.kind == "schema":
        scored = [agreement([option[::-1] for option in tokens])] * len(tokens)
    else:
        question = encode((solved + pairs[0][0] + task.delimiter).strip())
        assert len(question) < len(tokens[0]) and tokens[0][: len(question)] == question
        scored = [len(tokens[0]) - len(question)]
    return [(option[-max_seq_len:] if max_seq_len else option, n) for option, n in zip(tokens, scored, strict=True)]


def agreement(lists: list[list[int]]) -> int:
    """How many first entries the lists have in common."""
    count = 0
    while all(count < len(entries) and entries[count] == lists[0][count] for entries in lists):
        count += 1
    return count


@torch.no_grad()
def answer(model: Any, tokenizer: Any, task: Task, index: int, max_seq_len: int | None) -> Answer:
    """`model` is a Hugging Face causal model. The options are one batch, padded on the right."""
    found = sequences(task, index, tokenizer, max_seq_len)
    longest = max(len(tokens) for tokens, _ in found)
    batch = torch.tensor([tokens + [0] * (longest - len(tokens)) for tokens, _ in found], device=model.device)
    logits = model(batch).logits
    following = batch.roll(-1, 1)
    nats = torch.nn.functional.cross_entropy(logits.flatten(0, 1), following.flatten(), reduction="none").view_as(batch)
    likeliest = logits.argmax(-1)
    spans = [slice(len(tokens) - scored - 1, len(tokens) - 1) for tokens, scored in found]
    losses = [nats[option, span].mean().item() for option, span in enumerate(spans)]
    if task.kind == "language_modeling":
        span = spans[0]
        wanted, scores = following[0, span, None], logits[0, span]
        lead = (scores.gather(1, wanted)[:, 0] - scores.scatter(1, wanted, -torch.inf).amax(1)).min().item()
        return Answer(bool((likeliest[0, span] == following[0, span]).all()), losses, abs(lead))
    gold = task.rows[index]["gold"]
    lead = min(loss for option, loss in enumerate(losses) if option != gold) - losses[gold]
    return Answer(losses.index(min(losses)) == gold, losses, abs(lead))


def core(tasks: list[Task], accuracies: list[float]) -> float:
    centred = [
        (accuracy - task.baseline) / (1 - task.baseline) for task, accuracy in zip(tasks, accuracies, strict=True)
    ]
    return sum(centred) / len(centred)
