"""`version1/` is a finished run of made-up text, written in /example. Its pools and weights are left out for size."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import quadmix
from quadmix.errors import QuadmixError


@pytest.fixture
def run(tmp_path):
    home = shutil.copytree(Path(__file__).with_name("version1"), tmp_path / "example")
    description = home / "run" / "run.json"
    description.write_text(description.read_text().replace("/example", home.as_posix()))
    return home / "run"


def test_its_report_is_written_again(run):
    result = quadmix.report(run)
    assert result["verdict"] == json.loads((run / "result.json").read_text())["verdict"]
    assert f"{result['verdict']['arms']['random']['loss']:.3f}" in Path(result["report"]).read_text(encoding="utf-8")


def test_its_recipe_selects_the_same_documents(run, tmp_path):
    options = {"tokens": "2k", "tokenizer": str(run.parent / "tokenizer.json"), "output": tmp_path / "again"}
    again = quadmix.sample(run.parent / "corpus.parquet", recipe=run / "recipe.json", **options)
    texts = (pq.read_table(folder)["text"].to_pylist() for folder in (again["path"], run / "dataset"))
    assert sorted(next(texts)) == sorted(next(texts))


def test_it_is_rescored_from_its_saved_losses(run, tmp_path):
    before = json.loads((run / "result.json").read_text())["search"]["proxies"]
    after = quadmix.rescore(run, tmp_path / "again", device="cpu", workers=1)["search"]["proxies"]
    assert {key: proxy["loss"] for key, proxy in after.items()} == pytest.approx(
        {key: proxy["loss"] for key, proxy in before.items()}, abs=1e-9
    )
    assert not any((tmp_path / "again" / "proxies" / key / "model.safetensors").exists() for key in after)


def test_a_newer_version_is_refused(run):
    (run / "result.json").write_text(json.dumps({"quadmix_run": 2}))
    with pytest.raises(QuadmixError, match="newer quadmix"):
        quadmix.report(run)
