import json
import pickle
import shutil
from dataclasses import astuple, replace

import numpy as np
import pyarrow as pa
import pytest
from scipy import stats

import quadmix
from quadmix.base.hashing import uniform
from quadmix.corpus import scan
from quadmix.corpus.describe import describe_corpus
from quadmix.corpus.index import index_corpus
from quadmix.corpus.pool import build_pool, open_pool
from quadmix.corpus.spec import CorpusSpec
from quadmix.errors import QuadmixError
from quadmix.execution import LocalExecutor
from quadmix.io.storage import to_json
from quadmix.recipe.recipe import Recipe
from quadmix.selection.in_memory import Documents
from tests.corpus.samples import documents, domains, field, index_of, rows_of, save


@pytest.fixture
def corpus(tmp_path):
    for number in range(3):
        save(tmp_path / "corpus" / f"{number}.parquet", documents(100, number), row_group_size=10)
    return tmp_path / "corpus"


def test_overlapping_sources_and_spare_workers_read_each_document_once(corpus, tmp_path):
    (tmp_path / "link.parquet").symlink_to(corpus / "1.parquet")
    (corpus / "loop").symlink_to(corpus)
    index = index_of(
        [corpus, f"{corpus}/*.parquet", f"file://{corpus}/0.parquet", tmp_path / "link.parquet"], workers=8
    )
    assert [row["id"] for row in rows_of(index)] == [row["id"] for seed in range(3) for row in documents(100, seed)]


def test_what_is_not_a_shard_is_passed_over(corpus):
    for name in ("README.md", "shard_index.json", "_tmp/a.parquet", ".a.parquet", "out/a.parquet"):
        (corpus / name).parent.mkdir(exist_ok=True)
        (corpus / name).write_text("{}")
    assert len(describe_corpus(corpus, exclude=corpus / "out").shards) == 3
    with pytest.raises(QuadmixError, match="inside the output folder"):
        describe_corpus(corpus, exclude=corpus)
    with pytest.raises(QuadmixError, match="absent does not exist"):
        describe_corpus([corpus, corpus / "absent"])


def test_a_sample_of_shards_follows_the_seed_and_grows(corpus):
    def sample(count, seed):
        return describe_corpus(corpus, max_shards=count, seed=seed).shards

    assert {sample(1, seed) for seed in range(20)} == {(shard,) for shard in sample(9, 0)}
    assert all(set(sample(1, seed)) < set(sample(2, seed)) for seed in range(5))
    assert len(describe_corpus(corpus, quick=True).shards) == 3


def test_the_spec_survives_json_and_the_index_a_pickle(corpus):
    index = index_of(corpus, quality=["score:low"])
    saved = json.loads(to_json(index.spec))
    assert CorpusSpec.from_json(saved) == index.spec and saved == index.spec.to_json()
    assert rows_of(pickle.loads(pickle.dumps(index))) == rows_of(index)
    with pytest.raises(QuadmixError, match="newer"):
        CorpusSpec.from_json(saved | {"version": 99})


def test_low_scores_are_turned_around(corpus):
    high, low = index_of(corpus), index_of(corpus, quality=["score:low"])
    assert (field(low, "scores") == -field(high, "scores")).all()
    assert low.fingerprint != high.fingerprint


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl", ".csv"])
def test_a_score_that_is_all_null_in_the_first_shard_is_read_and_counted(tmp_path, suffix):
    save(tmp_path / f"a{suffix}", [row | {"score": None, "source": None} for row in documents(5)])
    save(tmp_path / f"b{suffix}", documents(7, 1))
    index = index_of(tmp_path)
    assert index.missing_scores.tolist() == [5]
    assert index.domains[0] == "(missing)" and index.domain_documents[0] == 5
    assert [row["score"] for row in rows_of(index)] == [None] * 5 + [row["score"] for row in documents(7, 1)]


