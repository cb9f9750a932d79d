"""Applying a recipe to a corpus of any size: passes over its parts, with summaries that merge."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from quadmix.corpus.table import DocumentTable
from quadmix.execution import Executor
from quadmix.recipe.budget import Ladder, fit_budget
from quadmix.recipe.distribution import Distribution, Precision, summarise
from quadmix.recipe.documents import Documents
from quadmix.recipe.draw import draw_copies, settle
from quadmix.recipe.equations import expected_copies, merge, score_keys, tie_breaks
from quadmix.recipe.recipe import Recipe
from quadmix.storage import atomic

EXACT_DOCUMENTS = 1_000_000  # a corpus up to this size is sorted in memory
_PERCENTILES = Precision(key_bits=32, first_bits=15, limit=3e-5, aim=8e-6, relative=0.0, own=0.5)
_RANKS = Precision(key_bits=63, first_bits=10, limit=8e-5, aim=4e-5, relative=0.04, own=1.0)
_MOST_TALLIES = 64  # each is tens of megabytes on its way to the driver
_FULL_PASSES = 3  # of those that rank

Result = TypeVar("Result")


class Parts(Protocol):
    """What selection needs of a corpus index."""

    @property
    def domains(self) -> tuple[str, ...]: ...
    @property
    def criteria(self) -> tuple[str, ...]: ...
    @property
    def domain_documents(self) -> NDArray[np.int64]: ...
    @property
    def domain_tokens(self) -> NDArray[np.int64]: ...
    @property
    def parts(self) -> Sequence[Any]: ...
    def table(self, part_number: int, /) -> DocumentTable: ...


@dataclass(frozen=True)
class Selection:
    """The outcome. What it holds per document lies in `scratch`, a file per part, in the order of the part's table."""

    recipe: Recipe  # fitted to the budget
    documents: NDArray[np.int64]  # [domains], counting every copy
    tokens: NDArray[np.int64]  # [domains]
    scratch: Path
    late: NDArray[np.int64]  # [(part, document)]: one more copy each, decided after the parts' own draws

    def ranks(self, part: int) -> NDArray[np.float64]:
        return _load(self.scratch, "ranks", part, np.float64)

    def copies(self, part: int) -> NDArray[np.int32]:
        copies = _load(self.scratch, "copies", part, np.int32)
        copies[self.late[self.late[:, 0] == part, 1]] += 1
        return copies


def select_corpus(
    corpus: Parts, recipe: Recipe, executor: Executor, scratch: Path, *, tokens: int | None, seed: int
) -> Selection:
    """Merge, rank, fit the budget and draw. The result does not depend on the workers."""
    recipe = recipe.match(corpus.domains, corpus.criteria)
    passes = _Passes(corpus, executor, scratch, seed)
    rank = _rank_in_memory if corpus.domain_documents.sum() <= EXACT_DOCUMENTS else _rank_in_passes
    ladder = rank(passes, recipe.weights)
    if tokens is not None:
        recipe = fit_budget(recipe, tokens, ladder)
    totals, undecided = zip(*passes.each(partial(_draw, corpus, scratch, seed, recipe)), strict=True)
    part, document, chance, size, domain, key = map(np.concatenate, zip(*undecided, strict=True))
    won = draw_copies(chance, size, domain, key, seed)
    documents, chosen = sum(totals) + _totals(won, domain, size, len(corpus.domains))
    return Selection(recipe, documents, chosen, scratch, np.stack([part, document], axis=1)[won > 0])


@dataclass(frozen=True)
class _Passes:
    corpus: Parts
    executor: Executor
    scratch: Path
    seed: int

    def each(self, job: Callable[[int], Result]) -> list[Result]:
        return list(self.executor.map(job, range(len(self.corpus.parts))))

    def shared(self, job: Callable[..., Result], *arguments: Any) -> Iterator[Result]:
        """Call `job(*arguments, parts)` once a worker, for jobs that carry or return a whole distribution."""
        parts = len(self.corpus.parts)
        jobs = min(parts, self.executor.workers, _MOST_TALLIES)
        return self.executor.map(partial(job, *arguments), [range(first, parts, jobs) for first in range(jobs)])


def _rank_in_memory(passes: _Passes, weights: NDArray[np.float64]) -> Ladder:
    corpus = passes.corpus
    tables = [corpus.table(part) for part in range(len(corpus.parts))]
    columns = ("domain", "scores", "tokens", "key", "row")
    joined = {column: np.concatenate([getattr(table, column) for table in tables]) for column in columns}
    whole = DocumentTable(**joined, domains=corpus.domains, criteria=corpus.criteria)
    ranks, ladder = Documents.from_table(whole, passes.seed).ranking(weights)
    for part, piece in enumerate(np.split(ranks, np.cumsum([len(table) for table in tables])[:-1])):
        _save(passes.scratch, "ranks", part, piece)
    return ladder


