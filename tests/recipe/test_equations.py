import math
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.plain import selection as plain
from quadmix.recipe.equations import sampling_curve
from quadmix.selection.in_memory import Documents
from tests.recipe.tables import messy_table, recipe_for, table_of, wide_recipe

NAN = np.nan


def test_ties_share_the_mid_rank_and_a_missing_score_is_worst():
    pool = Documents.from_table(table_of([[3], [NAN], [1], [3], [-np.inf]], 1), 0)
    assert_allclose(pool.percentiles[:, 0], [0.8, 0.1, 0.5, 0.8, 0.3])


def test_a_case_worked_by_hand():
    # Percentiles are (1, 3, 5, 7)/8 and (7, 4, 4, 1)/8. In domain 0, α = (¼, ¾) merges them to (22, 15, 17)/32.
    table = table_of([[1, 9], [2, 5], [3, 5], [4, NAN]], [10, 60, 30, 7], [0, 0, 0, 1])
    recipe = recipe_for(table, [0.25, 0.75], steepness=10, threshold=0.4, boost=0.5, floor=0.01)
    pool = Documents.from_table(table, 0)
    assert_allclose(pool.ranks(recipe.weights), [0.1, 1.0, 0.4, 1.0])
    assert_allclose(pool.expected_copies(recipe), [math.sqrt(2 / (1 + math.exp(-3))) + 0.01, 0.01, 1.01, 0.01])


def test_percentiles_span_the_corpus_and_ranks_the_domain():
    # Within domain 0 the two criteria would cancel. Over the corpus, the first has the wider gap.
    table = table_of([[9, 1], [0, 2], [4, 7], [5, 8]], 1, [0, 0, 1, 1])
    assert_allclose(Documents.from_table(table, 0).ranks(np.ones((2, 2))), [0.5, 1, 1, 0.5])


def test_the_curve_broadcasts_is_capped_and_never_overflows():
    ranks = np.array([[0.0], [0.5], [1.0]])
    with np.errstate(over="raise", invalid="raise"):
        copies = sampling_curve(ranks, 1e6, np.array([0.0, 0.5, 2.0]), np.array([1, 1, 3]), 0.25)
    assert_allclose(copies, [[0.25, 2.25, 4], [0.25, 1.25, 4], [0.25, 0.25, 4]])


@pytest.mark.parametrize("seed", range(40))
def test_ranks_and_copies_match_the_plain_version(seed):
    table = messy_table(seed)
    pool, recipe = Documents.from_table(table, seed), wide_recipe(table, seed)
    assert_allclose(pool.percentiles, plain.percentiles(table.scores), atol=1e-7)
    ranks = plain.ranks(pool.percentiles, table.domain, table.tokens, pool.tie_break, recipe.weights)
    assert_allclose(pool.ranks(recipe.weights), ranks, atol=1e-12)
    assert_allclose(pool.expected_copies(recipe), plain.expected_copies(ranks, table.domain, recipe), atol=1e-9)


@pytest.mark.parametrize("seed", range(20))
def test_only_the_order_of_scores_and_the_ratios_of_weights_matter(seed):
    table = messy_table(seed)
    recipe, scores = wide_recipe(table, seed), table.scores.copy()
    for column in scores.T:
        known = ~np.isnan(column)
        column[known] = np.sqrt(np.unique(column[known], return_inverse=True)[1]) - 7
    copies = Documents.from_table(table, 0).expected_copies(recipe)
    rescaled = replace(recipe, weights=recipe.weights * 8)
    assert_array_equal(Documents.from_table(replace(table, scores=scores), 0).expected_copies(rescaled), copies)


@pytest.mark.parametrize("seed", range(20))
def test_a_better_rank_or_a_wider_threshold_never_gives_fewer_copies(seed):
    random = np.random.default_rng(seed)
    ranks, thresholds = np.sort(random.random((200, 1)), axis=0), np.sort(2 * random.random(30))
    steepness, boost, floor = 10 ** random.uniform(-2, 4), 3 * random.random(), random.random()
    copies = sampling_curve(ranks, steepness, thresholds, boost, floor)
    assert (np.diff(copies, axis=0) <= 0).all() and (np.diff(copies, axis=1) >= 0).all()
    assert floor <= copies.min() and copies.max() <= 4


def test_a_threshold_inside_a_tied_level_takes_a_seeded_part_of_it():
    table = table_of(np.arange(6000)[:, None] % 6, 1)
    first, again, other = (
        Documents.from_table(table, s).expected_copies(recipe_for(table, threshold=0.25)) for s in (0, 0, 1)
    )
    assert_array_equal(np.bincount(np.arange(6000) % 6, first), [0, 0, 0, 0, 500, 1000])
    assert_array_equal(first, again)
    assert 400 < (first != other).sum() < 600


@pytest.mark.parametrize("criteria", [0, 2])
def test_no_weights_is_a_random_selection(criteria):
    table = table_of(np.arange(4000.0)[:, None].repeat(criteria, axis=1), 1)
    copies = Documents.from_table(table, 0).expected_copies(recipe_for(table, weights=0, threshold=0.25))
    assert copies.sum() == 1000
    assert 440 < copies[:2000].sum() < 560


def test_corpus_wide_top_k_is_a_recipe():
    random = np.random.default_rng(0)
    domain = random.integers(0, 3, 900)
    table = table_of(random.normal(size=(900, 2)) + domain[:, None], random.integers(1, 99, 900), domain)
    pool, above = Documents.from_table(table, 0), table.scores[:, 1] > 1.7
    shares = np.bincount(domain, table.tokens * above) / pool.domain_tokens
    assert_array_equal(pool.expected_copies(recipe_for(table, [0, 1], threshold=shares)), above)


def test_a_smaller_pool_keeps_percentiles_and_ranks_anew():
    pool = Documents.from_table(table_of([[1], [2], [3], [4]], [1, 2, 3, 4]), 0).take(np.array([2, 0]))
    assert_allclose(pool.percentiles[:, 0], [5 / 8, 1 / 8])
    assert_allclose(pool.ranks(np.ones((1, 1))), [0.75, 1])
    assert pool.domain_tokens.tolist() == [4]
