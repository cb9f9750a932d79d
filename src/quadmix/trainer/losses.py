"""For a trainer that scores its own model: the items that it is given, and the losses that it returns.

It returns a list of its items' losses for each task, or only their mean. Every item then takes its task's mean, which
leaves the search as it is, but hides from the verdict how items differ.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from quadmix.base.arrays import Floats
from quadmix.base.messages import first_few, nearest, reason
from quadmix.errors import QuadmixError
from quadmix.tokenizer import load_tokenizer
from quadmix.valset.valset import ValSet

ITEMS, LOSSES = "items.jsonl", "losses.json"
TASK_MEANS_NOTE = (
    " The trainer gave only each task's mean, so the intervals cover the noise of training on these very items, and "
    "not how other items would differ. A checkpoint, or each item's loss, covers both."
)


def write_items(path: Path, valsets: Sequence[ValSet], tokenizer: str) -> None:
    """`scored` has positions in `tokens`, and `spans` the same as ranges of characters in `text`."""
    text_of, tasks = load_tokenizer(tokenizer).text, iter(_item_tasks(valsets))
    with path.open("wb") as file:
        for valset in valsets:
            for name, (start, stop) in zip(valset.ids(), pairwise(valset.offsets.tolist()), strict=True):
                tokens, scored = valset.tokens[start:stop], valset.scored[start:stop]
                edges = np.flatnonzero(np.diff(scored, prepend=False, append=False)).reshape(-1, 2).tolist()
                spans = [[len(text_of(tokens[:edge])) for edge in pair] for pair in edges]
                item = {"task": next(tasks), "id": name, "tokens": tokens.tolist()}
                item |= {"scored": np.flatnonzero(scored).tolist(), "text": text_of(tokens)}
                item["spans"] = [[first, max(last, first + 1)] for first, last in spans]  # a part of a character
                file.write(orjson.dumps(item, option=orjson.OPT_APPEND_NEWLINE))


def read_losses(path: Path, valsets: Sequence[ValSet]) -> list[Floats]:
    """[items] for each set. NaN or null is a proxy that diverged."""
    try:
        given = json.loads(path.read_bytes())  # orjson refuses the NaN that Python writes
    except (ValueError, RecursionError) as error:
        raise QuadmixError(f"{LOSSES} is not JSON ({reason(error)}).") from None
    members = defaultdict(list)
    for number, task in enumerate(_item_tasks(valsets)):
        members[task].append(number)
    _check_tasks(given, list(members))
    losses = np.empty(sum(map(len, valsets)))
    for task, numbers in members.items():
        values = given[task] if isinstance(given[task], list) else [given[task]] * len(numbers)
        if len(values) != len(numbers):
            raise QuadmixError(f"{LOSSES} has {len(values)} losses for the {len(numbers)} items of {task!r}.")
        if wrong := [value for value in values if value is not None and type(value) not in (int, float)]:
            raise QuadmixError(f"{LOSSES} has {repr(wrong[0])[:60]} for {task!r}, which is not a number.")
        losses[numbers] = np.array(values, dtype=np.float64)
        if (np.isfinite(losses[numbers]) & (losses[numbers] < 0)).any():
            raise QuadmixError(f"{LOSSES} has a loss below 0 for {task!r}. Give negative log-likelihoods, in nats.")
    return np.split(losses, np.cumsum(list(map(len, valsets)))[:-1])


def are_task_means(valset: ValSet, losses: Floats) -> bool:
    """Whether any proxy's `losses` [..., items] are the same for all items of each task."""
    tasks, first, own = np.unique(valset.task, return_index=True, return_inverse=True)
    return len(tasks) < len(valset) and bool((losses == losses[..., first[own]]).all(axis=-1).any())


def _item_tasks(valsets: Sequence[ValSet]) -> list[str]:
    """Each item's task. Later sets score other tokens or other text, so their tasks end in the set's number."""
    return [
        valset.tasks[task] + f"#{number}" * (number > 1)
        for number, valset in enumerate(valsets, 1)
        for task in valset.task.tolist()
    ]


def _check_tasks(given: Any, tasks: list[str]) -> None:
    if not isinstance(given, dict):
        raise QuadmixError(f'{LOSSES} must map each task to its losses, as in {{"{tasks[0]}": [3.1, 2.7]}}.')
    missing, extra = [task for task in tasks if task not in given], [task for task in given if task not in tasks]
    if extra:
        raise QuadmixError(
            f"{LOSSES} has {first_few(extra)}, which is no task of this proxy's {ITEMS}.{nearest(extra[0], missing)} "
            "Score the items in that file, and no others."
        )
    if missing:
        raise QuadmixError(f"{LOSSES} lacks {first_few(missing)}. Give a loss for every task in {ITEMS}.")
    if len({isinstance(value, list) for value in given.values()}) > 1:
        raise QuadmixError(f"{LOSSES} has lists for some tasks and means for others. Give one kind for all.")
