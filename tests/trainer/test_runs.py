"""Whole runs with a stand-in for the trainer. Its jobs run in this process, except where workers are the point."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest

import quadmix
from quadmix.config.commands import RunConfig
from quadmix.errors import QuadmixError
from quadmix.execution.local import LocalExecutor
from quadmix.experiment import engine as engines
from quadmix.search import guided
from quadmix.trainer.command import TrainerCommand
from tests.terminal import printed

STAND_IN = Path(__file__).with_name("stand_in.py")


@pytest.fixture(scope="module")
def options(planted, tmp_path_factory):
    script = shutil.copy(STAND_IN, folder := tmp_path_factory.mktemp("trainer"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalExecutor, "map_models", lambda _, work, jobs, __: map(work, jobs))
        patch.setattr(guided, "_AVERAGED", 3)
        patch.setattr(os, "fsync", lambda _: None)
        patch.setenv("CALLS", str(folder))
        yield planted | {"format": "jsonl", "trainer": [sys.executable, "-S", script, "--api-key", "hunter2"]}


def calls():
    """Those since the last look."""
    (path := Path(os.environ["CALLS"], "calls.jsonl")).touch()
    lines = path.read_text().splitlines()
    path.unlink()
    return list(map(json.loads, lines))


@pytest.fixture(scope="module")
def finished(options, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "a run; $(false)"
    return folder, quadmix.run(output=folder, **options), calls()


def test_a_run_ends_in_a_verdict_and_leaves_no_data_or_secret(options, finished):
    folder, result, made = finished
    assert result.verdict.arms["recommended"].loss < result.verdict.arms["random"].loss
    assert result.verdict.covers_items and "only each task's mean" not in result.verdict.summary
    assert all(call["own"] == ["--api-key", "hunter2"] and not Path(call["data"]).exists() for call in made)
    assert (made[0]["size"], made[0]["tokens"]) == ("tiny", "2000")
    assert len(made) == len(list(folder.glob("proxies/*")))  # none was trained twice
    assert not [path for path in folder.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    assert "--trainer COMMAND" in Path(result.report).read_text(encoding="utf-8")
    assert quadmix.run(output=folder, **options) == result and not calls()


def test_the_search_is_never_given_held_out_items(finished):
    _, result, made = finished
    held_out = set(json.loads(Path(result.held_out_ids).read_text()))
    searching = {*result.search["proxies"], *result.search["repeats"]}
    for call in made:
        in_search = Path(call["job"]).parent.name.split("-")[0] in searching
        assert bool(held_out & set(call["ids"])) != in_search
    assert len(searching) < len(made) and held_out


def test_a_stored_run_never_supplies_the_command(options, finished, tmp_path):
    folder = shutil.copytree(finished[0], tmp_path / "theirs")
    with pytest.raises(QuadmixError, match="never taken from a file"):
        quadmix.run(config=folder / "config.yaml", output=tmp_path / "mine")
    stored = json.loads((folder / "run.json").read_text())
    stored["settings"]["trainer"] = ["touch", str(tmp_path / "made")]
    (folder / "run.json").write_text(json.dumps(stored))
    quadmix.report(folder)
    with pytest.raises(QuadmixError, match="never taken from a run"):
        quadmix.rescore(folder, tmp_path / "mine", device="cpu")
    with pytest.raises(QuadmixError, match="not trained by this --trainer"):
        quadmix.rescore(folder, tmp_path / "mine", device="cpu", trainer=options["trainer"][:-2])
    assert not calls()
    again = quadmix.rescore(folder, tmp_path / "mine", device="cpu", trainer=options["trainer"], objective="tasks")
    assert again.search["proxies"].keys() == finished[1].search["proxies"].keys() and not (tmp_path / "made").exists()
    calls()


def test_a_failure_shows_the_log_and_its_result_is_never_trusted(options, finished, tmp_path, monkeypatch):
    folder = shutil.copytree(finished[0], tmp_path / "run")
    shutil.rmtree(lost := folder / "proxies" / next(iter(finished[1].search["proxies"])))
    monkeypatch.setenv("REPORT", "broken")
    with pytest.raises(QuadmixError, match=r"(?s)failed 3 times.*status 1.*step 99\n  CUDA out of memory\nTo try") as e:
        quadmix.run(output=folder, **options)
    assert "step 50" not in str(e.value) and "hunter2" not in str(e.value)
    assert len(calls()) == 3 and [path.name for path in lost.iterdir()] == ["trainer.log"]
    monkeypatch.setenv("REPORT", "items")
    assert quadmix.run(output=folder, **options).verdict == finished[1].verdict and len(calls()) == 1


def test_files_that_only_root_can_remove_stop_neither_a_retry_nor_a_run(options, finished, tmp_path, monkeypatch):
    folder, run, unlink = shutil.copytree(finished[0], tmp_path / "run"), TrainerCommand.run, os.unlink
    shutil.rmtree(folder / "proxies" / next(iter(finished[1].search["proxies"])))
    failures = ["exited with status 1"]

    def in_a_container(command, arguments, *rest):
        (Path(arguments[arguments.index("--output") + 1]) / "of-root").touch()
        return failures.pop() if failures else run(command, arguments, *rest)

    def as_a_user(path, **where):
        if Path(path).name == "of-root":
            raise PermissionError(path)
        unlink(path, **where)

    monkeypatch.setattr(TrainerCommand, "run", in_a_container)
    monkeypatch.setattr(os, "unlink", as_a_user)
    for _ in range(2):
        assert quadmix.run(output=folder, **options).verdict == finished[1].verdict
    assert len(calls()) == 1 and len(list(folder.rglob("of-root"))) == 2


def test_a_changed_script_trains_anew_and_task_means_are_declared(options, finished, tmp_path, monkeypatch, caplog):
    folder, script = shutil.copytree(finished[0], tmp_path / "run"), Path(options["trainer"][2])
    script.write_text(STAND_IN.read_text() + "# edited\n")
    monkeypatch.setenv("REPORT", "means")
    try:
        result = quadmix.run(output=folder, **options)
    finally:
        shutil.copy(STAND_IN, script)
    assert "proxies are not reused" in caplog.text
    assert calls() and not result.search["proxies"].keys() & finished[1].search["proxies"].keys()
    losses = [[proxy["loss"] for proxy in each.search["proxies"].values()] for each in (result, finished[1])]
    assert losses[0] == pytest.approx(losses[1])
    assert not result.verdict.covers_items and "only each task's mean" in result.verdict.summary
    assert "noise of training alone" in Path(result.report).read_text(encoding="utf-8")


def test_compare_asks_the_trainer_for_each_rung(options, tmp_path):
    (tmp_path / "useful.json").write_text('{"useful": 1}')
    shared = {name: value for name, value in options.items() if name not in ("proxies", "quality")}
    shared |= {"recipe": tmp_path / "useful.json", "verdict_proxy": ["tiny:1k", "small:2k"]}
    calls()
    result = quadmix.compare(output=tmp_path / "out", **shared)
    assert result.verdict.arms["useful"].loss < result.verdict.arms["random"].loss
    assert {("tiny", "1000"), ("small", "2000")} <= {(call["size"], call["tokens"]) for call in calls()}
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


def test_a_dry_run_on_a_login_node_plans_for_gpus_and_runs_nothing(options, tmp_path):
    (srun := tmp_path / "srun").write_text('#!/bin/sh\nexec "$@"')
    srun.chmod(0o755)
    words = ["run", options["corpus"], "--val-set", options["val_set"], "--tokenizer", options["tokenizer"], "--quick"]
    words += ["--domain", "domain", "--tokens", "8k", "--workers", 200, "--dry-run", "-o", tmp_path / "run"]
    calls()
    text = printed([*words, "--trainer", shlex.join(map(str, [srun, *options["trainer"]]))])
    assert " 1m proxies" in text and "200 at once on cuda" in text and "not known" in text and not calls()


def test_a_command_that_leaves_nothing_is_explained(options, tmp_path):
    with pytest.raises(QuadmixError, match=r"left neither losses\.json nor a checkpoint"):
        quadmix.run(output=tmp_path / "run", **options | {"trainer": "true"})


@pytest.mark.parametrize(
    ("trainer", "given", "found", "device", "trains_on"),
    [
        ("env srun train", "auto", "cpu", "cpu", "cuda"),
        ("env srun train", "auto", "cuda", "cpu", "cuda"),
        ("env srun train", "cpu", "cpu", "cpu", "cpu"),
        ("env ssh train", "cuda", "cpu", "cpu", "cuda"),
        ("env train", "auto", "cuda", "cuda", "cuda"),
        ("env train", "auto", "cpu", "cpu", "cpu"),
    ],
)
def test_where_jobs_run_and_which_sizes_they_get(
    options, monkeypatch, caplog, trainer, given, found, device, trains_on
):
    monkeypatch.setattr(engines, "choose_device", lambda *_: found)
    monkeypatch.setattr(LocalExecutor, "slots", lambda *_: 2)
    config = RunConfig.load(options | {"output": "run", "trainer": trainer, "device": given})
    engine = engines.make_engine(config, LocalExecutor(1))
    assert (engine.device, engine.trains_on, engine.backend.device) == (device, trains_on, trains_on)
    assert ("give --device cuda" in caplog.text) == (given == "auto" and trains_on == "cpu")
    assert (engine.backend.environment is None) == (trainer == "env train")
