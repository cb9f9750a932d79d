"""`--dedup` from the commands, on a corpus in which one page occurs 60 times and has 10 near copies."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import quadmix
from quadmix.errors import QuadmixError
from quadmix.recipe.recipe import Recipe
from tests.corpus.samples import documents, save, sentence
from tests.terminal import printed

PAGE = sentence(np.random.default_rng(7), 80)
COLUMNS = {"domain": "source", "quality": {"score": "score"}}
EVERYTHING = Recipe(("books", "code", "web"), ("score",), 1, 0, 0, 0, 1, max_repeats=1, columns=COLUMNS)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("copies")
    for number in range(2):
        texts = [PAGE] * 30 + [f"{PAGE} {number}{n}" for n in range(5)]
        copies = [{"id": "page", "text": text, "source": "web", "score": 9.0} for text in texts]
        save(folder / f"{number}.parquet", documents(100, number) + copies)
    return folder


def texts(result):
    files = Path(result["path"]).glob("*.parquet")
    return Counter(text for file in files for text in pq.read_table(file)["text"].to_pylist())


@pytest.mark.parametrize("format", ["parquet", "nanochat"])
@pytest.mark.parametrize("repeats", [1, 3])
def test_no_text_is_written_more_often_than_max_repeats(sample, format, repeats):
    result = sample(recipe=replace(EVERYTHING, floor=3), format=format, max_repeats=repeats)
    whole = texts(sample("whole", recipe=EVERYTHING))
    assert set(texts(result).values()) == {repeats} and len(whole) == 211
    assert Counter("".join(texts(result))) == Counter("".join(whole))  # nanochat's rows are pieces of the same texts
    assert result.duplicates == {"mode": "exact", "left_out": 59}


@pytest.mark.parametrize(("mode", "written"), [("off", 270), ("near", 201)])
def test_the_recipe_repeats_the_mode_unless_the_option_is_given(sample, mode, written):
    first = sample(recipe=EVERYTHING, dedup=mode)
    assert first.documents == written and first.recipe["columns"]["dedup"] == mode
    assert texts(sample("again", recipe=first.recipe)) == texts(first)
    assert sample("again", recipe=first.recipe, dedup="exact").documents == 211


def test_an_unknown_mode_in_a_recipe_is_refused(sample):
    with pytest.raises(QuadmixError, match="Give one of exact, near, off"):
        sample(recipe=replace(EVERYTHING, columns=COLUMNS | {"dedup": "fuzzy"}))


@pytest.mark.parametrize("direction", ["", ":low"])
def test_the_number_of_copies_is_a_criterion(sample, direction):
    recipe = Recipe(EVERYTHING.domains, ("copies",), 1, 0, 0.3, 0, 0)
    first = sample(recipe=recipe, domain="source", quality=f"@copies{direction}", skip_bad_shards=True)
    assert (PAGE in texts(first)) == (not direction)
    assert texts(sample("again", recipe=first.recipe)) == texts(first)


def test_inspect_shows_both_rates(corpus):
    words = ["inspect", str(corpus), "--domain", "source", "--quality", "@copies", "--dedup", "near"]
    result = json.loads(printed([*words, "--json"]))
    web = result["duplicates"]["domains"]["web"]
    assert (web["exact"], web["near"]) == (59 / web["documents"], 10 / web["documents"])
    assert result["documents"] == 201 and result["scores"]["copies"]["percentiles"]["100"] == 70
    assert all(part in printed(words) for part in (f"{web['exact']:.1%}", f"{web['near']:.1%}", "@copies --dedup near"))


def test_a_run_reports_them_and_rescore_keeps_its_mode(corpus, tmp_path):
    target = save(tmp_path / "target.jsonl", [{"text": row["text"]} for row in documents(20, 9)])
    sizes = {"tokens": "2k", "quick": True, "proxies": 2, "proxy_tokens": "1k", "verdict_seeds": 3, "workers": 1}
    options = {"domain": "source", "quality": "@copies", "dedup": "near", "val_set": target, "device": "cpu"}
    result = quadmix.run(corpus, tmp_path / "run", **options, **sizes)
    page = " ".join(Path(result.report).read_text(encoding="utf-8").split())
    assert "nearly identical texts count as one document" in page and "left out 69 documents" in page
    assert f"<td>{result.duplicates.domains['web']['exact']:.1%}</td>" in page
    assert (
        quadmix.rescore(tmp_path / "run", tmp_path / "again", device="cpu", workers=1).duplicates == result.duplicates
    )
