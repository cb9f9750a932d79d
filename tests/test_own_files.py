"""Output folders that hold other things too. `version1/out` is a fit and an export from before there were records."""

import shutil
from pathlib import Path

import pytest

import quadmix
from benchmarks.studies.planted import write_planted
from quadmix.corpus.outputs import without_records
from quadmix.errors import QuadmixError
from quadmix.experiment.folder import RunFolder
from quadmix.io.output import RECORD, Output, read_outputs
from quadmix.io.storage import read_json, write_json
from quadmix.mixtures.folder import write_fit


def test_an_edited_card_is_kept(tmp_path):
    options = write_planted(tmp_path, documents=50)
    settings = {"output_dir": tmp_path / "out", "format": "parquet", "tokenizer": options["tokenizer"]}
    card = Path(quadmix.build_valset(options["val_set"], **settings)["card"])
    assert quadmix.build_valset(options["val_set"], num_samples_per_task=9, **settings)["card"] == str(card)
    card.write_bytes(edited := card.read_bytes().replace(b"---\n", b"---\nlicense: mit\n", 1))
    assert quadmix.build_valset(options["val_set"], **settings)["card"].endswith("target.README.md")
    assert card.read_bytes() == edited


@pytest.mark.parametrize("stop", range(8))
def test_a_stopped_fit_shows_no_result_beside_other_tables_and_gives_way_to_the_next(tmp_path, monkeypatch, stop):
    def write(number):
        write_fit(tmp_path, {"best": number}, dict.fromkeys(["mixture.csv", "cross_validation.csv"], b"%d" % number))

    def failing(path, target):
        if next(renames) == stop:
            raise KeyboardInterrupt
        return rename(path, target)

    write(1)
    rename, renames = Path.replace, iter(range(99))
    monkeypatch.setattr(Path, "replace", failing)
    with pytest.raises(KeyboardInterrupt):
        write(2)
    if (tmp_path / "fit.json").exists():
        assert read_json(tmp_path / "fit.json")["best"] == 1
        assert [path.read_text() for path in tmp_path.glob("*.csv")] == ["1", "1"]
    write(3)
    assert [path.read_text() for path in tmp_path.glob("*.csv")] == ["3", "3"]


def test_a_fit_and_an_export_without_a_record_are_known_and_replaced(tmp_path):
    home = shutil.copytree(Path(__file__).with_name("version1"), tmp_path / "old")
    out, mine = home / "out", str(home / "out" / "mine.parquet")
    before = sorted(out.iterdir())
    assert without_records([*map(str, before), mine]) == [mine]
    quadmix.build_valset(home / "my_set.jsonl", output_dir=out, format=["valset", "pt", "parquet"], block_size=32)
    (out / "mixture.csv").write_text("edited")
    with pytest.raises(QuadmixError, match=r"mixture\.csv"):
        quadmix.fit(home / "shares.csv", home / "losses.csv", output=out)
    (out / "mixture.csv").unlink()
    quadmix.fit(home / "shares.csv", home / "losses.csv", output=out)
    assert sorted(out.glob("[!.]*")) == before and "block size is 32" in (out / "README.md").read_text("utf-8")


def test_a_run_without_a_record_is_resumed_unless_its_recipe_is_edited(tmp_path):
    run = RunFolder(shutil.copytree(Path(__file__).parent / "experiment/version1/run", tmp_path / "run"))
    assert read_outputs(run.path)["run"].files.keys() == {path.name for path in run.path.glob("*.json")}
    with run.claim({}):
        run.write_editable("held_out_ids.json", [])
    write_json(run.path / "recipe.json", read_json(run.path / "recipe.json") | {"max_repeats": 2})
    with pytest.raises(QuadmixError, match=r"recipe\.json"):
        run.check()


def test_a_runs_config_is_replaced_only_if_no_edit_is_lost(tmp_path):
    run, config = RunFolder(tmp_path), tmp_path / "config.yaml"
    with run.claim({}):
        for seed in (1, 2):
            run.write_config(f"# quadmix run\nseed: {seed}\n")
        config.write_text(config.read_text().replace("2", "3"))
        with pytest.raises(QuadmixError, match=r"config\.yaml"):
            run.check(tmp_path / "other.yaml")
        run.write_config("# quadmix run\nseed: 3\nquick: true\n", config)
        assert "quick" in config.read_text()
        config.write_text("seed: 4  # mine")
        for given in (None, config):
            run.write_config("# quadmix run\nseed: 4\n", given)
        assert config.read_text() == "seed: 4  # mine" and (tmp_path / "quadmix-config.yaml").exists()


def test_a_record_claims_nothing_outside_its_folder_and_a_newer_one_is_refused(tmp_path):
    (tmp_path / "empty").touch()
    files = {"../empty": [], str(tmp_path / "empty"): []}
    write_json(tmp_path / "out" / RECORD, {"version": 1, "outputs": {"fit": {"files": files}}})
    assert not Output(tmp_path / "out", "fit").files()
    write_json(tmp_path / "out" / RECORD, {"version": 2})
    with pytest.raises(QuadmixError, match="newer quadmix"):
        write_fit(tmp_path / "out", {}, {})
