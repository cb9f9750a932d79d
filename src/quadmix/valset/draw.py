"""Which items a set keeps, and which of them are held out from the search."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import blake2b
from operator import itemgetter
from random import Random

import numpy as np
from numpy.typing import NDArray

from quadmix.valset.items import Item, may_be_instruction

HELD_OUT_SHARE = 0.2


@dataclass(frozen=True)
class Drawn:
    items: list[Item]  # by task, then in the source's order
    passage: NDArray[np.uint64]  # [items]
    held_out: NDArray[np.bool_]  # [items]
    available: dict[str, int]  # items per task before the cap
    empty: int  # items with nothing to score, which no cap counts


def draw(items: Iterable[Item], cap: int, seed: int) -> Drawn:
    """Up to `cap` items per task (0: all), in one pass that holds a few times that many."""
    tasks: dict[str, _Reservoir] = {}
    empty = 0
    for item in items:
        if not item.continuation or item.continuation.isspace():
            empty += 1
            continue
        if item.task not in tasks:
            tasks[item.task] = _Reservoir(item.task, cap, seed)
        tasks[item.task].add(item)
    rows = [row for reservoir in tasks.values() for row in reservoir.drawn()]
    return Drawn(
        items=[item for item, _, _ in rows],
        passage=np.array([passage for _, passage, _ in rows], dtype=np.uint64),
        held_out=np.array([held for _, _, held in rows], dtype=bool),
        available={task: len(reservoir.passages) for task, reservoir in tasks.items()},
        empty=empty,
    )


def cap_documents(
    task: NDArray[np.int32], tasks: tuple[str, ...], held_out: NDArray[np.bool_], cap: int, seed: int
) -> NDArray[np.intp]:
    """The same draw, on documents that are split already."""
    chosen = []
    for place, name in enumerate(tasks):
        members, lottery = np.flatnonzero(task == place), _lottery(name, seed)
        members = members[np.argsort([lottery.random() for _ in members])]
        chosen.append(members[_first_of_each_side(held_out[members], cap)])
    return np.sort(np.concatenate(chosen))


def split_documents(items: list[Item], task: NDArray[np.int32]) -> tuple[NDArray[np.uint64], NDArray[np.bool_]]:
    """The passages and sides of items that are all kept, in their own order."""
    passage, held_out = np.zeros(len(items), dtype=np.uint64), np.zeros(len(items), dtype=bool)
    for place in np.unique(task):
        members, reservoir = np.flatnonzero(task == place), _Reservoir("", cap=0, seed=0)
        for member in members.tolist():
            reservoir.add(items[member])
        passage[members], held_out[members] = reservoir.split()
    return passage, held_out


def hold_out(passages: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """The passages with the lowest hashes, as near to a fifth of the items as whole passages come.

    A task with two passages or more has items on both sides.
    """
    _, passage, counts = np.unique(passages, return_inverse=True, return_counts=True)
    if len(counts) < 2:
        return np.zeros(len(passages), dtype=bool)
    eligible = counts <= max(counts.min(), len(passages) / 2)  # a passage with most of the items stays in the search
    totals = np.cumsum(counts * eligible)
    miss = np.where((totals > 0) & (totals < len(passages)), np.abs(totals - HELD_OUT_SHARE * len(passages)), np.inf)
    return (passage <= miss.argmin()) & eligible[passage]


class _Reservoir:
    """One task's items with the lowest lottery tickets, and a hash of every item's passage."""

    def __init__(self, task: str, cap: int, seed: int) -> None:
        self.cap, self.lottery = cap, _lottery(task, seed)
        self.size = 2 * cap + 200  # enough to fill the cap from both sides of the split
        self.cutoff = 1.0  # a higher ticket can no longer win
        self.kept: list[tuple[float, int, Item]] = []
        self.passages, self.contexts = array("Q"), array("Q")
        self.given: dict[int, bool] = {}  # sides that the source has chosen, by row

    def add(self, item: Item) -> None:
        if item.held_out is not None:
            self.given[len(self.passages)] = item.held_out
        if (ticket := self.lottery.random()) < self.cutoff:
            self.kept.append((ticket, len(self.passages), item))
            if self.cap and len(self.kept) > 2 * self.size:
                self.kept = sorted(self.kept, key=itemgetter(0))[: self.size]
                self.cutoff = self.kept[-1][0]
        self.passages.append(passage := _hash(item.passage))
        self.contexts.append(_hash(item.context or item.continuation) if may_be_instruction(item) else passage)

    def split(self) -> tuple[NDArray[np.uint64], NDArray[np.bool_]]:
        passages = np.array(self.passages, dtype=np.uint64)
        if (passages == passages[0]).all():  # an opening that all items share is an instruction
            passages = np.array(self.contexts, dtype=np.uint64)
        held_out = hold_out(passages)
        held_out[list(self.given)] = list(self.given.values())
        return passages, held_out

    def drawn(self) -> list[tuple[Item, int, bool]]:
        passages, held_out = self.split()
        kept = sorted(self.kept, key=itemgetter(0))
        chosen = _first_of_each_side(held_out[[row for _, row, _ in kept]], self.cap)
        rows = sorted(kept[place][1:] for place in chosen.tolist())
        return [(item, int(passages[row]), bool(held_out[row])) for row, item in rows]


def _first_of_each_side(held_out: NDArray[np.bool_], cap: int) -> NDArray[np.intp]:
    """`cap` places in a shuffled task, a fifth of them held out."""
    if not cap or len(held_out) <= cap:
        return np.arange(len(held_out))
    held, searched = np.flatnonzero(held_out), np.flatnonzero(~held_out)
    count = min(len(held), max(round(HELD_OUT_SHARE * cap), cap - len(searched), int(cap > 1)))
    return np.concatenate([held[:count], searched[: cap - count]])


def _lottery(task: str, seed: int) -> Random:
    return Random(f"{seed}/{task}")


def _hash(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest(), "little")
