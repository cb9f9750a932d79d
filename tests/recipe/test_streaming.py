from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.plain import selection as plain
from benchmarks.selection import InMemoryParts, paper_recipe, synthetic_table
from quadmix.execution import open_executor
from quadmix.recipe import streaming
from quadmix.recipe.documents import Documents
from quadmix.recipe.equations import tie_breaks
from tests.recipe.tables import messy_table, recipe_for, table_of, wide_recipe


def select(table, recipe, scratch, *, part_size=700, workers=1, tokens=None, seed=0):
    """The selection, with every document's rank and copies."""
    corpus = InMemoryParts(table, part_size)
    with open_executor(workers) as executor:
        selection = streaming.select_corpus(corpus, recipe, executor, scratch, tokens=tokens, seed=seed)
    parts = range(len(corpus.parts))
    return selection, *(np.concatenate([each(part) for part in parts]) for each in (selection.ranks, selection.copies))


@pytest.mark.parametrize("seed", range(12))
def test_a_streamed_corpus_agrees_with_a_pool(either_path, tmp_path, seed):
    table = messy_table(seed)
    pool, recipe = Documents.from_table(table, seed), wide_recipe(table, seed)
    budget = int(table.tokens.sum()) // 3
    selection, ranks, copies = select(table, recipe, tmp_path, tokens=budget, seed=seed)
    fitted, expected = pool.select(recipe, budget)
    assert_allclose(ranks, pool.ranks(recipe.weights), atol=1e-4)
    assert_allclose(selection.recipe.curves, fitted.curves, rtol=2e-3)
    assert np.abs(copies - expected).max() <= 1
    assert_array_equal(selection.tokens, np.bincount(table.domain, copies * table.tokens))
    assert_array_equal(selection.documents, np.bincount(table.domain, copies))


@pytest.mark.parametrize("weights", [[0.3, 0.1, 0.2, 0.25, 0.15], [0, 0, 0, 1, 0], [0, 0, 1, 0, 0], [0, 0, 0, 0, 0]])
def test_interpolated_ranks_are_within_1e_4(monkeypatch, tmp_path, weights):
    monkeypatch.setattr(streaming, "EXACT_DOCUMENTS", 0)
    table = synthetic_table(400_000, 2)
    table = replace(table, tokens=np.minimum(table.tokens, 2048))
    recipe = recipe_for(table, weights, threshold=0.1)
    _, ranks, _ = select(table, recipe, tmp_path, part_size=90_000)
    percentiles = plain.percentiles(table.scores)
    exact = plain.ranks(percentiles, table.domain, table.tokens, tie_breaks(table.key, 0), recipe.weights)
    assert 0 < np.abs(ranks - exact).max() < 1e-4


def test_workers_change_nothing(either_path, tmp_path):
    table = synthetic_table(60_000, 3)
    recipe = paper_recipe(table.domains, table.criteria)
    one, three = (select(table, recipe, tmp_path / str(n), part_size=7000, workers=n, tokens=10**6) for n in (1, 3))
    assert one[0].recipe.to_json() == three[0].recipe.to_json()
    assert_array_equal(one[1], three[1])
    assert_array_equal(one[2], three[2])


def test_a_tiny_budget_is_met_on_a_large_corpus(monkeypatch, tmp_path):
    monkeypatch.setattr(streaming, "EXACT_DOCUMENTS", 0)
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