def _rank_in_passes(passes: _Passes, weights: NDArray[np.float64]) -> Ladder:
    corpus, scratch, totals = passes.corpus, passes.scratch, passes.corpus.domain_tokens
    documents, used = corpus.domain_documents.sum(), np.flatnonzero(weights.any(axis=0))
    count_scores = partial(passes.shared, _count_scores, corpus, used)
    percentiles, _ = summarise(count_scores, np.full(len(used), documents), 1.0, _PERCENTILES)
    list(passes.shared(_merge, corpus, scratch, passes.seed, percentiles, used, weights))
    del percentiles
    ranks, ends = summarise(partial(passes.shared, _count_qualities, scratch), totals, totals.sum() / documents, _RANKS)
    list(passes.shared(_rank, scratch, ranks))
    edges = np.concatenate([[0], np.cumsum(totals)])
    offsets = np.searchsorted(ends, edges, side="right")
    rungs = np.diff(offsets)
    return Ladder((ends - np.repeat(edges[:-1], rungs)) / np.repeat(totals, rungs), offsets, totals)


def _count_scores(corpus: Parts, used: NDArray[np.intp], distribution: Distribution, parts: range) -> NDArray:
    tally = distribution.empty_tally()
    for part in parts:
        scores = np.ascontiguousarray(corpus.table(part).scores)
        ones = np.ones(len(scores), np.int32)
        for group, criterion in enumerate(used):
            distribution.add(tally, score_keys(scores, criterion), np.full_like(ones, group), ones)
    return tally


def _merge(
    corpus: Parts,
    scratch: Path,
    seed: int,
    distribution: Distribution,
    used: NDArray[np.intp],
    weights: NDArray[np.float64],
    parts: range,
) -> None:
    """Store each document's sort key, so that later passes look up no percentiles."""
    for part in parts:
        table = corpus.table(part)
        scores, percentiles = np.ascontiguousarray(table.scores), np.zeros(table.scores.shape, np.float32)
        for group, criterion in enumerate(used):
            groups = np.full(len(table), group, np.int32)
            percentiles[:, criterion] = distribution.shares(score_keys(scores, criterion), groups)
        keys = merge(percentiles, table.domain, weights).astype(np.int64) << 31 | tie_breaks(table.key, seed)
        _save(scratch, "qualities0", part, keys, table.domain, table.tokens)


def _count_qualities(scratch: Path, distribution: Distribution, parts: range) -> NDArray:
    """Late passes only part long documents from their neighbours, so each hands on just the documents it counted."""
    tally, late = distribution.empty_tally(), distribution.depth - _FULL_PASSES + 1
    for part in parts:
        columns = _load_qualities(scratch, max(late, 0), part)
        counted = distribution.add(tally, *columns)
        if late >= 0:
            kept = np.flatnonzero(counted)
            _save(scratch, f"qualities{late + 1}", part, *(column[kept] for column in columns))
    return tally


def _rank(scratch: Path, distribution: Distribution, parts: range) -> None:
    for part in parts:
        keys, domain, _ = _load_qualities(scratch, 0, part)
        ranks = distribution.shares(keys, domain)
        _save(scratch, "ranks", part, np.minimum(ranks, 1, out=ranks))


def _draw(corpus: Parts, scratch: Path, seed: int, recipe: Recipe, part: int) -> tuple[NDArray[np.int64], tuple]:
    """Store a part's copies. Returns their totals, and the documents that are still undecided."""
    table = corpus.table(part)
    expected = expected_copies(
        _load(scratch, "ranks", part, np.float64), table.domain, recipe.curves, recipe.max_repeats
    )
    copies, left, chance = settle(expected, table.tokens, table.domain, table.key, seed, "copies in a part")
    _save(scratch, "copies", part, copies)
    undecided = (np.full(len(left), part), left, chance, table.tokens[left], table.domain[left], table.key[left])
    return _totals(copies, table.domain, table.tokens, len(corpus.domains)), undecided


def _totals(copies: NDArray[np.int32], domain: NDArray[np.int32], tokens: NDArray[np.int32], domains: int) -> NDArray:
    """Documents and tokens, [2, domains]."""
    kept = np.flatnonzero(copies > 0)
    count = copies[kept].astype(np.float64)
    return np.array([np.bincount(domain[kept], each, domains) for each in (count, count * tokens[kept])], np.int64)


def _save(scratch: Path, name: str, part: int, *arrays: NDArray) -> None:
    with atomic(scratch / f"{name}-{part}") as path, path.open("wb") as file:
        file.writelines(np.ascontiguousarray(array).data for array in arrays)


def _load(scratch: Path, name: str, part: int, dtype: type) -> NDArray:
    return np.fromfile(scratch / f"{name}-{part}", dtype)


def _load_qualities(scratch: Path, round_: int, part: int) -> tuple[NDArray, NDArray, NDArray]:
    """Sort keys, domains and tokens."""
    keys, rest = np.split(_load(scratch, f"qualities{round_}", part, np.int32), 2)
    return keys.view(np.int64), rest[: len(rest) // 2], rest[len(rest) // 2 :]
