import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.selection import paper_recipe
from quadmix.errors import QuadmixError
from quadmix.recipe.recipe import Recipe, load_recipe


def ids(result):
    return pq.read_table(result["path"])["id"].to_pylist()


def test_the_command_prints_json_and_never_imports_pytorch(corpus, recipe, tmp_path):
    line = [sys.executable, "-X", "importtime", "-m", "quadmix", "sample", corpus, "--recipe", recipe]
    finished = subprocess.run([*line, "--tokens", "50k", "-o", tmp_path, "--json"], capture_output=True, check=True)
    result = json.loads(finished.stdout)
    assert (result["documents"], result["tokens"]) == (len(ids(result)), pytest.approx(50_000, rel=0.01))
    assert b" torch\n" not in finished.stderr


def test_the_fitted_recipe_reproduces_the_dataset_with_no_options(sample, recipe):
    bare = replace(load_recipe(recipe), criteria=("edu", "meta.ppl"), columns={})
    first = sample("first", recipe=bare, domain="source", quality=["edu", "meta.ppl:low"], tokens="40k")
    assert ids(sample("again", recipe=Recipe.from_json(first["recipe"]))) == ids(first)


def test_a_low_criterion_keeps_the_lowest_values(sample, recipe, documents):
    best_tenth = replace(load_recipe(recipe), weights=[0, 1], threshold=0.1, boost=0, floor=0)
    assert max(row["ppl"] for row in documents["meta"].take(ids(sample(recipe=best_tenth))).to_pylist()) < 0.2


def test_the_other_direction_is_refused(sample, recipe):
    for quality in (["edu:low", "meta.ppl:low"], ["EDU:low", "meta.ppl:low"]):
        with pytest.raises(QuadmixError, match="made with --quality edu, and the other direction"):
            sample(quality=quality)


def test_a_misspelt_criterion_in_the_columns_is_refused(sample, recipe):
    with pytest.raises(QuadmixError, match=r"'pll'. Did you mean 'ppl'"):
        sample(recipe=replace(load_recipe(recipe), columns={"domain": "source", "quality": {"pll": "meta.ppl:low"}}))


@pytest.mark.parametrize("tokens", [None, "30k", "500k"])
def test_domains_that_the_recipe_lacks_are_refused_or_keep_their_share(sample, tokens):
    options = {"recipe": Recipe(("books",), ("edu",), 1, 20, 0.3, 1, 0.05), "domain": "source", "tokens": tokens}
    with pytest.raises(QuadmixError, match=r"[89]\d\.\d% of its tokens: 'code', 'web'"):
        sample(**options)
    result = sample(other_domains="random", **options)
    rates = [counts["tokens_after"] / counts["tokens_before"] for counts in result["domains"].values()]
    assert rates == pytest.approx([np.mean(rates)] * 3, rel=0.08)
    assert result["tokens"] == pytest.approx(result["budget"] or result["tokens"], rel=0.01)
    assert max(ids(sample(other_domains="drop", **options | {"tokens": None}))) < 300


def test_a_recipe_without_targets_says_that_nothing_was_checked(sample):
    assert sample()["decontamination"] == {"checked": False, "targets": []}


def test_the_references_file_applies_to_its_own_shards(sample, tmp_path):
    scores = {f"qs_{name}": np.arange(8.0) for name in ("dclm", "english", "eai_general_math", "eai_open_web_math")}
    table = {"id": range(8), "text": ["a b"] * 8, "domain": [3, 19] * 4, "qs_fineweb_edu_approx": -np.arange(8.0)}
    pq.write_table(pa.table(table | scores), tmp_path / "preprocessed_00000.parquet")
    curve = {"lambda": 0, "eta": 0, "epsilon": 0}
    stored = {
        "quality_weights": {"History": {"fineweb_edu": 1, "dclm": 0}, "Religion": {"fineweb_edu": 0, "dclm": 1}},
        "sampling_params": {"Religion": curve | {"omega": 0.5}, "History": curve | {"omega": 0.25}},
    }
    (tmp_path / "optimal_parameters.json").write_text(json.dumps(stored))
    options = {"corpus": tmp_path / "preprocessed_00000.parquet", "preset": "quadmix-preprocessed", "dedup": "off"}
    assert sorted(ids(sample(recipe=tmp_path / "optimal_parameters.json", **options))) == [1, 4, 6]


