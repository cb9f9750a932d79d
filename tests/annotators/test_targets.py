"""Whatever ranks by `target_similarity` keeps that target's items out, since they score highest."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

import quadmix
from quadmix.errors import QuadmixError
from tests.annotators.topics import documents, sentence
from tests.corpus.samples import save

RANDOM = np.random.default_rng(5)
ITEMS = [{"text": sentence(RANDOM, "space", 30)} for _ in range(40)]


@pytest.fixture
def annotated(tmp_path):
    save(tmp_path / "in.jsonl", documents(200) + ITEMS[:10])
    target = save(tmp_path / "target.jsonl", ITEMS)
    return quadmix.annotate(tmp_path / "in.jsonl", tmp_path / "A", domains=0, val_set=target, prefix="q_").path


def leaked(path):
    return len({row["text"] for row in ITEMS} & set(pq.read_table(path)["text"].to_pylist()))


def sample(corpus, tmp_path, **options):
    options = {"recipe": {"all": 1}, "quality": "q_target_similarity"} | options
    return quadmix.sample(corpus, tmp_path / "out", workers=1, **options)


def test_bare_shares_keep_the_scores_target_out(annotated, tmp_path):
    assert leaked(sample(annotated, tmp_path, decontaminate=False).path) == 10
    in_file = {"recipe": {"shares": {"all": 1}, "quality": "q_target_similarity"}, "quality": None}
    twice = quadmix.annotate(annotated, tmp_path / "B", domains=0, val_set=save(tmp_path / "b.jsonl", documents(9, 7)))
    for corpus, options in [(annotated, {}), (annotated, in_file), (twice.path, {})]:
        result = sample(corpus, tmp_path, **options)
        assert leaked(result.path) == 0 and result.recipe["targets"][0]["name"] == str(tmp_path / "target.jsonl")


def test_version_1_names_its_target_in_its_options(annotated, tmp_path):
    manifest = json.loads((file := tmp_path / "A" / "_manifest.json").read_text())
    file.write_text(json.dumps({key: value for key, value in manifest.items() if key != "targets"}))
    assert leaked(sample(annotated, tmp_path).path) == 0


def test_a_lost_target_is_refused_only_where_its_score_is_used(annotated, tmp_path):
    (tmp_path / "target.jsonl").unlink()
    with pytest.raises(QuadmixError, match=r"fitted to .*target\.jsonl"):
        sample(annotated, tmp_path)
    assert leaked(sample(annotated, tmp_path, quality="q_word_share").path) == 10
    assert leaked(sample(annotated, tmp_path, val_set=save(tmp_path / "moved" / "target.jsonl", ITEMS)).path) == 0


def test_a_run_for_another_target_keeps_both_out(annotated, tmp_path):
    other = save(tmp_path / "other.jsonl", documents(40, 7))
    sizes = {"tokens": "2k", "quick": True, "proxies": 2, "proxy_tokens": "1k", "verdict_seeds": 3, "workers": 1}
    options = {"quality": "q_target_similarity", "val_set": other, "device": "cpu"}
    result = quadmix.run(annotated, tmp_path / "run", **options, **sizes)
    assert set(result.decontamination["targets"]) == {str(other), str(tmp_path / "target.jsonl")}
    (tmp_path / "target.jsonl").unlink()  # the run keeps its text
    assert leaked(sample(annotated, tmp_path, recipe=tmp_path / "run", quality=None).path) == 0
