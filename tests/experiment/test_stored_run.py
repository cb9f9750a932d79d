"""`version1/` and `version2/` are finished runs of one made-up corpus, written in /example, less pools and weights."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import quadmix
from quadmix.config.commands import RunConfig
from quadmix.errors import QuadmixError
from quadmix.experiment.earlier import EarlierRun
from quadmix.experiment.folder import RunFolder
from quadmix.recipe.recipe import load_recipe

each_version = pytest.mark.parametrize("run", [1, 2], indirect=True)


@pytest.fixture
def run(tmp_path, request):
    home, version = tmp_path / "example", getattr(request, "param", 1)
    shutil.copytree(Path(__file__).with_name("version1"), home, ignore=shutil.ignore_patterns("run"))
    shutil.copytree(Path(__file__).with_name(f"version{version}") / "run", home / "run")
    for file in (home / "run" / name for name in ("run.json", "recipe.json", "report.json")[: 3 if version > 1 else 1]):
        file.write_text(file.read_text().replace("/example", home.as_posix()))
    return home / "run"


@each_version
def test_its_report_is_written_again(run):
    result = quadmix.report(run)
    assert result["verdict"] == json.loads((run / "result.json").read_text())["verdict"]
    assert f"{result['verdict']['arms']['random']['loss']:.3f}" in Path(result["report"]).read_text(encoding="utf-8")


@each_version
def test_its_recipe_selects_the_same_documents_with_its_target_and_tokenizer(run, tmp_path):
    again = quadmix.sample(
        run.parent / "corpus.parquet", recipe=run / "recipe.json", tokens="2k", output=tmp_path / "a"
    )
    texts = (pq.read_table(folder)["text"].to_pylist() for folder in (again["path"], run / "dataset"))
    assert sorted(next(texts)) == sorted(next(texts))
    assert again["tokenizer"] == str(run.parent / "tokenizer.json")
    assert again["decontamination"] == {"checked": True, "targets": [str(run.parent / "target.jsonl")]}


def test_its_moved_target_is_asked_for_and_its_dataset_is_replaced(run, tmp_path):
    target = (run.parent / "target.jsonl").rename(tmp_path / "target.jsonl")
    options = {"recipe": run / "recipe.json", "output": run / "dataset", "workers": 1}
    with pytest.raises(QuadmixError, match="name a copy with --val-set"):
        quadmix.sample(run.parent / "corpus.parquet", **options)
    again = quadmix.sample(run.parent / "corpus.parquet", val_set=target, **options)
    assert (again["version"], again["decontamination"]["targets"]) == (2, [str(target)])


def test_a_rescored_runs_recipe_has_the_first_target_too(run):
    report = json.loads((run / "report.json").read_text())
    report["commands"] = [
        "cd '/my work' &&\nquadmix run corpus \\\n  --eval-bundle bundle \\\n  --output a",
        "cd /other &&\nquadmix rescore a \\\n  --val-set 'a b.jsonl' \\\n  --output b",
        "cd /other &&\nquadmix rescore b \\\n  --val-set target.jsonl \\\n  --output run",
    ]
    (run / "report.json").write_text(json.dumps(report))
    assert [(target.name, target.eval_bundle) for target in load_recipe(run / "recipe.json").targets] == [
        ("core", str(Path("/my work/bundle").absolute())),
        (str(Path("/other/a b.jsonl").absolute()), None),
        (str(run.parent / "target.jsonl"), None),
    ]


@each_version
def test_it_is_rescored_from_its_saved_losses(run, tmp_path):
    before = json.loads((run / "result.json").read_text())["search"]["proxies"]
    mode = json.loads((run / "run.json").read_text())["settings"].get("dedup", "off")
    result = quadmix.rescore(run, tmp_path / "again", device="cpu", workers=1)
    after = result["search"]["proxies"]
    assert result.duplicates.mode == mode and result.quadmix_run == 3
    assert mode != "off" or "by the recipe" in Path(result.report).read_text(encoding="utf-8")
    assert {key: proxy["loss"] for key, proxy in after.items()} == pytest.approx(
        {key: proxy["loss"] for key, proxy in before.items()}, abs=1e-9
    )
    assert not any((tmp_path / "again" / "proxies" / key / "model.safetensors").exists() for key in after)


def test_a_newer_version_is_refused(run):
    (run / "result.json").write_text(json.dumps({"quadmix_run": 4}))
    with pytest.raises(QuadmixError, match="newer quadmix"):
        quadmix.report(run)


def test_its_rescore_keeps_the_old_span_on_the_same_target_only(run):
    earlier, target = EarlierRun.read(RunFolder(run)), run.parent / "target.jsonl"
    assert earlier.with_its_spans(RunConfig(val_set=target)).strategy == "continuation"
    assert earlier.with_its_spans(RunConfig(val_set=target, strategy="whole")).strategy == "whole"
    assert earlier.with_its_spans(RunConfig(val_set=run.parent / "other.jsonl")).strategy is None
