"""Apply a recipe to a corpus of any size, in passes over its index; no text is read.

The passes find percentiles, rank, fit the budget and draw whole copies. A worker holds one chunk at a time.
"""

from dataclasses import dataclass
from math import isqrt
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quadmix.execution import Executor
from quadmix.io.storage import remove_tree
from quadmix.recipe.budget import budget_for_shares, fit_budget, fit_shares
from quadmix.recipe.equations import expected_copies
from quadmix.recipe.recipe import Recipe
from quadmix.selection.exact_shares import close_gaps, near_cuts, share_gaps
from quadmix.selection.external_sort import Buckets, Chunks, IndexedCorpus, load, save
from quadmix.selection.ranking import rank_corpus, ranks_of
from quadmix.selection.sampling import draw_copies, round_copies

CHUNK_DOCUMENTS = 1 << 19  # that a worker sorts at once
_SLICE_DOCUMENTS = 4096  # the least that one chunk should add to one bucket, on average


@dataclass(frozen=True)
class Selection:
    """What a recipe selected. Ranks and copies are in `scratch`, a file per chunk, in the order of the tables."""

    recipe: Recipe  # fitted to the budget
    documents: NDArray[np.int64]  # [domains], counting every copy
    tokens: NDArray[np.int64]  # [domains]
    scratch: Path
    spans: NDArray[np.int64]  # [parts, (chunk, first document in it, documents)]
    changes: NDArray[np.int64]  # [(part, document, change in copies), n] by part: what was decided across parts

    def ranks(self, part: int) -> NDArray[np.float64]:
        return self._load("ranks", part, np.dtype(np.float64))

    def copies(self, part: int) -> NDArray[np.int32]:
        copies = self._load("copies", part, np.dtype(np.int32))
        first, last = np.searchsorted(self.changes[0], [part, part + 1])
        copies[self.changes[1, first:last]] += self.changes[2, first:last]
        return copies

    def _load(self, name: str, part: int, dtype: np.dtype) -> NDArray:
        chunk, first, count = self.spans[part].tolist()
        return load(self.scratch / f"{name}-{chunk}", dtype, count, first * dtype.itemsize)


def select_corpus(
    corpus: IndexedCorpus, recipe: Recipe, executor: Executor, scratch: Path, *, tokens: int | None, seed: int
) -> Selection:
    """Merge, rank, fit the budget and draw. The result does not depend on the workers."""
    recipe = recipe.match(corpus.domains, corpus.criteria)
    if recipe.shares is not None:
        tokens = budget_for_shares(recipe, corpus.domain_tokens, tokens)
        recipe = fit_shares(recipe, corpus.domain_tokens, tokens)
    # There are (documents / size)² slices, so past 67M documents the size grows as their root.
    size = max(CHUNK_DOCUMENTS, isqrt(int(corpus.domain_documents.sum()) * _SLICE_DOCUMENTS))
    chunks = Chunks.make(corpus, scratch / "sorting", size)
    buckets, sorted_ranks = rank_corpus(chunks, executor, recipe.weights, seed)
    if tokens is not None and recipe.shares is None:
        recipe = fit_budget(recipe, tokens, sorted_ranks)
    draws = chunks.map(executor, _draw, buckets, scratch, seed, recipe)
    spans, totals, undecided = zip(*draws, strict=True)
    remove_tree(chunks.scratch)
    part, document, chance, length, domain, key = map(np.concatenate, zip(*undecided, strict=True))
    change = draw_copies(chance, length, domain, key, seed)
    if tokens and recipe.shares is not None:  # their curves give whole copies, so nothing was undecided
        gaps, tolerances = share_gaps(recipe, tokens, np.sum(totals, axis=0)[1])
        if gaps.any():
            near = chunks.map(executor, _near_cuts, scratch, recipe, gaps)
            part, document, ranks, domain, length = map(np.concatenate, zip(*near, strict=True))
            change = close_gaps(recipe, gaps, tolerances, ranks, domain, length)
    documents, selected = sum(totals) + _totals(change, domain, length, len(corpus.domains))
    changes = np.stack([part, document, change])[:, change != 0]
    return Selection(recipe, documents, selected, scratch, np.concatenate(spans), changes)


def _near_cuts(chunks: Chunks, scratch: Path, recipe: Recipe, gaps: NDArray, chunk: int) -> list[NDArray]:
    """The part, index in it, rank, domain and tokens of the chunk's documents that could close the gaps."""
    pieces = [
        (np.full(len(table), part), np.arange(len(table)), table.domain, table.tokens)
        for part, table in zip(chunks.parts[chunk], chunks.tables(chunk), strict=True)
    ]
    part, document, domain, tokens = map(np.concatenate, zip(*pieces, strict=True))
    ranks = load(scratch / f"ranks-{chunk}", np.float64, len(part))
    near = near_cuts(recipe, gaps, ranks, domain, tokens)
    return [field[near] for field in (part, document, ranks, domain, tokens)]


def _draw(
    chunks: Chunks, buckets: Buckets, scratch: Path, seed: int, recipe: Recipe, chunk: int
) -> tuple[list, NDArray, list]:
    """Store a chunk's ranks and copies. Returns its parts' spans, their totals, and the documents still undecided."""
    ranks, first = ranks_of(buckets, chunk), 0
    spans, drawn, undecided, totals = [], [], [], np.zeros((2, len(recipe.domains)), np.int64)
    for part in chunks.parts[chunk]:
        table = chunks.corpus.table(part)
        expected = expected_copies(ranks[first : first + len(table)], table.domain, recipe.curves, recipe.max_repeats)
        copies, left, chance = round_copies(expected, table.tokens, table.domain, table.key, seed, "copies in a part")
        spans.append((chunk, first, len(table)))
        drawn.append(copies)
        undecided.append(
            (np.full(len(left), part), left, chance, table.tokens[left], table.domain[left], table.key[left])
        )
        totals += _totals(copies, table.domain, table.tokens, len(recipe.domains))
        first += len(table)
    save(scratch / f"ranks-{chunk}", ranks)
    save(scratch / f"copies-{chunk}", *drawn)
    return spans, totals, [np.concatenate(field) for field in zip(*undecided, strict=True)]


def _totals(copies: NDArray[np.int32], domain: NDArray[np.int32], tokens: NDArray[np.int32], domains: int) -> NDArray:
    """Documents and tokens, [2, domains]."""
    kept = np.flatnonzero(copies != 0)
    count = copies[kept].astype(np.float64)
    return np.array([np.bincount(domain[kept], each, domains) for each in (count, count * tokens[kept])], np.int64)
