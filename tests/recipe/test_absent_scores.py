from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.plain import selection as plain
from quadmix.search.limits import ShareLimits
from quadmix.search.space import Space
from quadmix.search.verdict import baselines
from quadmix.selection.in_memory import Documents
from tests.recipe.tables import messy_table, recipe_for, table_of, wide_recipe
from tests.recipe.test_streaming import select, sort_in_chunks_of


def without(table, absent):
    return replace(table, scores=np.where(absent, np.nan, table.scores), absent=absent)


@pytest.mark.parametrize("seed", range(16))
def test_percentiles_leave_out_the_sources_that_lack_a_score_in_memory_and_streamed(monkeypatch, tmp_path, seed):
    sort_in_chunks_of(monkeypatch, 300 if seed % 4 else 10_000)
    table, random = messy_table(seed), np.random.default_rng(seed)
    source = np.sort(random.integers(3, size=len(table)))
    table = without(table, (random.random((3, len(table.criteria))) < 0.5)[source])
    pool, recipe = Documents.from_table(table, 0), wide_recipe(table, seed)
    assert_allclose(pool.percentiles, plain.percentiles_where_present(table.scores, table.absent), atol=1e-7)
    assert_allclose(select(table, recipe, tmp_path)[1], pool.ranks(recipe.weights), atol=1e-12)


def test_such_a_source_is_ranked_by_its_other_scores_or_at_random_and_a_missing_value_is_worst():
    scores, lacking = np.random.default_rng(0).random((4000, 2)), np.arange(4000) >= 2000
    scores[:10, 0] = np.nan
    pool = Documents.from_table(without(table_of(scores, 10), lacking[:, None] & [True, False]), 0)
    both, first = pool.ranks(np.array([0.9, 0.1])), pool.ranks(np.array([1, 0]))
    assert_array_equal(np.argsort(both[lacking]), np.argsort(-scores[lacking, 1]))
    assert abs(np.corrcoef(first[lacking], scores[lacking, 1])[0, 1]) < 0.06
    for ranks in (both, first):
        assert lacking[ranks <= 0.3].mean() == pytest.approx(0.5, abs=0.05)
    assert first[:10].min() > 0.99


def test_a_top_k_baseline_keeps_the_share_of_such_a_source():
    domain = np.repeat([0, 1, 2], 1000)
    table = without(table_of((domain == 1)[:, None], 10, domain), (domain == 2)[:, None])
    pool = Documents.from_table(table, 0)
    supply = pool.domain_tokens / 3000
    space = Space(table.domains, table.criteria, supply, ShareLimits.parse(None, None, table.domains, 4 * supply), 4)
    _, copies = pool.select(baselines(space, pool)["top_c0"], 3000)
    assert_allclose(np.bincount(domain, copies) / 300, [0, 2 / 3, 1 / 3], atol=0.01)
    assert_array_equal(pool.expected_copies(recipe_for(table, threshold=0.1))[domain == 2].sum(), 100)
