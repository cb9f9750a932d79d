"""What a set holds, and what is wrong with it."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadmix.tokenizer import Tokenizer, load_tokenizer
from quadmix.valset.valset import ValSet

_EXAMPLE_CHARACTERS = 120  # shown on each side of the join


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
        name: {"category": category[place], "available": metadata.get("available", {}).get(name)}
        | counts(valset.task == place)
        for place, name in enumerate(valset.tasks)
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
    for place, task in enumerate(valset.tasks):
        for document in np.flatnonzero(valset.task == place)[:per_task]:
            span = slice(*valset.offsets[document : document + 2])
            edges = np.flatnonzero(np.diff(valset.scored[span])) + 1
            parts = [tokenizer.decode(part).decode(errors="replace") for part in np.split(valset.tokens[span], edges)]
            marked = (f"⟦{_head(part)}⟧" if turn % 2 else _tail(part) for turn, part in enumerate(parts))
            shown.append({"task": task, "id": valset.item_id[document], "text": "".join(marked)})
    return shown


def faults(valset: ValSet) -> list[dict[str, Any]]:
    """Each fault has a `kind`, the number of `documents` that it touches, and a `message`."""
    tokenizer = load_tokenizer(valset.metadata["tokenizer"])
    return [
        {"kind": kind, "documents": int(count), "message": f"{count:,} {message}"}
        for kind, count, message in _count_faults(valset, tokenizer)
        if count
    ] + [
        {"kind": "empty_task", "documents": 0, "message": f"The task {task} has no item to score."}
        for task in valset.metadata.get("empty_tasks", [])
    ]


def _count_faults(valset: ValSet, tokenizer: Tokenizer) -> Iterator[tuple[str, int, str]]:
    answers = np.flatnonzero(valset.answer)
    first = answers[np.searchsorted(answers, valset.offsets[:-1])]
    has_context = first > valset.offsets[:-1]
    first, task = first[has_context], valset.task[has_context]
    before, which = np.unique(valset.tokens[first - 1], return_inverse=True)
    yield (
        "split_space",
        np.array([tokenizer.decode(token[None]).endswith(b" ") for token in before], dtype=bool)[which].sum(),
        "answers are split from the space before them. A model never meets that in training, so their loss is too "
        "high. Exporting with --format parquet and using that file mends them.",
    )
    opening, which = np.unique(valset.tokens[first], return_inverse=True)
    bracket = np.array([tokenizer.decode(token[None]).strip() == b")" for token in opening], dtype=bool)[which]
    yield (
        "stray_label",
        sum(count for place, count in enumerate(np.bincount(task)) if count > 2 and bracket[task == place].all()),
        "answers are in tasks where every answer starts with a bracket, left from its option's label.",
    )
    documents = [valset.tokens[start:end].tobytes() for start, end in pairwise(valset.offsets.tolist())]
    if valset.metadata.get("tokenised_elsewhere"):
        tokens, offsets = tokenizer.encode(valset.texts())
        afresh = (tokens[start:end].tobytes() for start, end in pairwise(offsets.tolist()))
        yield (
            "unnatural_tokens",
            sum(stored != natural for stored, natural in zip(documents, afresh, strict=True)),
            "documents have other tokens than their text gives when it is tokenised whole.",
        )
    yield "duplicate", len(documents) - len(set(documents)), "documents repeat an earlier one, and count again."
    yield "dropped", valset.metadata.get("dropped", 0), "items have no token to score, and are left out."
    yield "excluded", valset.excluded.sum(), "documents overlap held-out ones, so the search leaves them out."
    full = np.count_nonzero(np.diff(valset.offsets) == valset.metadata.get("block_size"))
    yield "cut", min(valset.metadata.get("cut", 0), int(full)), "documents are cut to the block size."
    unsplit = [place for place in range(len(valset.tasks)) if not valset.held_out[valset.task == place].any()]
    yield (
        "nothing_held_out",
        int(np.isin(valset.task, unsplit).sum()),
        f"documents are in tasks with no held-out part: {', '.join(valset.tasks[place] for place in unsplit)}.",
    )


def _head(text: str) -> str:
    return text if len(text) <= _EXAMPLE_CHARACTERS else f"{text[:_EXAMPLE_CHARACTERS]}…"


def _tail(text: str) -> str:
    return text if len(text) <= _EXAMPLE_CHARACTERS else f"…{text[-_EXAMPLE_CHARACTERS:]}"
