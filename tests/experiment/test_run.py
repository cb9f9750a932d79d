import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import quadmix
from benchmarks.studies.planted import write_planted
from quadmix.errors import QuadmixError
from quadmix.experiment.folder import RunFolder
from quadmix.recipe.recipe import load_recipe
from quadmix.tokenizer import load_tokenizer

SIZES = {"tokens": "24k", "proxy_tokens": "8k", "proxies": 8, "verdict_seeds": 4, "quick": True, "device": "cpu"}


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    return write_planted(tmp_path_factory.mktemp("planted")) | SIZES | {"max_regression": 10}


@pytest.fixture(scope="module")
def finished(options, tmp_path_factory):
    return quadmix.run(output=tmp_path_factory.mktemp("runs") / "run", **options)


def command_line(options, output, *more):
    words = [sys.executable, "-m", "quadmix", "run", str(options["corpus"]), "-o", str(output), "--quick", *more]
    for name, given in options.items():
        if name not in ("corpus", "quick"):
            for value in given if isinstance(given, list) else [given]:
                words += [f"--{name.replace('_', '-')}", str(value)]
    return words


def folder_of(result):
    return Path(result["recipe"]).parent


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("proxies/*/[!.]*")}


def test_the_search_finds_the_planted_domain_and_score(finished):
    assert finished["domains"]["useful"]["share_before"] < 0.3
    assert finished["domains"]["useful"]["share_after"] > 0.8
    recipe = load_recipe(finished["recipe"])
    assert recipe.weights[recipe.domains.index("useful"), recipe.criteria.index("signal")] > 0.7
    assert np.mean(pq.read_table(finished["dataset"])["signal"]) > 0.7
    arms = finished["verdict"]["arms"]
    assert list(arms) == ["recommended", "best_measured", "random", "equal_shares", "top_noise", "top_signal"]
    assert finished["verdict"]["beats_baselines"] and finished["verdict"]["unseen_share"] == 1
    assert arms["recommended"]["loss"] < arms["top_signal"]["loss"] < arms["random"]["loss"]


def test_the_dataset_meets_the_budget_and_its_recipe_reproduces_it(finished, options, tmp_path):
    table = pq.read_table(finished["dataset"])
    recount = len(load_tokenizer(options["tokenizer"]).encode(table["text"].to_pylist())[0])
    assert recount == finished["tokens"] == pytest.approx(24_000, rel=0.01)
    quadmix.sample(options["corpus"], recipe=finished["recipe"], output=tmp_path / "again")
    assert pq.read_table(tmp_path / "again").equals(table)


def test_noise_is_measured_per_task_and_strategy(finished):
    figures = finished["search"]["signal_and_noise"]
    assert list(figures) == ["continuation", "whole"]
    for strategy in figures.values():
        assert set(strategy["tasks"]) == {"a", "b"}
        assert strategy["ratio"] == pytest.approx(strategy["spread"] / strategy["noise"])
        assert strategy["ratio"] > 2
    assert finished["search"]["cross_validation"]["spearman"] > 0.7


def test_a_saved_proxy_scores_as_the_verdict_says(finished, options):
    arm, folder = finished["verdict"]["arms"]["random"], folder_of(finished)
    held_out = json.loads(Path(finished["held_out_ids"]).read_text())
    assert len(held_out) == finished["verdict"]["documents"] == 300 - finished["val_set"]["search_documents"]
    # The last seed is scored on the held-out items alone, and only the first keeps its checkpoint.
    (losses,) = (folder / "proxies" / arm["proxies"][-1]).glob("losses-*.npy")
    valset = folder / "valsets" / f"{losses.stem.removeprefix('losses-')}.valset"
    scored = quadmix.score(folder / "proxies" / arm["proxies"][0], val_set=valset)
    assert scored["val_loss"] == pytest.approx(arm["seeds"][0], abs=1e-4)


