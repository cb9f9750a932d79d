"""The corpus holds every item of two targets, with the best scores. None may reach a dataset unasked."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import quadmix
from benchmarks.studies.planted import write_planted
from quadmix.config.commands import RunConfig
from quadmix.config.saving import command_line, saved_values, to_yaml
from quadmix.errors import QuadmixError
from quadmix.io.storage import to_json
from quadmix.recipe.recipe import Recipe, load_recipe
from quadmix.recipe.targets import TargetRecord, target_records
from tests.valset.samples import write_bundle

SIZES = {"tokens": "6k", "proxy_tokens": "1k", "proxies": 2, "verdict_seeds": 3, "quick": True}
HERE = {"device": "cpu", "workers": 1}


def items(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    options = write_planted(tmp_path_factory.mktemp("planted"), documents=600)
    rows = pq.read_table(options["corpus"]).to_pylist()
    for name in ("target", "opposite"):
        for item in items(options["val_set"].with_stem(name)):
            text = f"{item['context']} {item['continuation']}"
            rows.append({"text": text, "domain": "useful", "noise": 2.0, "signal": 2.0, "planted": name})
    pq.write_table(pa.Table.from_pylist([{"planted": None} | row for row in rows]), options["corpus"])
    return options | SIZES | HERE | {"quality": ["signal"]}


@pytest.fixture(scope="module")
def run(options, tmp_path_factory):
    """It keeps the items, so only the recipe can tell later commands of them."""
    folder = tmp_path_factory.mktemp("runs") / "run"
    assert quadmix.run(output=folder, decontaminate=False, **options)["decontamination"]["checked"] is False
    return folder


@pytest.fixture
def sample(options, tmp_path):
    """Returns the manifest, and which targets' items a dataset of every document holds."""

    def everything(recipe, **more):
        recipe = replace(load_recipe(recipe), threshold=0, floor=1)
        result = quadmix.sample(options["corpus"], recipe=recipe, output=tmp_path / "out", workers=1, **more)
        return result, set(pq.read_table(result["path"])["planted"].to_pylist()) - {None}

    return everything


@pytest.fixture
def elsewhere(run, tmp_path):
    """The recipe alone, where its target and its tokenizer are now `target.jsonl` and `tokenizer.json`."""
    stored = json.loads((run / "recipe.json").read_text())
    for record in (stored["tokenizer"], *stored["targets"]):
        record["name"] = shutil.copy(record["name"], tmp_path)
    (tmp_path / "recipe.json").write_text(json.dumps(stored))
    return tmp_path / "recipe.json"


def test_sample_uses_the_target_and_the_tokenizer_of_the_run(run, options, sample):
    result, leaked = sample(run / "recipe.json")
    assert (leaked, result["contaminated"], result["tokenizer"]) == ({"opposite"}, 300, options["tokenizer"])
    assert result["decontamination"] == {"checked": True, "targets": [str(options["val_set"])]}


def test_a_val_set_is_added_and_the_manifests_recipe_keeps_both(run, options, sample, tmp_path):
    result, leaked = sample(run / "recipe.json", val_set=options["val_set"].with_stem("opposite"))
    (tmp_path / "again.json").write_text(json.dumps(result["recipe"]))
    assert leaked == sample(tmp_path / "again.json")[1] == set()


def test_opting_out_is_recorded_and_is_not_inherited(run, options, sample):
    result, leaked = sample(run / "recipe.json", decontaminate=False)
    assert (leaked, result["decontamination"]) == ({"target", "opposite"}, {"checked": False, "targets": []})
    assert Recipe.from_json(result["recipe"]).targets == load_recipe(run / "recipe.json").targets != ()
    with pytest.raises(QuadmixError, match="Give only one"):
        sample(run / "recipe.json", decontaminate=False, val_set=options["val_set"])


def test_a_lost_or_changed_target_is_refused_until_it_is_named_again(run, options, elsewhere, sample, tmp_path):
    moved = (tmp_path / "target.jsonl").rename(tmp_path / "moved.jsonl")
    for other in (None, options["val_set"].with_stem("opposite")):
        with pytest.raises(QuadmixError, match=r"(?s)target\.jsonl.*--val-set"):
            sample(elsewhere, val_set=other)
    (tmp_path / "target.jsonl").write_text("\n".join(moved.read_text().splitlines()[1:]))
    with pytest.raises(QuadmixError, match="has changed"):
        sample(elsewhere)
    result, leaked = sample(elsewhere, val_set=moved)
    assert (leaked, result["decontamination"]["targets"]) == ({"opposite"}, [str(moved)])

    shutil.copytree(run / "targets", tmp_path / "targets")  # as in a run's folder that was moved whole
    assert sample(elsewhere)[0]["contaminated"] == 300


