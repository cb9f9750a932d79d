import numpy as np
import pytest

from quadmix.errors import QuadmixError
from quadmix.proxy.stream import draw_stream

RANDOM = np.random.default_rng(0)
OFFSETS = np.cumsum([0, *RANDOM.integers(1, 200, 1000)])
STORE = np.arange(1, OFFSETS[-1] + 1, dtype=np.uint32)  # each token names its place, so copies can be counted
KEYS = RANDOM.integers(0, 2**63, 1000).astype(np.uint64)


def targets(copies, tokens, seed=0):
    stream = draw_stream(STORE, OFFSETS, KEYS, copies, tokens=tokens, context=32, end_of_text=0, seed=seed)
    rows = stream[:]
    assert rows.shape == (tokens // 32, 33) and (rows[1:, 0] == rows[:-1, -1]).all()
    np.testing.assert_array_equal(stream[5:9], rows[5:9])
    return rows[:, 1:].ravel()


def test_a_cut_selection_keeps_its_shares_and_its_repeats():
    copies = np.repeat([3.0, 1.0, 0.0, 0.0], 250)
    tokens = targets(copies, 30_000)
    seen, times = np.unique(tokens[tokens > 0], return_counts=True)
    wanted = copies[np.searchsorted(OFFSETS, seen - 1, side="right") - 1]
    assert (times <= wanted).all() and (times == wanted).mean() > 0.98
    share = 3 * OFFSETS[250] / (copies @ np.diff(OFFSETS))
    assert times[wanted == 3].sum() / times.sum() == pytest.approx(share, abs=0.03)


def test_text_is_read_in_order_within_a_document():
    tokens = targets(np.ones(1000), 20_000)
    inside = (tokens[:-1] > 0) & (tokens[1:] > 0)
    assert (np.diff(tokens)[inside] == 1).all()
    assert not np.isin(tokens[:-1][inside], OFFSETS).any()


def test_similar_recipes_share_their_draw_under_one_seed():
    first, near = targets(np.full(1000, 0.3), 20_000), np.repeat([0.32, 0.28], 500)
    assert np.isin(first, targets(near, 20_000)).mean() > 0.9
    assert np.isin(first, targets(near, 20_000, seed=1)).mean() < 0.4


def test_a_short_selection_starts_over_and_an_empty_one_is_refused():
    assert set(targets(np.eye(1000)[0], 3200)) == {0, *range(1, OFFSETS[1] + 1)}
    with pytest.raises(QuadmixError, match="selects no document"):
        targets(np.zeros(1000), 3200)


def test_a_mapped_pool_is_read_ahead_to_the_same_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("quadmix.proxy.stream._READ_AHEAD", 500)
    STORE.tofile(tmp_path / "pool.bin")
    mapped = np.memmap(tmp_path / "pool.bin", STORE.dtype, "r")
    stream = draw_stream(mapped, OFFSETS, KEYS, np.ones(1000), tokens=96_000, context=32, end_of_text=0, seed=0)
    rows = np.concatenate([stream[start : start + 7] for start in range(0, len(stream), 7)])
    np.testing.assert_array_equal(rows[:, 1:].ravel(), targets(np.ones(1000), 96_000))
