from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.plain import selection as plain
from benchmarks.selection import InMemoryParts, paper_recipe, synthetic_table
from quadmix.execution import open_executor
from quadmix.recipe.equations import tie_breaks
from quadmix.selection import streaming
from quadmix.selection.external_sort import Buckets
from quadmix.selection.in_memory import Documents
from quadmix.selection.sorting import stable_order
from tests.recipe.tables import messy_table, recipe_for, table_of, wide_recipe


@pytest.fixture(params=["one chunk", "many chunks"])
def any_chunks(request, monkeypatch):
    if request.param == "many chunks":
        sort_in_chunks_of(monkeypatch, 300)


def sort_in_chunks_of(monkeypatch, documents):
    monkeypatch.setattr(streaming, "CHUNK_DOCUMENTS", documents)
    monkeypatch.setattr(streaming, "_SLICE_DOCUMENTS", 1)


def select(table, recipe, scratch, *, part_size=170, workers=1, tokens=None, seed=0):
    """The selection, with every document's rank and copies."""
    corpus = InMemoryParts(table, part_size)
    with open_executor(workers) as executor:
        selection = streaming.select_corpus(corpus, recipe, executor, scratch, tokens=tokens, seed=seed)
    parts = range(len(corpus.parts))
    return selection, *(np.concatenate([each(part) for part in parts]) for each in (selection.ranks, selection.copies))


@pytest.mark.parametrize("seed", range(12))
def test_a_streamed_corpus_agrees_with_a_pool(any_chunks, tmp_path, seed):
    table = messy_table(seed)
    pool, recipe = Documents.from_table(table, seed), wide_recipe(table, seed)
    budget = int(table.tokens.sum()) // 3
    selection, ranks, copies = select(table, recipe, tmp_path, tokens=budget, seed=seed)
    fitted, expected = pool.select(recipe, budget)
    assert_allclose(ranks, pool.ranks(recipe.weights), atol=1e-12)
    assert_allclose(selection.recipe.curves, fitted.curves, rtol=2e-3)
    assert np.abs(copies - expected).max() <= 1
    assert_array_equal(selection.tokens, np.bincount(table.domain, copies * table.tokens))
    assert_array_equal(selection.documents, np.bincount(table.domain, copies))


@pytest.mark.parametrize(
    "weights", [[0.31, 0.07, np.e / 10, np.pi / 10, 0.15], [0, 0, 0, 1, 0], [0, 0, 1, 0, 0], [0, 0, 0, 0, 0]]
)
def test_ranks_are_exact_however_long_the_documents(monkeypatch, tmp_path, weights):
    sort_in_chunks_of(monkeypatch, 10_000)
    table = synthetic_table(100_000)
    table = replace(table, tokens=table.tokens * np.where(table.row % 100, 1, 5000).astype(np.int32))
    recipe = recipe_for(table, weights, threshold=0.1)
    _, ranks, _ = select(table, recipe, tmp_path, part_size=9000)
    percentiles = plain.percentiles(table.scores)
    exact = plain.ranks(percentiles, table.domain, table.tokens, tie_breaks(table.key, 0), recipe.weights)
    assert_allclose(ranks, exact, rtol=1e-12)


@pytest.mark.parametrize("seed", range(8))
def test_the_order_of_keys_is_that_of_a_stable_argsort(seed):
    random = np.random.default_rng(seed)
    # Keys that agree in their high bits, in their low bits, or in all.
    masks = random.integers(2**64, size=3, dtype=np.uint64) >> random.integers(0, 64, 3, np.uint64)
    keys = random.choice(random.integers(2**64, size=9, dtype=np.uint64), 4**seed)
    keys ^= random.integers(2**64, size=len(keys), dtype=np.uint64) & random.choice([*masks, np.uint64(0)], len(keys))
    assert_array_equal(stable_order(keys), np.argsort(keys, kind="stable"))


def test_no_job_sorts_much_more_than_a_chunk_whatever_the_ties_and_the_order(monkeypatch, tmp_path):
    sort_in_chunks_of(monkeypatch, 2000)
    sizes, gather = [], Buckets.gather

    def counted(*arguments):
        sizes.append(len(values := gather(*arguments)))
        return values

    monkeypatch.setattr(Buckets, "gather", counted)
    scores = [np.zeros(40_000), np.arange(40_000), np.arange(40_000) % 2000, np.maximum(np.arange(40_000), 30_000)]
    table = table_of(np.transpose(scores), 10)
    select(table, recipe_for(table, threshold=0.1), tmp_path, part_size=1000)
    assert 1000 < max(sizes) < 4000


def test_workers_change_nothing(monkeypatch, tmp_path):
    sort_in_chunks_of(monkeypatch, 10_000)
    table = synthetic_table(60_000, 3)
    recipe = paper_recipe(table.domains, table.criteria)
    one, three = (select(table, recipe, tmp_path / str(n), part_size=7000, workers=n, tokens=10**6) for n in (1, 3))
    assert one[0].recipe.to_json() == three[0].recipe.to_json()
    assert_array_equal(one[1], three[1])
    assert_array_equal(one[2], three[2])


def test_a_tiny_budget_is_met_on_a_large_corpus(monkeypatch, tmp_path):
    sort_in_chunks_of(monkeypatch, 10**5)
    table = table_of(np.random.default_rng(0).random((500_000, 1)), 100)
    selection, _, copies = select(table, recipe_for(table, threshold=0.5), tmp_path, part_size=10**5, tokens=10_000)
    assert selection.tokens.sum() == 10_000
    assert set(np.flatnonzero(copies)) == set(np.argsort(-table.scores[:, 0])[:100])


@pytest.mark.parametrize("seed", range(5))
def test_fractional_copies_hold_the_budget_and_domain_shares_across_parts(tmp_path, seed):
    # Documents come domain by domain, so a selection that was cut to the budget would lose the last domain.
    table = synthetic_table(36_000, 6, seed)
    table = replace(table, domain=np.sort(table.domain), tokens=np.minimum(table.tokens, 4000))
    recipe = recipe_for(table, floor=[0.07, 0.01, 0.2, 0.1, 0.03, 0.3], scale_floor=True)
    selection, _, _ = select(table, recipe, tmp_path, tokens=1_200_000, seed=seed)
    shares = recipe.floor * np.bincount(table.domain, table.tokens)
    assert selection.tokens.sum() == pytest.approx(1_200_000, abs=4100)
    assert_allclose(selection.tokens, 1_200_000 * shares / shares.sum(), atol=4100)
