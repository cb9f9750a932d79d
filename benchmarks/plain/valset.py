"""Validation sets the plain way: everything in memory, `tokenizers` with character offsets, one document at a time."""

import json
import random
import re
from pathlib import Path

import torch
import yaml
from tokenizers import Tokenizer


def core_pairs(bundle: Path) -> dict[str, list[tuple[str, str]]]:
    """Per task, each item's context with its delimiter, and its correct answer."""
    tasks, seen = {}, set()
    for task in yaml.safe_load((bundle / "core.yaml").read_text())["icl_tasks"]:
        if task["dataset_uri"] in seen:
            continue
        seen.add(task["dataset_uri"])
        with (bundle / "eval_data" / task["dataset_uri"]).open(encoding="utf-8") as file:
            pairs = [_pair(task["icl_task_type"], json.loads(line)) for line in file]
        delimiter = task.get("continuation_delimiter", " ")
        tasks[task["label"]] = [(context + delimiter, answer) for context, answer in pairs]
    return tasks


def _pair(kind: str, row: dict) -> tuple[str, str]:
    if kind == "language_modeling":
        return row["context"].strip(), row["continuation"]
    if kind == "schema":
        return row["context_options"][row["gold"]], row["continuation"]
    if row["choices"] == ["A", "B", "C", "D"]:
        line = row["query"].split("\n")[row["gold"] - 5]  # four options, then "Answer:"
        return row["query"], re.sub(r"^[A-D]\.\)?", "", line).strip()
    return row["query"], row["choices"][row["gold"]]


def tokenise(tokenizer: Tokenizer, pairs: list[tuple[str, str]]) -> list[tuple[list[int], list[bool]]]:
    """Tokens and mask of each pair, joined by one space where either side has any."""
    texts, joins = [], []
    for context, answer in pairs:
        space = " " if context.endswith(" ") or answer.startswith(" ") else ""
        texts.append(context.rstrip(" ") + space + answer.lstrip(" "))
        joins.append(len(context.rstrip(" ")))
    spec = json.loads(tokenizer.to_str()) | {"post_processor": None}  # it would trim spaces off the offsets
    rows = Tokenizer.from_str(json.dumps(spec)).encode_batch(texts, add_special_tokens=False)
    return [(row.ids, [end > join for _, end in row.offsets]) for row, join in zip(rows, joins, strict=True)]


def save_padded(documents: list[tuple[list[int], list[bool]]], path: Path, block_size: int = 2048) -> None:
    token_ids = torch.zeros(len(documents), block_size, dtype=torch.int64)
    loss_mask = torch.zeros(len(documents), block_size, dtype=torch.bool)
    for row, (ids, mask) in enumerate(documents):
        token_ids[row, : len(ids)] = torch.tensor(ids[-block_size:])
        loss_mask[row, : len(ids)] = torch.tensor(mask[-block_size:])
    torch.save({"token_ids": token_ids, "loss_mask": loss_mask}, path)


def build_core(bundle: Path, tokenizer_file: Path, path: Path, cap: int = 5000) -> None:
    chosen = [pair for pairs in core_pairs(bundle).values() for pair in random.sample(pairs, min(cap, len(pairs)))]
    save_padded(tokenise(Tokenizer.from_file(str(tokenizer_file)), chosen), path)


def build_openhermes(file: Path, tokenizer_file: Path, path: Path, cap: int = 10_000) -> None:
    rows = json.loads(file.read_text(encoding="utf-8"))
    turns = [turn["value"] for row in rows for turn in row["conversations"] if turn["from"] == "gpt"]
    chosen = [("", turn) for turn in random.sample(turns, min(cap, len(turns))) if turn]
    save_padded(tokenise(Tokenizer.from_file(str(tokenizer_file)), chosen), path)


@torch.no_grad()
def document_losses(model, documents) -> list[float]:
    """The mean cross-entropy over each document's masked tokens, from a `transformers` model's full logits."""
    losses = []
    for ids, mask in documents:
        ids, mask = torch.as_tensor(ids, dtype=torch.int64), torch.as_tensor(mask)
        logits = model(input_ids=ids[None, :-1], use_cache=False).logits[0]
        each = torch.nn.functional.cross_entropy(logits.float(), ids[1:], reduction="none")
        losses.append(float((each * mask[1:]).sum() / mask[1:].sum()))
    return losses
