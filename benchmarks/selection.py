"""Merge, rank and copy counts for 10M documents, 5 criteria and 22 domains, beside plain NumPy."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp

import numpy as np

from benchmarks.harness import Row, seconds
from benchmarks.plain import selection as plain
from quadmix.corpus.table import DocumentTable
from quadmix.execution import open_executor
from quadmix.recipe.recipe import Recipe
from quadmix.selection.in_memory import Documents
from quadmix.selection.streaming import select_corpus


def synthetic_table(documents: int, domains: int = 22, seed: int = 0) -> DocumentTable:
    """Uneven domains, long-tailed lengths, and scores shaped like classifiers': piled near 0 or 1, tied, missing."""
    random = np.random.default_rng(seed)
    shares = 1 / np.arange(3, domains + 3)
    domain = random.choice(domains, documents, p=shares / shares.sum()).astype(np.int32)
    common = random.normal(size=documents) + random.normal(0, 0.5, domains)[domain]
    noisy = [common + random.normal(size=documents) for _ in range(5)]
    columns = [
        1 / (1 + np.exp(4 - 2 * noisy[0])),
        1 / (1 + np.exp(-3 - noisy[1])),
        np.maximum(1.2 + noisy[2] / 2, 0),
        np.clip(np.round(2 + noisy[3]), 0, 5),
        np.where(random.random(documents) < 0.02, np.nan, noisy[4]),
    ]
    return DocumentTable(
        domain,
        np.stack(columns, axis=1, dtype=np.float32).astype(np.float64),  # classifiers give float32
        (1 + random.lognormal(6, 1, documents)).astype(np.int32),
        random.integers(2**64, size=documents, dtype=np.uint64),
        np.arange(documents),
        tuple(f"domain {m:02}" for m in range(domains)),
        tuple(f"score {n}" for n in range(5)),
    )


def paper_recipe(domains: tuple[str, ...], criteria: tuple[str, ...], seed: int = 0) -> Recipe:
    random = np.random.default_rng(seed)
    weights = random.random(len(criteria)) * random.random((len(domains), len(criteria)))
    return Recipe(domains, criteria, weights, *random.random((4, len(domains))) * [[1000], [0.1], [1], [0.001]])


@dataclass(frozen=True)
class InMemoryParts:
    """A table served in parts, as a corpus index serves it."""

    whole: DocumentTable
    part_size: int

    domains = property(lambda self: self.whole.domains)
    criteria = property(lambda self: self.whole.criteria)

    @cached_property
    def parts(self) -> list[range]:
        rows = range(len(self.whole))
        return [rows[start : start + self.part_size] for start in rows[:: self.part_size]]

    @cached_property
    def domain_documents(self) -> np.ndarray:
        return np.bincount(self.whole.domain, minlength=len(self.domains))

    @cached_property
    def domain_tokens(self) -> np.ndarray:
        return np.bincount(self.whole.domain, self.whole.tokens, len(self.domains)).astype(np.int64)

    def table(self, part: int) -> DocumentTable:
        columns = ("domain", "scores", "tokens", "key", "row", *(["absent"] if self.whole.absent is not None else []))
        rows = slice(part * self.part_size, (part + 1) * self.part_size)
        return replace(self.whole, **{name: getattr(self.whole, name)[rows] for name in columns})


def measure(data: Path, scratch: Path) -> list[Row]:
    table = synthetic_table(10_000_000)
    recipe = paper_recipe(table.domains, table.criteria)
    corpus = InMemoryParts(table, 100_000)
    budget = int(corpus.domain_tokens.sum()) // 20
    with open_executor() as executor:

        def stream():
            return select_corpus(corpus, recipe, executor, Path(mkdtemp(dir=scratch)), tokens=budget, seed=0)

        selection = stream()
        streamed = seconds(stream, 3)
    baseline = seconds(lambda: plain.copies(table, selection.recipe, 0))
    rows = [
        Row("Merge, rank and copy counts, 10M documents, streamed", streamed, "s", baseline, "also fits the budget")
    ]

    pool = Documents.from_table(table, 0)
    exact = plain.ranks(plain.percentiles(table.scores), table.domain, table.tokens, pool.tie_break, recipe.weights)
    error = np.abs(np.concatenate([selection.ranks(part) for part in range(len(corpus.parts))]) - exact)
    note = f"against float64 in memory; {np.count_nonzero(error > 1e-12):,} documents differ at all"
    rows.append(Row("Largest error of a streamed rank", float(error.max()), "", None, note))

    for size, name, repeats in ((len(table), "10M", 3), (30_000, "30k", 50)):
        part = pool.take(slice(size))
        rows.append(_rate(f"Rate one recipe, pool of {name} documents", part, recipe, repeats))
    return rows


def _rate(work: str, pool: Documents, recipe: Recipe, repeats: int) -> Row:
    budget = int(pool.domain_tokens.sum()) // 20
    fitted, _ = pool.select(recipe, budget)

    def numpy():
        ranks = plain.ranks(pool.percentiles, pool.domain, pool.tokens, pool.tie_break, fitted.weights)
        return plain.expected_copies(ranks, pool.domain, fitted)

    ours = seconds(lambda: pool.select(recipe, budget), repeats)
    return Row(work, 1e3 * ours, "ms", 1e3 * seconds(numpy, repeats), "one core; also fits the budget")
