"""Applying a recipe to a corpus of any size, in passes over its index."""

from dataclasses import dataclass
from math import isqrt
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quadmix.execution import Executor
from quadmix.io.storage import remove_tree
from quadmix.recipe.budget import fit_budget
from quadmix.recipe.equations import expected_copies
from quadmix.recipe.recipe import Recipe
from quadmix.selection.external_sort import Buckets, Parts, Plan, load, save
from quadmix.selection.ranking import rank_corpus, ranks_of
from quadmix.selection.sampling import draw_copies, settle

RUN_DOCUMENTS = 1 << 19  # that a worker sorts at once
_SLICE_DOCUMENTS = 4096  # the least that one run should add to one bucket, on average


@dataclass(frozen=True)
class Selection:
    """The outcome. What it holds per document lies in `scratch`, a file per run, in the order of the parts' tables."""

    recipe: Recipe  # fitted to the budget
    documents: NDArray[np.int64]  # [domains], counting every copy
    tokens: NDArray[np.int64]  # [domains]
    scratch: Path
    spans: NDArray[np.int64]  # [parts, (run, first document in it, documents)]
    late: NDArray[np.int64]  # [(part, document), late ones] by part: a copy each, decided after the parts' own draws

    def ranks(self, part: int) -> NDArray[np.float64]:
        return self._load("ranks", part, np.dtype(np.float64))

    def copies(self, part: int) -> NDArray[np.int32]:
        copies = self._load("copies", part, np.dtype(np.int32))
        first, last = np.searchsorted(self.late[0], [part, part + 1])
        copies[self.late[1, first:last]] += 1
        return copies

    def _load(self, name: str, part: int, dtype: np.dtype) -> NDArray:
        run, first, count = self.spans[part].tolist()
        return load(self.scratch / f"{name}-{run}", dtype, count, first * dtype.itemsize)


def select_corpus(
    corpus: Parts, recipe: Recipe, executor: Executor, scratch: Path, *, tokens: int | None, seed: int
) -> Selection:
    """Merge, rank, fit the budget and draw. The result does not depend on the workers."""
    recipe = recipe.match(corpus.domains, corpus.criteria)
    # There are (documents / size)² slices, so past 67M documents the size grows as their root.
    size = max(RUN_DOCUMENTS, isqrt(int(corpus.domain_documents.sum()) * _SLICE_DOCUMENTS))
    plan = Plan.make(corpus, scratch / "sorting", size)
    ranking = rank_corpus(plan, executor, recipe.weights, seed)
    if tokens is not None:
        recipe = fit_budget(recipe, tokens, ranking.ladder)
    draws = plan.each_run(executor, _draw, plan, ranking.buckets, scratch, seed, recipe)
    spans, totals, undecided = zip(*draws, strict=True)
    remove_tree(plan.scratch)
    part, document, chance, length, domain, key = map(np.concatenate, zip(*undecided, strict=True))
    won = draw_copies(chance, length, domain, key, seed)
    documents, chosen = sum(totals) + _totals(won, domain, length, len(corpus.domains))
    late = np.stack([part[won > 0], document[won > 0]])
    return Selection(recipe, documents, chosen, scratch, np.concatenate(spans), late)


def _draw(
    plan: Plan, buckets: Buckets, scratch: Path, seed: int, recipe: Recipe, run: int
) -> tuple[list, NDArray, list]:
    """Store a run's ranks and copies. Returns its parts' spans, their totals, and the documents still undecided."""
    ranks, first = ranks_of(buckets, run), 0
    spans, drawn, undecided, totals = [], [], [], np.zeros((2, len(recipe.domains)), np.int64)
    for part in plan.runs[run]:
        table = plan.corpus.table(part)
        expected = expected_copies(ranks[first : first + len(table)], table.domain, recipe.curves, recipe.max_repeats)
        copies, left, chance = settle(expected, table.tokens, table.domain, table.key, seed, "copies in a part")
        spans.append((run, first, len(table)))
        drawn.append(copies)
        undecided.append(
            (np.full(len(left), part), left, chance, table.tokens[left], table.domain[left], table.key[left])
        )
        totals += _totals(copies, table.domain, table.tokens, len(recipe.domains))
        first += len(table)
    save(scratch / f"ranks-{run}", ranks)
    save(scratch / f"copies-{run}", *drawn)
    return spans, totals, [np.concatenate(column) for column in zip(*undecided, strict=True)]


def _totals(copies: NDArray[np.int32], domain: NDArray[np.int32], tokens: NDArray[np.int32], domains: int) -> NDArray:
    """Documents and tokens, [2, domains]."""
    kept = np.flatnonzero(copies > 0)
    count = copies[kept].astype(np.float64)
    return np.array([np.bincount(domain[kept], each, domains) for each in (count, count * tokens[kept])], np.int64)