def test_a_killed_run_resumes_to_the_same_result_on_any_number_of_workers(finished, options, tmp_path):
    line = command_line(options, tmp_path, "--json")
    with subprocess.Popen(line, stderr=subprocess.DEVNULL, start_new_session=True) as process:
        deadline = time.monotonic() + 300
        while len(list(tmp_path.glob("proxies/*/losses-*"))) < 6:
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.02)
        os.killpg(process.pid, signal.SIGKILL)
    assert not (tmp_path / "result.json").exists()
    kept = {path: stamp for path, stamp in stamps(tmp_path).items() if (path.parent / "config.json").exists()}

    result = json.loads(subprocess.run([*line, "--workers", "1"], capture_output=True, check=True).stdout)
    assert kept.items() <= stamps(tmp_path).items()
    assert (result["verdict"], result["search"]) == (finished["verdict"], finished["search"])
    assert pq.read_table(result["dataset"]).equals(pq.read_table(finished["dataset"]))

    before, shown = stamps(tmp_path), subprocess.run(command_line(options, tmp_path), capture_output=True, text=True)
    assert shown.stdout.startswith(result["verdict"]["summary"]) and "other_a" in shown.stdout
    assert stamps(tmp_path) == before


def test_the_papers_method_in_a_reused_folder_takes_nothing_stale(finished, options, tmp_path):
    shutil.copytree(folder_of(finished), tmp_path / "run")
    changes = {"method": "paper", "tokens": "12k", "proxy_tokens": "2k", "proxies": 3, "verdict_seeds": 3}
    changes["max_regression"] = None
    result = quadmix.run(output=tmp_path / "run", **options | changes)
    assert result["tokens"] == pytest.approx(12_000, rel=0.01)
    assert pq.read_table(result["dataset"]).num_rows == result["documents"]
    assert len(result["search"]["proxies"]) == 3
    assert not result["search"]["proxies"].keys() & finished["search"]["proxies"].keys()


def test_rescore_follows_a_new_target_within_limits(finished, options, tmp_path):
    before = stamps(folder_of(finished))
    opposite = options["val_set"].with_name("opposite.jsonl")
    limits = {"min_share": ["useful=10%"], "max_share": ["other_a=0.2"], "objective": "tasks", "verdict_seeds": 3}
    result = quadmix.rescore(folder_of(finished), tmp_path, val_set=opposite, **limits)
    assert result["search"]["proxies"].keys() == finished["search"]["proxies"].keys()
    assert stamps(folder_of(finished)) == before
    assert 0.09 < result["domains"]["useful"]["share_after"] < 0.15
    assert result["domains"]["other_a"]["share_after"] < 0.21
    page = Path(result["report"]).read_text(encoding="utf-8")
    assert page.index("quadmix run ") < page.index("--min-share useful=10%") and "kept clear of that target" in page


def test_a_dry_run_estimates_and_writes_nothing(options, tmp_path):
    line = command_line(options | {"verdict_proxy": "small"}, tmp_path / "run", "--dry-run")
    shown = subprocess.run(line, capture_output=True, text=True, check=True).stdout
    assert "24k of" in shown and "small proxies on 4 seeds" in shown
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokens": "50M"}, "largest budget that fits"),
        ({"tokens": "lots"}, "not a size"),
        ({"proxy_tokens": "1M"}, "more than the budget"),
        ({"quality": ["absent"]}, "corpus.parquet.*absent"),
        ({"corpus": "nowhere.parquet"}, "nowhere.parquet"),
        ({"val_set": "nowhere.jsonl"}, "nowhere.jsonl"),
        ({"task_weight": ["c=2"]}, "'c', which is not known"),
        ({"task_weight": ["0"]}, "weight above 0"),
        ({"min_share": ["usefull=0.2"]}, "usefull"),
        ({"max_share": ["0.1"]}, "under 100%"),
        ({"method": "paper", "min_share": ["0.1"], "max_regression": None}, "--method guided"),
        ({"method": "paper", "max_regression": 0.1}, "--method guided"),
        ({"num_samples_per_task": 1}, "too few"),
        ({"proxies": 1}, ">= 2"),
        ({"proxy": "huge"}, "not a choice for --proxy"),
        ({"format": "xml"}, "xml"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(options, tmp_path, change, message):
    with pytest.raises(QuadmixError, match=message):
        quadmix.run(output=tmp_path / "run", **options | change)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["notes.txt", "run.json"])
def test_a_folder_of_other_files_is_left_alone(options, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(QuadmixError, match=r"not empty|not written by quadmix"):
        quadmix.run(output=tmp_path, **options)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "{}")]


def test_a_second_command_on_one_folder_is_refused(options, tmp_path):
    with RunFolder(tmp_path).claim({}), pytest.raises(QuadmixError, match="Another command"):
        quadmix.run(output=tmp_path, **options)