def test_empty_texts_are_left_out_and_extreme_scores_kept(tmp_path):
    rows = [("a", "x", np.inf), ("", "only-empty", None), (None, "x", 1), ("b", " ", np.nan), ("c", "one", -1e300)]
    index = index_of(save(tmp_path / "a.jsonl", [{"text": t, "source": d, "score": s} for t, d, s in rows]))
    assert (index.empty_documents, index.missing_scores.tolist()) == (2, [1])
    assert domains(index) == ["x", "(missing)", "one"] and index.domains == ("(missing)", "one", "x")
    largest = np.finfo(np.float64).max
    np.testing.assert_array_equal(field(index, "scores")[:, 0], [largest, np.nan, -1e300])


def test_nested_columns_and_no_domain(tmp_path):
    rows = [{"page": {"body": "a b"}, "q": {"x.y": {"z": 0.5}}}, {"page": {"body": "c"}, "q": None}]
    index = index_of(save(tmp_path / "a.parquet", rows), text="page.body", domain=None, quality=["q.x.y.z"])
    assert (index.domains, index.domain_tokens.tolist(), index.missing_scores.tolist()) == (("all",), [3], [1])
    assert index.texts(next(index.read(0, np.array([1]), ["page.body"]))).to_pylist() == ["c"]


def test_scores_that_agree_to_nine_digits_stay_apart(tmp_path):
    rows = [row | {"score": 1 - number * 1e-12} for number, row in enumerate(documents(50))]
    assert field(index_of(save(tmp_path / "a.jsonl", rows)), "scores")[:, 0].tolist() == [row["score"] for row in rows]


def test_an_index_of_another_version_is_made_again(tmp_path, monkeypatch, tokenized):
    shard = save(tmp_path / "a.jsonl", documents(5))
    index_of(shard)
    index_of(shard)
    monkeypatch.setattr(scan, "VERSION", scan.VERSION + 1)
    index_of(shard)
    assert tokenized == [5, 5]


def test_keys_are_distinct_and_do_not_depend_on_the_folder_or_the_parts(corpus, tmp_path, request):
    shutil.copy(corpus / "0.parquet", corpus / "twin.parquet")
    save(corpus / "same.parquet", documents(1) * 50)
    keys = field(index_of(corpus), "key")
    assert len(set(keys)) == 450
    request.getfixturevalue("small_parts")
    moved = index_of(shutil.copytree(corpus, tmp_path / "elsewhere"), workers=3)
    assert len(moved.parts) > 5 and (field(moved, "key") == keys).all()


def test_draws_are_uniform_and_streams_independent():
    keys = np.arange(100_000, dtype=np.uint64)
    draws = [uniform(keys, 0, "a"), uniform(keys, 1, "a"), uniform(keys, 0, "b")]
    assert all(stats.kstest(draw, "uniform").pvalue > 1e-3 for draw in draws)
    assert np.abs(np.corrcoef(draws) - np.eye(3)).max() < 0.015


def test_only_new_or_changed_shards_are_indexed(corpus, tokenized):
    first = index_of(corpus)
    assert index_of(corpus).fingerprint == first.fingerprint and sum(tokenized) == 300
    save(corpus / "00.parquet", documents(11, 7))
    added = index_of(corpus)
    assert sum(tokenized) == 311 and set(field(first, "key")) < set(field(added, "key"))
    save(corpus / "1.parquet", documents(5, 8))
    changed = index_of(corpus)
    assert sum(tokenized) == 316 and changed.domain_documents.sum() == 216
    avoiding = index_of(corpus, avoid=["a text"])
    assert sum(tokenized) == 316
    others = [first, added, changed, avoiding, index_of(corpus, domain="id"), index_of(corpus, text="id")]
    assert len({index.fingerprint for index in others}) == len(others)
    with pytest.raises(QuadmixError, match=r"1\.parquet changed"):
        rows_of(first)


