import json
import logging

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import quadmix
from quadmix.errors import QuadmixError

SHARES = {"books": 0.4, "web": 0.6}


def shares_in(result):
    return {name: row.tokens_after / result.tokens for name, row in result.domains.items() if row.tokens_after}


def test_without_a_budget_the_scarcest_domain_is_taken_once(sample, caplog):
    with caplog.at_level(logging.INFO, "quadmix"):
        result = sample(recipe=SHARES, domain="source")
    ids = pq.read_table(result.path)["id"].to_pylist()
    assert shares_in(result) == pytest.approx(SHARES, abs=0.002)
    assert len(set(ids)) == len(ids)
    assert set(ids) >= set(range(300))
    assert f"Taking {result.budget:,} tokens" in caplog.text
    assert sample("again", recipe=result.recipe).files == result.files


def test_a_series_and_a_datasets_manifest_are_recipes(sample):
    first = sample(recipe=pd.Series(SHARES), domain="source")
    assert shares_in(first) == pytest.approx(SHARES, abs=0.002)
    for recipe in (first, first.path, f"{first.path}/_manifest.json"):
        assert sample("again", recipe=recipe).files == first.files


@pytest.mark.parametrize("in_file", [False, True])
def test_criteria_take_each_domains_best(sample, in_file):
    recipe = {"shares": SHARES, "quality": "meta.ppl:low" if in_file else "edu"}
    result = sample(recipe=recipe, domain="source", quality=None if in_file else "meta.ppl:low", tokens="10k")
    assert shares_in(result) == pytest.approx(SHARES, abs=0.002)
    assert np.quantile([meta["ppl"] for meta in pq.read_table(result.path)["meta"].to_pylist()], 0.95) < 0.2


def test_what_cannot_be_supplied_is_refused_before_anything_is_written(sample, tmp_path):
    with pytest.raises(QuadmixError, match=r"'books' has.*largest budget that fits is") as refusal:
        sample(recipe=SHARES, domain="source", tokens="1B", max_repeats=2)
    with pytest.raises(QuadmixError, match="no documents in 'math'"):
        sample(recipe={"math": 50, "web": 50}, domain="source")
    with pytest.raises(QuadmixError, match="nothing for --other-domains"):
        sample(recipe=SHARES, domain="source", other_domains="random")
    assert not (tmp_path / "out").exists()
    largest = int(str(refusal.value).split("fits is ")[1].split(".")[0].replace(",", ""))
    result = sample(recipe=SHARES, domain="source", tokens=largest, max_repeats=2)
    assert np.bincount(pq.read_table(result.path)["id"])[:300].tolist() == [2] * 300


def test_a_share_that_whole_documents_cannot_meet_is_reported(sample, caplog):
    sample(recipe={"books": 0.02, "web": 0.98}, domain="source", tokens=100)
    assert "'books' has 0.0% of the tokens, not 2.0%" in caplog.text


def test_every_output_of_fit_is_a_recipe(sample, tmp_path):
    shares = np.random.default_rng(0).dirichlet([1, 1, 1], 30)
    losses = 3 + ((shares - [0.2, 0.3, 0.5]) ** 2).sum(axis=1, keepdims=True)
    for name, header, rows in [("mixtures", "run,books,code,web", shares), ("losses", "run,loss", losses)]:
        np.savetxt(tmp_path / f"{name}.csv", np.c_[:30, rows], "%g", ",", header=header, comments="")
    folder = tmp_path / "fit"
    fitted = quadmix.fit(tmp_path / "mixtures.csv", tmp_path / "losses.csv", output=folder)
    stored = json.loads((folder / "fit.json").read_text())
    for recipe in (fitted, stored, folder, folder / "fit.json", folder / "mixture.csv"):
        result = sample(recipe=recipe, domain="source", tokens="50k", format="weights")
        assert shares_in(result) == pytest.approx(fitted.mixture, abs=0.002)
