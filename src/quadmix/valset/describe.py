"""What `valset info` shows of a set: counts by task and category, examples with the scored span marked, and faults.

Faults are found on the tokens, so they also show in sets that were tokenised elsewhere.
"""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadmix.tokenizer import load_tokenizer
from quadmix.valset.valset import ValSet

_EXAMPLE_CHARACTERS = 120  # shown on each side of the join
_FAULTS = {
    "split_space": "answers are split from the space before them. A model never meets that in training, so their loss "
    "is too high. Exporting with --format parquet and using that file mends them.",
    "stray_label": "answers are in tasks where every answer starts with a bracket, left from its option's label.",
    "unnatural_tokens": "documents have other tokens than their text gives when it is tokenised whole.",
    "duplicate": "documents repeat an earlier one, and count again.",
    "dropped": "items have no token to score, and are left out.",
    "excluded": "documents overlap held-out ones, so the search leaves them out.",
    "cut": "documents are cut to the block size.",
    "nothing_held_out": "documents are in tasks with no held-out part: {}.",
}


def summarise(valset: ValSet) -> dict[str, Any]:
    """Counts for the whole set, each task and each category."""
    lengths, scored = np.diff(valset.offsets), valset.scored_counts()

    def counts(documents: NDArray[np.bool_]) -> dict[str, Any]:
        tokens, scored_tokens = int(lengths[documents].sum()), int(scored[documents].sum())
        return {
            "documents": int(documents.sum()),
            "held_out": int(valset.held_out[documents].sum()),
            "tokens": tokens,
            "scored_tokens": scored_tokens,
            "scored_share": scored_tokens / tokens,
        }

    metadata, category = valset.metadata, np.array(valset.categories, dtype=object)
    tasks = {
        name: {"category": category[index], "available": metadata.get("available", {}).get(name)}
        | counts(valset.task == index)
        for index, name in enumerate(valset.tasks)
    }
    return (
        {key: metadata.get(key) for key in ("name", "source", "tokenizer", "strategy", "block_size", "dropped", "cut")}
        | counts(np.ones(len(valset), dtype=bool))
        | {"tasks": tasks}
        | {"categories": {name: counts((category == name)[valset.task]) for name in dict.fromkeys(category)}}
    )


def examples(valset: ValSet, per_task: int) -> list[dict[str, str]]:
    """Each task's first documents, shortened, with the scored span in ⟦ ⟧."""
    tokenizer = load_tokenizer(valset.metadata["tokenizer"])
    shown = []
    for index, task in enumerate(valset.tasks):
        for document in np.flatnonzero(valset.task == index)[:per_task]:
            span = slice(*valset.offsets[document : document + 2])
            edges = np.flatnonzero(np.diff(valset.scored[span])) + 1
            parts = [tokenizer.decode(part).decode(errors="replace") for part in np.split(valset.tokens[span], edges)]
            marked = (f"⟦{_head(part)}⟧" if number % 2 else _tail(part) for number, part in enumerate(parts))
            shown.append({"task": task, "id": valset.item_id[document], "text": "".join(marked)})
    return shown


def faults(valset: ValSet) -> list[dict[str, Any]]:
    """Each fault has a `kind`, the number of `documents` that it touches, and a `message`."""
    unsplit = np.setdiff1d(np.arange(len(valset.tasks)), valset.task[valset.held_out])
    counts = _count_faults(valset) | {"nothing_held_out": np.isin(valset.task, unsplit).sum()}
    names = ", ".join(valset.tasks[task] for task in unsplit)
    return [
        {"kind": kind, "documents": int(count), "message": f"{count:,} {message.format(names)}"}
        for kind, message in _FAULTS.items()
        if (count := counts.get(kind))
    ] + [
        {"kind": "empty_task", "documents": 0, "message": f"The task {task} has no item to score."}
        for task in valset.metadata.get("empty_tasks", [])
    ]


def _count_faults(valset: ValSet) -> dict[str, Any]:
    metadata, tokenizer = valset.metadata, load_tokenizer(valset.metadata["tokenizer"])
    answers = np.flatnonzero(valset.answer)
    first = answers[np.searchsorted(answers, valset.offsets[:-1])]
    has_context = first > valset.offsets[:-1]
    first, task = first[has_context], valset.task[has_context]
    texts = {token: tokenizer.decode(token[None]) for token in np.unique(valset.tokens[np.r_[first - 1, first]])}
    bracket = np.isin(valset.tokens[first], [token for token, text in texts.items() if text.strip() == b")"])
    sizes = np.bincount(task)
    documents = [valset.tokens[start:end].tobytes() for start, end in pairwise(valset.offsets.tolist())]
    counts = {
        "split_space": sum(texts[token].endswith(b" ") for token in valset.tokens[first - 1]),
        "stray_label": sizes[(sizes > 2) & (np.bincount(task, bracket) == sizes)].sum(),
        "duplicate": len(documents) - len(set(documents)),
        "dropped": metadata.get("dropped"),
        "excluded": valset.excluded.sum(),
        "cut": min(metadata.get("cut", 0), np.count_nonzero(np.diff(valset.offsets) == metadata.get("block_size"))),
    }
    if metadata.get("tokenised_elsewhere"):
        tokens, offsets = tokenizer.encode(valset.texts())
        afresh = (tokens[start:end].tobytes() for start, end in pairwise(offsets.tolist()))
        counts["unnatural_tokens"] = sum(stored != natural for stored, natural in zip(documents, afresh, strict=True))
    return counts


def _head(text: str) -> str:
    return text if len(text) <= _EXAMPLE_CHARACTERS else f"{text[:_EXAMPLE_CHARACTERS]}…"


def _tail(text: str) -> str:
    return text if len(text) <= _EXAMPLE_CHARACTERS else f"…{text[-_EXAMPLE_CHARACTERS:]}"
