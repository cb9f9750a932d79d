import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy import stats

from quadmix.dataset import shards
from quadmix.dataset.shuffle import ShardLayout, positions


def test_positions_are_uniform_and_repeats_lie_apart():
    random = np.random.default_rng(0)
    copies = random.integers(1, 7, 5000).astype(np.int32)
    document, position = positions(copies, random.integers(2**64, size=5000, dtype=np.uint64), 0)
    assert np.array_equal(np.bincount(document), copies)
    assert stats.kstest(position, "uniform").pvalue > 0.01
    order = np.lexsort((position, document))
    repeat = np.diff(document[order]) == 0
    assert (np.diff(position[order]) >= 0.5 / copies[document[1:]])[repeat].all()


def test_an_ordered_corpus_is_mixed_across_all_shards(sample, many_shards):
    result = sample()
    ids = pq.read_table(result["path"])["id"].to_numpy()
    assert len(result["files"]) > 2
    assert abs(stats.spearmanr(ids, np.arange(len(ids))).statistic) < 0.1
    assert 0.45 < (np.diff(ids) > 0).mean() < 0.55
    assert np.bincount(ids).max() == 4
    order = np.argsort(ids, kind="stable")
    assert np.diff(order)[np.diff(ids[order]) == 0].min() > len(ids) / 10


def test_memory_stays_small_for_a_huge_output():
    assert ShardLayout.plan(np.array([1e9]), np.array([10**6]), False).buffer_bytes == 16 << 20
    assert ShardLayout.plan(np.array([5e12]), np.array([10**9]), False).buffer_bytes < 6e8


@pytest.mark.parametrize("damage", [lambda data: data[:-8], lambda data: data[:-512] + bytes(512), lambda data: b""])
def test_a_chunk_that_a_loss_of_power_damaged_is_made_again(sample, many_shards, tmp_path, monkeypatch, damage):
    with monkeypatch.context() as patch, pytest.raises(NameError):
        patch.delattr(shards, "gather")
        sample()
    chunk = min((tmp_path / "out").rglob("*.chunk"))
    chunk.write_bytes(damage(chunk.read_bytes()))
    assert sample()["files"] == sample("clean")["files"]
