import numpy as np
import pytest

from quadmix.selection.sampling import draw_copies
from tests.recipe.tables import messy_table


def test_each_document_keeps_its_probability():
    expected = np.array([0.05, 0.5, 1.9, 0.3, 2.0, 0.0, 0.75, 3.25, 0.6, 0.01])
    tokens = np.array([900, 3, 40, 500, 7, 7, 1, 60, 2000, 30], np.int32)
    domain, keys = np.array([0, 0, 0, 0, 1, 1, 1, 1, 0, 2], np.int32), np.arange(10, dtype=np.uint64)
    draws = np.array([draw_copies(expected, tokens, domain, keys, seed) for seed in range(6000)])
    assert ((draws == np.floor(expected)) | (draws == np.ceil(expected))).all()
    error = np.sqrt(expected % 1 * (1 - expected % 1) / len(draws))
    assert (np.abs(draws.mean(axis=0) - expected) <= 4 * error).all()


@pytest.mark.parametrize("seed", range(20))
def test_the_total_and_every_domain_end_within_one_document(seed):
    table = messy_table(seed)
    expected = np.random.default_rng(seed).random(len(table)) * (0.05, 3)[seed % 2]
    excess = (draw_copies(expected, table.tokens, table.domain, table.key, seed) - expected) * table.tokens
    assert abs(excess.sum()) < table.tokens.max()
    for m in np.unique(table.domain):
        assert abs(excess[table.domain == m].sum()) < table.tokens[table.domain == m].max()