def test_a_lost_or_changed_tokenizer_is_refused_and_a_given_one_wins(elsewhere, sample, tmp_path):
    spec = json.loads((tmp_path / "tokenizer.json").read_text())
    spec["model"]["merges"].pop()
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    with pytest.raises(QuadmixError, match=r"has changed.*--tokenizer"):
        sample(elsewhere)
    other = str((tmp_path / "tokenizer.json").rename(tmp_path / "other.json"))
    with pytest.raises(QuadmixError, match=r"(?s)not at hand.*--tokenizer"):
        sample(elsewhere)
    result, leaked = sample(elsewhere, tokenizer=other)
    assert (leaked, result["tokenizer"], result["recipe"]["tokenizer"]["name"]) == ({"opposite"}, other, other)


def test_a_moved_eval_bundle_is_named_again(run, sample, tmp_path, monkeypatch):
    monkeypatch.chdir(write_bundle(tmp_path / "eval_bundle").parent)
    (tmp_path / "core.json").write_text(json.dumps(sample(run / "recipe.json", val_set="core")[0]["recipe"]))
    bundle = (tmp_path / "eval_bundle").rename(tmp_path / "moved")
    with pytest.raises(QuadmixError, match="--eval-bundle"):
        sample(tmp_path / "core.json")
    assert "core" in sample(tmp_path / "core.json", eval_bundle=bundle)[0]["decontamination"]["targets"]


def test_a_chain_of_rescores_keeps_every_target_out_and_no_seen_item_is_clean(run, options, sample, tmp_path):
    first, opposite = options["val_set"], options["val_set"].with_stem("opposite")
    second = quadmix.rescore(run, tmp_path / "second", val_set=opposite, decontaminate=True, **HERE)
    assert second["decontamination"]["targets"] == [str(first), str(opposite)]
    assert not any(pq.read_table(second["dataset"])["planted"].to_pylist())

    # Items that the first search saw come back in other words, beside new ones.
    rows = [item | {"task": "c", "context": f"Say {item['context']}"} for item in items(first)]
    rows += [{"task": "c", "context": item["continuation"], "continuation": item["context"]} for item in items(first)]
    (tmp_path / "third.jsonl").write_text("\n".join(map(json.dumps, rows)))
    third = quadmix.rescore(tmp_path / "second", tmp_path / "third", val_set=tmp_path / "third.jsonl", **HERE)
    assert (
        third["search"]["proxies"].keys() == json.loads((run / "result.json").read_text())["search"]["proxies"].keys()
    )
    assert len(load_recipe(third["recipe"]).targets) == 3 and sample(third["recipe"])[1] == set()

    def clean_rows(folder):
        return {int(name.split("/")[1]) for name in json.loads((folder / "held_out_ids.json").read_text())}

    assert {row for row in clean_rows(tmp_path / "third") if row <= 300} < clean_rows(run)
    assert third["verdict"]["documents"] == len(clean_rows(tmp_path / "third")) > 30


def test_items_that_a_score_was_fitted_to_are_not_held_out_of_another_set(run, options, tmp_path):
    first, layout = options["val_set"], {"domain": "domain", "tokenizer": options["tokenizer"], "workers": 1}
    annotated = quadmix.annotate(options["corpus"], tmp_path / "annotated", val_set=first, statistics=False, **layout)
    rows = [item | {"task": "c", "context": f"Say {item['context']}"} for item in items(first)]
    (reworded := tmp_path / "reworded.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def held_out(val_set, quality):
        changes = {"corpus": annotated.path, "val_set": val_set, "quality": [quality]}
        return quadmix.run(output=tmp_path / "out", **options | changes), rows_in(tmp_path / "out")

    def rows_in(folder):
        return {name.split("/")[1] for name in json.loads((folder / "held_out_ids.json").read_text())}

    assert len(held_out(reworded, "signal")[1] - rows_in(run)) > 30  # its own split differs
    result, clean = held_out(reworded, "target_value")
    assert clean < rows_in(run) and result.verdict.documents == len(clean)
    assert held_out(first, "target_value")[1] == rows_in(run)


def test_no_secret_is_saved():
    url = "https://me:hunter2@huggingface.co/datasets/a/b?token=s3cret"
    settings = RunConfig.load({"corpus": url, "output": "out", "val_set": url})
    saved = [
        saved_values(settings),
        target_records(vars(settings)),
        command_line("run", settings),
        to_yaml("run", settings),
    ]
    assert b"hunter2" not in to_json(saved) and b"s3cret" not in to_json(saved)
    assert to_json(saved).count(b"huggingface.co/datasets/a/b") == 7


def test_openhermes_is_recorded_with_what_decides_its_sample():
    settings = RunConfig(val_set="OpenHermes", seed=3, num_samples_per_task=50, val_source="local")
    assert target_records(vars(settings)) == [TargetRecord("openhermes", source="local", seed=3, cap=50)]
