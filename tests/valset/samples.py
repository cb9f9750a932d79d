"""Small made-up sets for the tests."""

import io
import json
import zipfile
from itertools import pairwise

import torch
import yaml

from quadmix.tokenizer import load_tokenizer

BUNDLE = {
    "copa": (
        {"icl_task_type": "multiple_choice"},
        [
            {"query": f"Lamp {n} broke, so", "choices": ["it rained.", f"room {n} went dark."], "gold": 1}
            for n in range(10)
        ],
    ),
    "jeopardy": (
        {"icl_task_type": "language_modeling", "continuation_delimiter": "\nAnswer: "},
        [{"context": f" The number after {n} ", "continuation": str(n + 1)} for n in range(20)],
    ),
    "winograd": (
        {"icl_task_type": "schema"},
        [{"context_options": [f"Cat {n}", f"Dog {n}"], "continuation": "barked.", "gold": 1} for n in range(5)],
    ),
}


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def write_bundle(folder, tasks=BUNDLE):
    entries = [{"label": label, "dataset_uri": f"my_kind/{label}.jsonl"} | entry for label, (entry, _) in tasks.items()]
    for label, (_, rows) in tasks.items():
        write_jsonl(folder / "eval_data" / "my_kind" / f"{label}.jsonl", rows)
    (folder / "core.yaml").write_text(yaml.safe_dump({"icl_tasks": [*entries, entries[0] | {"label": "again"}]}))
    return folder


def zipped(folder):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in folder.rglob("*"):
            archive.write(file, f"eval_bundle/{file.relative_to(folder)}")
    return content.getvalue()


def chats(count):
    turns = (("system", "Be brief."), ("human", "What follows {}?"), ("gpt", "After {} comes the next."))
    return [{"conversations": [{"from": role, "value": text.format(n)} for role, text in turns]} for n in range(count)]


def published_pt(pairs, labels=None, block_size=32, **metadata):
    """The bytes of a .pt as the published ones are made: context and answer are tokenised apart."""
    token_ids = torch.zeros(len(pairs), block_size, dtype=torch.int64)
    loss_mask = torch.zeros(len(pairs), block_size, dtype=torch.bool)
    for row, parts in enumerate(pairs):
        tokens, (_, join, end) = load_tokenizer().encode(parts)
        token_ids[row, :end], loss_mask[row, join:end] = torch.tensor(tokens.tolist()), True
    content = {"token_ids": token_ids, "loss_mask": loss_mask, "metadata": {"tokenizer": "gpt-neox-20b"} | metadata}
    return saved(content | ({"task_labels": labels} if labels else {}))


def saved(content):
    file = io.BytesIO()
    torch.save(content, file)
    return file.getvalue()


def documents(valset):
    return [(valset.tokens[a:b].tolist(), valset.scored[a:b].tolist()) for a, b in pairwise(valset.offsets)]


def scored_texts(valset):
    tokenizer = load_tokenizer(valset.metadata["tokenizer"])
    spans = (valset.tokens[a:b][valset.scored[a:b]] for a, b in pairwise(valset.offsets))
    return [tokenizer.decode(span).decode() for span in spans]