def test_a_domain_of_one_document_is_kept_or_named(sample, tmp_path, caplog):
    pq.write_table(
        pa.table({"id": range(11), "text": ["a b"] * 11, "d": ["lone"] + ["many"] * 10}), tmp_path / "c.parquet"
    )
    options = {"corpus": tmp_path / "c.parquet", "domain": "d", "dedup": "off"}
    assert 0 not in ids(sample(recipe=Recipe(("lone", "many", "none"), (), 0, 0, 0.5, 0, 0), **options))
    assert "No document was selected from these domains: 'lone'" in caplog.text
    assert "no documents in these domains of the recipe: 'none'" in caplog.text
    assert 0 in ids(sample(recipe=Recipe(("lone", "many"), (), 0, 0, 1, 0, 0), **options))


def test_a_budget_of_fifty_corpora_is_refused_and_the_largest_is_met(sample, tmp_path):
    size = sum(counts["tokens_before"] for counts in sample("first")["domains"].values())
    with pytest.raises(QuadmixError, match=f"largest budget that fits is {4 * size:,}"):
        sample(tokens=50 * size)
    assert not (tmp_path / "out").exists()
    assert sample(tokens=4 * size)["documents"] == 4 * 3000


def test_a_budget_that_whole_documents_cannot_meet_is_no_silent_miss(sample, tmp_path, caplog):
    pq.write_table(pa.table({"text": ["a b c d"] * 5}), tmp_path / "c.parquet")
    sample(corpus=tmp_path / "c.parquet", recipe=Recipe(("all",), (), 0, 0, 1, 0, 0), tokens=10)
    assert "20.0% off the budget" in caplog.text


def test_an_empty_selection_is_refused(sample, recipe):
    with pytest.raises(QuadmixError, match="selects no document"):
        sample(recipe=replace(load_recipe(recipe), threshold=0, floor=0))


def test_a_missing_criterion_is_refused(sample):
    with pytest.raises(QuadmixError, match="weighs 'ppl'"):
        sample(quality=["edu"])


def test_an_output_inside_the_corpus_is_not_read_back(sample, corpus, tmp_path):
    copy = shutil.copytree(corpus, tmp_path / "corpus")
    assert sample("corpus/out", corpus=copy) == sample("corpus/out", corpus=copy)


def test_overlapping_documents_are_left_out_and_listed_and_the_budget_is_met(sample, documents, tmp_path):
    texts = documents["text"].to_pylist()
    leaked = sorted({n for n in ids(sample("dirty", tokens="60k")) if len(texts[n]) > 300})[:40]
    (tmp_path / "target.jsonl").write_text("".join(json.dumps({"text": texts[n]}) + "\n" for n in leaked))
    result = sample(tokens="60k", val_set=tmp_path / "target.jsonl")
    listed = [int(entry["id"]) for entry in json.loads((tmp_path / "out" / "_contaminated.json").read_text())]
    assert (listed, result["contaminated"]) == (leaked, 40)
    assert not set(leaked) & set(ids(result))
    assert result["tokens"] == pytest.approx(60_000, rel=0.01)


def test_the_real_corpus_recounts_within_one_percent_on_any_seed(sample, shared_data, tokenizer):
    corpus, criteria = shared_data / "corpus", ("stopword_share", "compression_ratio", "dialogue_share")
    domains = tuple(pq.read_table(corpus, columns=["source"])["source"].unique().to_pylist())
    for seed in range(6):
        recipe = paper_recipe(domains, criteria, seed)
        recipe = replace(recipe, floor=recipe.threshold, threshold=0, scale_floor=True) if seed % 2 else recipe
        result = sample(corpus=corpus, domain="source", recipe=recipe, tokens="1.2M", seed=seed)
        tokens, _ = tokenizer.encode(pq.read_table(result["path"])["text"].to_pylist())
        assert len(tokens) == result["tokens"] == pytest.approx(1_200_000, rel=0.01)
