"""A validation set in memory: all documents' tokens end to end, without padding, and one array per property.

A set is immutable. Selecting from it copies the tokens.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadmix.errors import QuadmixError

STRATEGIES = ("continuation", "whole")
_PER_DOCUMENT = ("task", "held_out", "passage", "item_id", "excluded", "options", "solution")


@dataclass(frozen=True)
class ValSet:
    """Every document has a scored token, and its first token, which nothing predicts, is never scored."""

    tokens: NDArray[np.unsignedinteger]  # [tokens]
    scored: NDArray[np.bool_]  # [tokens], true at the scored token itself
    offsets: NDArray[np.int64]  # [documents + 1]
    task: NDArray[np.int32]  # [documents], an index into `tasks`
    held_out: NDArray[np.bool_]  # [documents]
    tasks: tuple[str, ...]
    categories: tuple[str, ...]  # one per task
    metadata: dict[str, Any]  # source, tokenizer, strategy
    # Left out, these are the scored tokens, one passage per document, and task/number.
    answer: NDArray[np.bool_] = None  # type: ignore[assignment]  # [tokens], the continuation, under any strategy
    passage: NDArray[np.uint64] = None  # type: ignore[assignment]  # [documents], equal within a group
    item_id: NDArray[np.object_] = None  # type: ignore[assignment]  # [documents], strings
    # [documents], true where one is not held out, but overlaps one that is, so that no search may see it
    excluded: NDArray[np.bool_] = None  # type: ignore[assignment]
    # [documents], each option's uncut (context, continuation), the right one first; () without wrong options
    options: NDArray[np.object_] = None  # type: ignore[assignment]
    solution: NDArray[np.object_] = None  # type: ignore[assignment]  # [documents], the worked solution, or ""
    # These two describe the whole source, before any cap. Without them, the documents are all that is known of it.
    protected: bytes | None = None  # the text of every row, packed
    held_out_ids: list[str] | None = None

    def __post_init__(self) -> None:
        if self.answer is None:
            object.__setattr__(self, "answer", self.scored)
        if self.passage is None:
            object.__setattr__(self, "passage", np.arange(len(self), dtype=np.uint64))
        if self.item_id is None:
            names = [f"{self.tasks[task]}/{number}" for number, task in enumerate(self.task, 1)]
            object.__setattr__(self, "item_id", np.array(names, dtype=object))
        if self.excluded is None:
            object.__setattr__(self, "excluded", np.zeros(len(self), dtype=bool))
        if self.options is None:
            object.__setattr__(self, "options", np.fromiter([()] * len(self), object))
        if self.solution is None:
            object.__setattr__(self, "solution", np.full(len(self), "", dtype=object))

    def __len__(self) -> int:
        return len(self.task)

    def take(self, documents: NDArray[np.intp]) -> "ValSet":
        return self.take_spans(documents, self.offsets[:-1][documents], self.offsets[1:][documents])

    def take_spans(self, documents: NDArray[np.intp], starts: NDArray[np.int64], ends: NDArray[np.int64]) -> "ValSet":
        """`documents`, each cut to the tokens from its start to its end. Both count from the set's first token."""
        apart = np.flatnonzero(starts[1:] != ends[:-1])  # neighbours are copied as one span
        firsts, lasts = np.r_[starts[:1], starts[apart + 1]], np.r_[ends[apart], ends[-1:]]
        spans = [slice(0, 0), *map(slice, firsts.tolist(), lasts.tolist())]
        fields = {name: getattr(self, name)[documents] for name in _PER_DOCUMENT}
        for name in ("tokens", "scored", "answer"):
            fields[name] = np.concatenate(list(map(getattr(self, name).__getitem__, spans)))
        offsets = offsets_of(ends - starts)
        fields["scored"][offsets[:-1]] = False
        return replace(self, offsets=offsets, **fields)

    def side(self, held_out: bool) -> NDArray[np.intp]:
        """The documents that are held out, or those that a search may see."""
        return np.flatnonzero(self.held_out if held_out else ~self.held_out & ~self.excluded)

    def with_strategy(self, strategy: str) -> "ValSet":
        """The same documents, scored on their continuation or on the whole sequence."""
        if strategy not in STRATEGIES:
            raise QuadmixError(f"{strategy!r} is not a loss strategy. Choose {' or '.join(STRATEGIES)}.")
        scored = np.ones_like(self.answer) if strategy == "whole" else self.answer.copy()
        scored[self.offsets[:-1]] = False
        return replace(self, scored=scored).with_metadata(strategy=strategy)

    def with_metadata(self, **entries: Any) -> "ValSet":
        return replace(self, metadata=self.metadata | entries)

    def with_tasks(self, names: Sequence[str]) -> "ValSet":
        """Only the documents of these tasks."""
        if unknown := [name for name in names if name not in self.tasks]:
            raise QuadmixError(f"The validation set has no task {unknown[0]!r}. Choose from {', '.join(self.tasks)}.")
        kept = [index for index, name in enumerate(self.tasks) if name in names]
        part = self.take(np.flatnonzero(np.isin(self.task, kept)))
        return replace(
            part,
            task=np.searchsorted(kept, part.task).astype(np.int32),
            tasks=tuple(self.tasks[index] for index in kept),
            categories=tuple(self.categories[index] for index in kept),
        )

    def scored_counts(self) -> NDArray[np.int64]:
        """Scored tokens per document."""
        return np.diff(np.searchsorted(np.flatnonzero(self.scored), self.offsets))

    def ids(self) -> list[str]:
        """Each document's task and row in its source. They do not depend on the cap, the seed or the tokenizer."""
        return self.item_id.tolist()

    def texts(self) -> list[str]:
        """Each document as text, context and continuation together."""
        from quadmix.tokenizer import load_tokenizer

        tokenizer = load_tokenizer(self.metadata["tokenizer"])
        return [tokenizer.text(self.tokens[start:end]) for start, end in pairwise(self.offsets.tolist())]

    def protected_texts(self) -> Iterator[str]:
        """What a corpus must not overlap: the source's rows if the set carries them, or else its own text."""
        from quadmix.valset.packing import unpack  # scoring alone needs no Arrow

        return iter(self.texts()) if self.protected is None else unpack(self.protected, self.metadata["source"])

    def fingerprint(self) -> str:
        """Changes with anything that changes a loss, a mean of losses or the split."""
        digest = hashlib.sha256(repr((self.tasks, self.categories)).encode())
        for values in (self.tokens, self.scored, self.answer, self.offsets, self.task, self.held_out):
            digest.update(np.ascontiguousarray(values).data)
        digest.update(np.flatnonzero(self.excluded).data)
        return digest.hexdigest()[:20]


def offsets_of(lengths: NDArray[np.integer]) -> NDArray[np.int64]:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def task_fields(labels: Sequence[str], categories: Mapping[str, str]) -> dict[str, Any]:
    """A set's `task`, `tasks` and `categories`, from each document's task. A task without a category is its own."""
    tasks = {name: index for index, name in enumerate(dict.fromkeys(labels))}
    task = np.array([tasks[label] for label in labels], dtype=np.int32)
    return {"task": task, "tasks": tuple(tasks), "categories": tuple(categories.get(name, name) for name in tasks)}
