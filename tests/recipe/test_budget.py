import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.selection import paper_recipe, synthetic_table
from quadmix.recipe.budget import TOLERANCE, UnreachableBudget, check_budget
from quadmix.selection.in_memory import Documents
from tests.recipe.tables import messy_table, recipe_for, table_of, wide_recipe


@pytest.fixture(scope="module")
def pool():
    return Documents.from_table(synthetic_table(30_000, 10), 0)


def test_a_budget_of_fifty_corpora_is_refused_with_the_largest_that_fits():
    check_budget(1000, 4000, 4)
    with pytest.raises(UnreachableBudget, match="largest budget that fits is 4,000"):
        check_budget(1000, 50_000, 4)


@pytest.mark.parametrize("share", [1e-5, 3e-4, 0.002, 0.05, 0.6, 1.0, 1.3, 2.5, 4.0])
def test_every_recipe_of_the_paper_meets_every_budget_that_fits(pool, share):
    budget = int(share * pool.domain_tokens.sum())
    for seed in range(10):
        fitted, copies = pool.select(paper_recipe(pool.domains, pool.criteria, seed), budget)
        assert copies @ pool.tokens == pytest.approx(budget, rel=1.1 * TOLERANCE)
        assert copies.max() <= 4
        assert_array_equal(copies, pool.expected_copies(fitted))


@pytest.mark.parametrize("seed", range(60))
def test_any_recipe_meets_any_budget_on_a_messy_corpus(seed):
    table = messy_table(seed)
    pool, recipe = Documents.from_table(table, 0), wide_recipe(table, seed)
    budget = max(1, int(table.tokens.sum() * 4 * 10 ** np.random.default_rng(seed).uniform(-3, 0)))
    fitted, copies = pool.select(recipe, budget)
    assert copies @ table.tokens == pytest.approx(budget, rel=1.2 * TOLERANCE)
    assert_array_equal(copies, pool.expected_copies(fitted))


def test_the_budget_is_met_however_unequal_the_documents():
    for seed in range(300):
        random = np.random.default_rng(seed)
        count = random.integers(200, 3000)
        lengths, domain = 1 + random.lognormal(5, 1 + seed % 3, count), random.integers(1 + seed % 4, size=count)
        table = table_of(random.random((count, 1)), lengths, domain, seed)
        recipe = recipe_for(table, 1, 10 ** random.uniform(0, 3), *random.uniform([0.05, 0, 0], [1, 2.2, 0.01]))
        budget = int(table.tokens.sum() * random.uniform(0.05, 2))
        _, copies = Documents.from_table(table, 0).select(recipe, budget)
        assert copies @ table.tokens == pytest.approx(budget, rel=1.1 * TOLERANCE), seed


def test_one_factor_on_omega_is_all_that_moves(pool):
    recipe = paper_recipe(pool.domains, pool.criteria)
    fitted = pool.fit_budget(recipe, int(pool.domain_tokens.sum()) // 5)
    factors = fitted.threshold / recipe.threshold
    assert_allclose(factors, factors[0])
    assert_array_equal(fitted.curves[[0, 2, 3]], recipe.curves[[0, 2, 3]])


def test_scale_floor_keeps_domain_shares_at_any_budget():
    table = table_of(np.arange(30_000)[:, None], 10, np.arange(30_000) % 3)
    recipe = recipe_for(table, threshold=[0, 0.2, 0], floor=[0.1, 0, 0], scale_floor=True)
    for budget in (3000, 90_000):
        _, copies = Documents.from_table(table, 0).select(recipe, budget)
        assert_allclose(np.bincount(table.domain, 10 * copies) / budget, [1 / 3, 2 / 3, 0], atol=0.004)


def test_scale_floor_works_with_no_omega_at_all():
    table = table_of(np.zeros((4, 0)), 100, [0, 0, 1, 1])
    fitted = Documents.from_table(table, 0).fit_budget(recipe_for(table, floor=[1, 0.1], scale_floor=True), 1200)
    assert_allclose(np.minimum(fitted.floor, 4), [4, 2], rtol=1e-4)


def test_epsilon_shrinks_when_it_alone_passes_the_budget():
    table = table_of([[1], [2]], 1000, [0, 1])
    fitted = Documents.from_table(table, 0).fit_budget(recipe_for(table, threshold=0.5, floor=[0.3, 0.1]), 100)
    assert_allclose(fitted.floor, [0.075, 0.025], rtol=1e-4)
    assert not fitted.threshold.any()


def test_a_budget_past_the_curve_repeats_only_the_kept_domains():
    table = table_of([[1], [2], [3]], 100, [0, 0, 1])
    pool, recipe = Documents.from_table(table, 0), recipe_for(table, threshold=[0.1, 0])
    assert_allclose(pool.select(recipe, 500)[1], [2.5, 2.5, 0], rtol=1e-4)
    with pytest.raises(UnreachableBudget, match="largest budget that fits is 800"):
        pool.select(recipe, 900)


def test_a_huge_document_on_the_cut_is_no_silent_miss():
    table = table_of([[3], [2], [1]], [100, 10_000, 100])
    _, copies = Documents.from_table(table, 0).select(recipe_for(table, threshold=0.5), 1120)
    assert_allclose(copies, [1.1, 0.1, 0.1], rtol=1e-4)
