"""From items to tokens and loss masks, and back.

Context and continuation are tokenised as one string, as a model meets them in training. A token is scored if it holds
a byte of the continuation.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadmix.errors import QuadmixError
from quadmix.tokenizer import Tokenizer
from quadmix.valset.draw import Drawn
from quadmix.valset.items import Item, pair
from quadmix.valset.split import split_of
from quadmix.valset.valset import ValSet, offsets_of, task_fields

_BATCH = 4096  # items tokenised at once


def encode(drawn: Drawn, tokenizer: Tokenizer, categories: Mapping[str, str], metadata: dict[str, Any]) -> ValSet:
    """The drawn items as documents, not yet cut to a block."""
    if not drawn.items:
        raise QuadmixError(f"{metadata['source']} has no text to score. Check that it has items with answers.")
    batches = [_tokenise(drawn.items[at : at + _BATCH], tokenizer) for at in range(0, len(drawn.items), _BATCH)]
    tokens, answer, lengths = (np.concatenate(part) for part in zip(*batches, strict=True))
    options = (((item.context, item.continuation), *item.wrong) if item.wrong else () for item in drawn.items)
    return ValSet(
        tokens=tokens,
        scored=answer,
        offsets=offsets_of(lengths),
        **task_fields([item.task for item in drawn.items], categories),
        metadata={"strategy": "continuation", "available": drawn.available, "dropped": drawn.empty}
        | metadata
        | {"tokenizer": tokenizer.name, "tokenizer_fingerprint": tokenizer.fingerprint},
        **drawn.split._asdict(),
        item_id=np.array([item.id for item in drawn.items], dtype=object),
        options=np.fromiter(options, object),
        solution=np.array([item.solution for item in drawn.items], dtype=object),
        held_out_ids=drawn.held_out_ids,
    )


def _tokenise(
    items: list[Item], tokenizer: Tokenizer
) -> tuple[NDArray[np.unsignedinteger], NDArray[np.bool_], NDArray[np.int64]]:
    """Tokens of the joined texts, whether each holds a byte of its continuation, and tokens per item."""
    tokens, offsets = tokenizer.encode([item.context + item.continuation for item in items])
    # A tokenizer may normalise text, so the continuation is measured as tokenised. The full stop in front keeps a
    # tokenizer that marks the start of a text from lengthening it.
    measured, bounds = tokenizer.encode([".", *("." + item.continuation for item in items)])
    sizes = np.diff(offsets_of(tokenizer.token_bytes[measured])[bounds])
    ends = offsets_of(tokenizer.token_bytes[tokens])  # in bytes, after a leading 0
    has_context = np.array([bool(item.context) for item in items])
    joins = np.where(has_context, ends[offsets[1:]] - (sizes[1:] - sizes[0]), -1)
    lengths = np.diff(offsets)
    answer = ends[1:] > np.repeat(joins, lengths)
    # Where the very first token spans the join, nothing is left to predict it from but the end of a previous text.
    swallowed = np.flatnonzero(has_context & (lengths > 0) & np.append(answer, False)[offsets[:-1]])
    if len(swallowed):
        tokens = np.insert(tokens, offsets[swallowed], tokenizer.end_of_text)
        answer = np.insert(answer, offsets[swallowed], False)
        lengths[swallowed] += 1
    return tokens, answer, lengths


def fit_to_block(valset: ValSet, block_size: int) -> ValSet:
    """Cut long documents, and drop and count those with nothing to score.

    A document loses the start of its context first. An answer that fills the block alone then loses its end.
    """
    starts, ends = valset.offsets[:-1], valset.offsets[1:]
    answers = np.append(np.flatnonzero(valset.answer), valset.offsets[-1])
    first_answer = answers[np.searchsorted(answers, starts)]
    new_starts = np.maximum(starts, np.minimum(ends - block_size, first_answer - 1))
    new_ends = np.minimum(ends, new_starts + block_size)
    kept = np.flatnonzero(np.searchsorted(answers, new_ends) > np.searchsorted(answers, new_starts + 1))
    if not len(kept):
        raise QuadmixError(
            f"{valset.metadata['source']} has no token to score. A document needs two tokens or more, "
            "because nothing predicts the first."
        )
    counts = {"dropped": len(valset) - len(kept), "cut": int((ends - starts > block_size)[kept].sum())}
    metadata = valset.metadata | {name: valset.metadata.get(name, 0) + count for name, count in counts.items()}
    metadata["block_size"] = min(block_size, metadata.get("block_size", block_size))
    if any(counts.values()):
        valset = valset.take_spans(kept, new_starts[kept], new_ends[kept])
        valset = valset.with_tasks([valset.tasks[index] for index in np.unique(valset.task)])
    return replace(valset, metadata=metadata).with_strategy(metadata["strategy"])


def decode(valset: ValSet, tokenizer: Tokenizer) -> list[Item]:
    """Each document as the text before its first answer token and the text from there on."""
    items = []
    for index, (start, end) in enumerate(pairwise(valset.offsets.tolist())):
        text = tokenizer.text(valset.tokens[start:end])
        context = tokenizer.text(valset.tokens[start : start + valset.answer[start:end].argmax()])
        item = pair(context, "", text[len(context) :])
        task, name, solution = valset.tasks[valset.task[index]], valset.item_id[index], valset.solution[index]
        items.append(item._replace(task=task, id=name, solution=solution))
    return items


def retokenise(valset: ValSet, old: Tokenizer, new: Tokenizer) -> ValSet:
    """The same documents and split in another tokenizer, not yet cut to a block."""
    stops = np.flatnonzero(valset.answer[:-1] & ~valset.answer[1:]) + 1
    if not np.isin(stops, valset.offsets).all():
        raise QuadmixError(
            f"{valset.metadata['source']} is in the tokenizer {old.name}, and scores several spans of a document, so "
            f"it cannot be tokenised afresh for {new.name}. Give the set as text."
        )
    drawn = Drawn(decode(valset, old), split_of(valset), {}, 0, valset.held_out_ids)
    categories = dict(zip(valset.tasks, valset.categories, strict=True))
    kept = {key: value for key, value in valset.metadata.items() if key not in ("tokenised_elsewhere", "block_size")}
    return replace(encode(drawn, new, categories, kept), options=valset.options, protected=valset.protected)
