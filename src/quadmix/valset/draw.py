"""Sampling each task's items down to the cap.

Every item gets a seeded random key, and the lowest keys on each side of the split are kept, so a smaller cap gives a
subset of a larger one. It takes one pass, and holds a few times the cap in memory.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import compress
from random import Random

import numpy as np
from numpy.typing import NDArray

from quadmix.valset.items import Item
from quadmix.valset.split import HELD_OUT_SHARE, Split, split_documents, split_of
from quadmix.valset.valset import ValSet


@dataclass(frozen=True)
class Drawn:
    items: list[Item]  # by task, then in the source's order
    split: Split
    available: dict[str, int]  # items per task before the cap
    empty: int  # items with nothing to score, which no cap counts
    held_out_ids: list[str] | None  # before the cap


def draw(items: Iterable[Item], cap: int, seed: int) -> Drawn:
    """Up to `cap` items per task (0: all). All items are split, so that a side does not depend on the cap."""
    tasks: dict[str, _Reservoir] = {}
    ids: list[str] = []
    empty = 0

    def sampled() -> Iterator[Item]:
        nonlocal empty
        for item in items:
            if not item.continuation or item.continuation.isspace():
                empty += 1
                continue
            if item.task not in tasks:
                tasks[item.task] = _Reservoir(item.task, cap, seed)
            tasks[item.task].add(len(ids), item)
            ids.append(item.id)
            yield item

    split = split_documents(sampled())
    rows = [row for reservoir in tasks.values() for row in reservoir.drawn(split)]
    return Drawn(
        items=[item for _, item in rows],
        split=split.take(np.array([row for row, _ in rows], dtype=np.intp)),
        available={task: reservoir.seen for task, reservoir in tasks.items()},
        empty=empty,
        held_out_ids=list(compress(ids, split.held_out)),
    )


def cap_documents(valset: ValSet, cap: int, seed: int) -> NDArray[np.intp]:
    """The same draw, on documents that are split already."""
    chosen = []
    for index, name in enumerate(valset.tasks):
        members, random = np.flatnonzero(valset.task == index), _random(name, seed)
        members = members[np.argsort([random.random() for _ in members])]
        chosen.append(members[_first_of_each_side(split_of(valset).take(members), cap)])
    return np.sort(np.concatenate(chosen))


class _Reservoir:
    """One task's items with the lowest random keys."""

    def __init__(self, task: str, cap: int, seed: int) -> None:
        self.cap, self.random, self.seen = cap, _random(task, seed), 0
        self.size = 2 * cap + 200  # enough to fill the cap from both sides of the split
        self.cutoff = 1.0  # an item with a higher key can no longer be drawn
        self.kept: list[tuple[float, int, Item]] = []

    def add(self, row: int, item: Item) -> None:
        self.seen += 1
        if (key := self.random.random()) < self.cutoff:
            self.kept.append((key, row, item))
            if self.cap and len(self.kept) > 2 * self.size:
                self.kept = sorted(self.kept)[: self.size]
                self.cutoff = self.kept[-1][0]

    def drawn(self, split: Split) -> list[tuple[int, Item]]:
        kept = sorted(self.kept)
        chosen = _first_of_each_side(split.take(np.array([row for _, row, _ in kept])), self.cap)
        return sorted(kept[index][1:] for index in chosen.tolist())


def _first_of_each_side(split: Split, cap: int) -> NDArray[np.intp]:
    """`cap` indices into a shuffled task, a fifth of them held out. Excluded items come last."""
    if not cap or len(split.held_out) <= cap:
        return np.arange(len(split.held_out))
    held, others = np.flatnonzero(split.held_out), np.flatnonzero(~split.held_out)
    others = others[np.argsort(split.excluded[others], kind="stable")]
    count = min(len(held), max(round(HELD_OUT_SHARE * cap), cap - len(others), int(cap > 1)))
    return np.concatenate([held[:count], others[: cap - count]])


def _random(task: str, seed: int) -> Random:
    return Random(f"{seed}/{task}")
