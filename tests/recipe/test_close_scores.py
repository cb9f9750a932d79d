"""Scores that differ only beyond float32's digits or range keep their order."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.plain import selection as plain
from quadmix.recipe.equations import merge, tie_breaks
from quadmix.selection import in_memory as documents
from quadmix.selection.in_memory import Documents
from quadmix.selection.sorting import needs_64_bits
from tests.recipe.tables import recipe_for, table_of
from tests.recipe.test_streaming import select, sort_in_chunks_of

STEPS = np.random.default_rng(0).permutation(1500)
SCORES = {
    "timestamps": 1.7e9 + STEPS,
    "probabilities near 1": 1 - 1e-12 * STEPS,
    "tiny likelihoods": 1e-60 * STEPS,
    "beyond float32": 1e300 * (STEPS - 700),
    "neighbouring floats among missing ones": np.where(STEPS % 3, -1 - STEPS * 2.0**-52, np.nan),
    "two large ties": 1 + STEPS % 2 * 1e-12,
    "one close score in the last part": np.append(np.ones(1499), 1 + 1e-12),
    "extremes": np.array([-np.inf, -1e308, -5e-324, -0.0, 0.0, 5e-324, 1e308, np.inf, np.nan, -np.nan])[STEPS % 10],
}


@pytest.mark.parametrize("run_documents", [200, 10_000])
@pytest.mark.parametrize("name", SCORES)
def test_close_scores_rank_as_in_the_plain_version(monkeypatch, tmp_path, name, run_documents):
    sort_in_chunks_of(monkeypatch, run_documents)
    table = table_of(np.transpose([STEPS, SCORES[name]]), 10)
    recipe, percentiles = recipe_for(table, [0, 1], threshold=0.1), plain.percentiles(table.scores)
    exact = plain.ranks(percentiles, table.domain, table.tokens, tie_breaks(table.key, 0), recipe.weights)
    assert_allclose(Documents.from_table(table, 0).ranks(recipe.weights), exact, rtol=1e-12)
    assert_allclose(select(table, recipe, tmp_path)[1], exact, rtol=1e-12)


def test_only_scores_that_float32_changes_need_64_bits():
    scores = np.tile([0.5, np.nan, -np.inf, 0.0, 1.0], (101, 1))
    scores[100, 3], scores[7, 4] = 1e-60, 1e39
    assert_array_equal(needs_64_bits(scores), [False, False, False, True, True])


@pytest.mark.parametrize(("size", "dtype"), [(documents._FLOAT32_DOCUMENTS - 1, np.float32), (4 * 10**9, np.float64)])
def test_neighbouring_percentiles_stay_apart_when_merged(size, dtype):
    for first in (0, size // 2, size - 10_000):
        percentiles = ((first + 0.5 + np.arange(10_000)) / size).astype(dtype)[:, None]
        quality = merge(percentiles, np.zeros(10_000, np.int32), np.ones((1, 1)), np.zeros(10_000, np.int32))
        assert (quality[1:] < quality[:-1]).all()


def test_a_pool_too_large_for_float32_has_exact_percentiles(monkeypatch):
    monkeypatch.setattr(documents, "_FLOAT32_DOCUMENTS", len(STEPS))
    table = table_of(STEPS[:, None], 1)
    assert_array_equal(Documents.from_table(table, 0).percentiles, plain.percentiles(table.scores))
