"""Which items a set keeps under its cap."""

from array import array
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from hashlib import blake2b
from itertools import compress
from operator import itemgetter
from random import Random

import numpy as np
from numpy.typing import NDArray

from quadmix.valset.items import Item, may_be_instruction
from quadmix.valset.links import RunTable
from quadmix.valset.split import HELD_OUT_SHARE, NO_SIDE, Split, split_items
from quadmix.valset.valset import ValSet


@dataclass(frozen=True)
class Drawn:
    items: list[Item]  # by task, then in the source's order
    split: Split
    available: dict[str, int]  # items per task before the cap
    empty: int  # items with nothing to score, which no cap counts
    held_out_ids: list[str] | None  # before the cap


def draw(items: Iterable[Item], cap: int, seed: int, keep_source: bool = False) -> Drawn:
    """Up to `cap` items per task (0: all), in one pass that holds a few times that many. All items are split."""
    tasks: dict[str, _Reservoir] = {}
    ids: list[str] = []
    empty = 0
    with closing(_Splitter()) as splitter:
        for item in items:
            if not item.continuation or item.continuation.isspace():
                empty += 1
                continue
            if item.task not in tasks:
                tasks[item.task] = _Reservoir(item.task, cap, seed)
            tasks[item.task].add(len(ids), item if keep_source else item._replace(source=""))
            splitter.add(item)
            ids.append(item.id)
        split = splitter.split()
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
    for place, name in enumerate(valset.tasks):
        members, lottery = np.flatnonzero(valset.task == place), _lottery(name, seed)
        members = members[np.argsort([lottery.random() for _ in members])]
        chosen.append(members[_first_of_each_side(split_of(valset).take(members), cap)])
    return np.sort(np.concatenate(chosen))


def split_documents(items: Iterable[Item]) -> Split:
    """The split of items that are all kept, in their own order."""
    with closing(_Splitter()) as splitter:
        for item in items:
            splitter.add(item)
        return splitter.split()


def split_of(valset: ValSet) -> Split:
    return Split(valset.passage, valset.held_out, valset.excluded)


class _Splitter:
    """What the split needs of every item: a few numbers in memory, and its runs on disk."""

    def __init__(self) -> None:
        self.runs = RunTable()
        self.tasks: dict[str, int] = {}
        self.task, self.passages, self.contexts, self.given = array("i"), array("Q"), array("Q"), array("b")

    def add(self, item: Item) -> None:
        self.runs.add(item.context + item.continuation)
        self.task.append(self.tasks.setdefault(item.task, len(self.tasks)))
        self.passages.append(passage := _hash(item.passage))
        self.contexts.append(_hash(item.context or item.continuation) if may_be_instruction(item) else passage)
        self.given.append(NO_SIDE if item.held_out is None else item.held_out)

    def close(self) -> None:
        self.runs.close()

    def split(self) -> Split:
        task, passages = np.array(self.task), np.array(self.passages, dtype=np.uint64)
        if not len(task):
            return Split(passages, *np.zeros((2, 0), dtype=bool))
        # An opening that all of a task's items share is an instruction.
        first = passages[np.unique(task, return_index=True)[1]]
        varies = np.bincount(task, passages != first[task]) > 0
        passages = np.where(varies[task], passages, np.array(self.contexts, dtype=np.uint64))
        return split_items(self.runs, passages, task, np.array(self.given))


class _Reservoir:
    """One task's items with the lowest lottery tickets."""

    def __init__(self, task: str, cap: int, seed: int) -> None:
        self.cap, self.lottery, self.seen = cap, _lottery(task, seed), 0
        self.size = 2 * cap + 200  # enough to fill the cap from both sides of the split
        self.cutoff = 1.0  # a higher ticket can no longer win
        self.kept: list[tuple[float, int, Item]] = []

    def add(self, row: int, item: Item) -> None:
        self.seen += 1
        if (ticket := self.lottery.random()) < self.cutoff:
            self.kept.append((ticket, row, item))
            if self.cap and len(self.kept) > 2 * self.size:
                self.kept = sorted(self.kept, key=itemgetter(0))[: self.size]
                self.cutoff = self.kept[-1][0]

    def drawn(self, split: Split) -> list[tuple[int, Item]]:
        kept = sorted(self.kept, key=itemgetter(0))
        chosen = _first_of_each_side(split.take(np.array([row for _, row, _ in kept])), self.cap)
        return sorted(kept[place][1:] for place in chosen.tolist())


def _first_of_each_side(split: Split, cap: int) -> NDArray[np.intp]:
    """`cap` places in a shuffled task, a fifth of them held out. Excluded items come last."""
    if not cap or len(split.held_out) <= cap:
        return np.arange(len(split.held_out))
    held, others = np.flatnonzero(split.held_out), np.flatnonzero(~split.held_out)
    others = others[np.argsort(split.excluded[others], kind="stable")]
    count = min(len(held), max(round(HELD_OUT_SHARE * cap), cap - len(others), int(cap > 1)))
    return np.concatenate([held[:count], others[: cap - count]])


def _lottery(task: str, seed: int) -> Random:
    return Random(f"{seed}/{task}")


def _hash(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest(), "little")