def test_another_tokenizer_is_indexed_afresh_and_its_large_ids_survive(corpus, tmp_path, tokenizer):
    spec = json.loads(tokenizer.path.read_text())
    vocabulary = spec["model"]["vocab"]
    vocabulary |= {token["content"]: token["id"] for token in spec["added_tokens"]}
    vocabulary |= {f"unused{number}": number for number in range(len(vocabulary), 70_000)}
    vocabulary["."], vocabulary["unused69999"] = 69_999, vocabulary["."]
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    usual, executor = index_of(corpus), LocalExecutor(1)
    index = index_corpus(usual.spec, executor, tokenizer=str(tmp_path / "tokenizer.json"))
    pool = build_pool(index, tmp_path / "pool", executor, start=0, stop=1, seed=0)
    assert index.fingerprint != usual.fingerprint and pool.tokens[pool.offsets[1] - 1] == 69_999


def test_pools_split_the_corpus_and_hold_its_tokens(corpus, tmp_path, tokenizer, small_parts):
    index, executor = index_of(corpus), LocalExecutor(2)
    texts = dict(zip(field(index, "key"), (row["text"] for row in rows_of(index)), strict=True))
    keys = []
    for start, stop in (0, 0.3), (0.3, 0.3), (0.3, 1):
        pool = build_pool(index, tmp_path / "pool", executor, start=start, stop=stop, seed=5)
        assert ((pool.draw >= start) & (pool.draw < stop)).all()
        assert abs(len(pool.table) - 300 * (stop - start)) < 30
        decoded = [tokenizer.decode(tokens).decode() for tokens in np.split(pool.tokens, pool.offsets[1:])[:-1]]
        assert decoded == [texts[key] for key in pool.table.key]
        keys += pool.table.key.tolist()
    assert sorted(keys) == sorted(texts)


def test_a_pool_is_reused_until_it_is_stale(corpus, tmp_path):
    def build(index, seed):
        pool = build_pool(index, tmp_path / "pool", LocalExecutor(1), start=0, stop=0.5, seed=seed)
        return pool.table.key.tolist()

    index = index_of(corpus)
    first = build(index, 0)
    assert build(replace(index, parts=()), 0) == first  # nothing was read
    assert build(index, 1) != first
    save(corpus / "0.parquet", documents(50, 9))
    assert build(index_of(corpus), 0) != first
    manifest = tmp_path / "pool" / "pool.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    with pytest.raises(QuadmixError, match="newer"):
        open_pool(tmp_path / "pool")


def test_outputs_inside_the_corpus_are_not_read_beside_their_original(tmp_path):
    original = save(tmp_path / "a.json", documents(30))
    quadmix.annotate(tmp_path, tmp_path / "annotated", domains=0)
    quadmix.sample(tmp_path, recipe=Recipe(("all",), (), 0, 0, 1, 0, 0), output=tmp_path / "dataset")
    assert describe_corpus(tmp_path).shards == (str(original),)
    original.unlink()
    assert describe_corpus(tmp_path).shards == (str(tmp_path / "annotated" / "part-00000.parquet"),)


def test_a_pool_s_saved_percentiles_are_those_of_its_table_and_go_with_it(corpus, tmp_path):
    for seed in 0, 1:
        pool = build_pool(index_of(corpus), tmp_path / "pool", LocalExecutor(1), start=0, stop=0.8, seed=seed)
        for chosen in pool.draw < 1, pool.draw < 0.3, pool.draw < 0.3:
            ours, plain = Documents.from_pool(pool, 7, chosen), Documents.from_table(pool.table, 7).take(chosen)
            assert all(map(np.array_equal, astuple(ours), astuple(plain)))
        files = list(pool.derived.glob("*.npy"))
        assert len(files) == 2
    files[0].write_bytes(b"")
    files[1].write_bytes(b"")
    assert np.array_equal(Documents.from_pool(pool, 7, chosen).percentiles, plain.percentiles)


def test_small_and_large_batches_give_the_same_tokens(tokenizer, monkeypatch):
    texts = pa.array(["", "<|endoftext|> e\u0301", *(row["text"] for row in documents(20))], pa.large_string())
    small = scan.tokenize(texts, tokenizer.name)
    monkeypatch.setattr(scan, "SMALL_BATCH", 0)
    assert all(map(np.array_equal, small, scan.tokenize(texts, tokenizer.name)))
