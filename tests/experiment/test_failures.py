"""Runs that go wrong, and runs on awkward input. Proxies are trained in this process, so that faults can be planted."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import quadmix
from benchmarks.studies.planted import write_planted
from quadmix.config.commands import RunConfig
from quadmix.errors import QuadmixError
from quadmix.execution.jobs import run_model_job
from quadmix.execution.local import LocalExecutor
from quadmix.experiment.folder import RunFolder
from quadmix.experiment.plan import scale_for
from quadmix.experiment.target import load_target
from quadmix.proxy import train as trainer
from quadmix.search import guided, paper

SIZES = {"tokens": "8k", "proxy_tokens": "1k", "proxies": 4, "verdict_seeds": 3, "quick": True, "device": "cpu"}


@pytest.fixture(scope="module", autouse=True)
def _small_and_in_process():
    threads = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalExecutor, "map_models", lambda _, work, jobs, __: (run_model_job(work, job) for job in jobs))
        patch.setattr(guided, "_AVERAGED", 3)
        patch.setattr(paper, "_DRAWS", 5000)
        patch.setattr(os, "fsync", lambda _: None)
        yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    planted = write_planted(tmp_path_factory.mktemp("planted"), documents=600)
    return planted | SIZES | {"quality": ["signal"], "num_samples_per_task": 20, "workers": 1}


@pytest.fixture(scope="module")
def finished(options, tmp_path_factory):
    """A finished run's folder, and a copy of it."""
    folder = tmp_path_factory.mktemp("runs")
    quadmix.run(output=folder / "run", **options)
    return folder / "run", shutil.copytree(folder / "run", folder / "copy")


@pytest.fixture
def run(finished):
    yield finished[0]
    shutil.rmtree(finished[0])
    shutil.copytree(finished[1], finished[0])


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def diverge(monkeypatch, calls, loss=np.nan):
    """Of the trainings from now on, those numbered in `calls` end at `loss`. Returns the list of all."""
    train, seen = trainer.train, []

    def faulty(*arguments, **keywords):
        model, curve = train(*arguments, **keywords)
        seen.append(arguments)
        return model, np.full_like(curve, loss) if len(seen) - 1 in calls else curve

    monkeypatch.setattr(trainer, "train", faulty)
    return seen


@pytest.mark.parametrize("loss", [np.nan, 1e4])
def test_a_diverged_proxy_is_left_out_counted_and_not_tried_again(options, run, tmp_path, monkeypatch, loss):
    whole = json.loads((run / "result.json").read_text())["search"]
    trainings = diverge(monkeypatch, {1}, loss)
    result = quadmix.run(output=tmp_path / "run", **options)
    search, lost = result["search"], list(whole["proxies"])[1]
    assert search["diverged"] == [lost]
    measured = {key: proxy["loss"] for key, proxy in whole["proxies"].items() if key != lost}
    assert {key: proxy["loss"] for key, proxy in search["proxies"].items()} == pytest.approx(measured)
    assert search["repeats"] == whole["repeats"][:1] + whole["repeats"][2:]
    assert "1 of the search&#39;s proxies diverged" in Path(result["report"]).read_text(encoding="utf-8")
    trainings.clear()
    assert quadmix.run(output=tmp_path / "run", **options) == result and not trainings
    assert quadmix.rescore(tmp_path / "run", tmp_path / "again", device="cpu")["search"]["diverged"] == [lost]


def test_a_proxy_that_diverges_in_the_verdict_costs_every_arm_that_seed(options, run, monkeypatch):
    before = json.loads((run / "result.json").read_text())["verdict"]["arms"]
    shutil.rmtree(run / "proxies" / before["random"]["proxies"][1])
    diverge(monkeypatch, {0})
    verdict = quadmix.run(output=run, **options)["verdict"]
    assert verdict["diverged"] == {"random": 1} and "diverged (1 of random)" in verdict["summary"]
    seeds = set()
    for name, arm in verdict["arms"].items():
        assert [new == old for new, old in zip(arm["proxies"], before[name]["proxies"], strict=False)][:2] == [1, 0]
        seeds.add(json.loads((run / "proxies" / arm["proxies"][1] / "trial.json").read_text())["seed"])
    assert len(seeds) == 1


def test_many_diverged_proxies_stop_the_run_early(options, tmp_path, monkeypatch):
    trainings = diverge(monkeypatch, range(99))
    with pytest.raises(QuadmixError, match="Too many proxies diverged"):
        quadmix.run(output=tmp_path, **options)
    assert len(trainings) == 3 and not (tmp_path / "result.json").exists()


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (torch.OutOfMemoryError("Tried to allocate 2 GiB"), "GPU ran out of memory"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), "GPU ran out"),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered\nMore"), r"GPU failed \(.*encountered\)"),
        (MemoryError(), "fewer --workers"),
    ],
)
def test_a_failing_device_is_named(options, run, monkeypatch, error, message):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(trainer, "train", fail)
    shutil.rmtree(run / "proxies")
    for dry_run in (True, False):
        with pytest.raises(QuadmixError, match=message):
            quadmix.run(output=run, dry_run=dry_run, **options)


@pytest.mark.parametrize("share", [0, 0.5])
def test_damaged_files_are_made_again_and_leftovers_go(options, run, share):
    whole = contents(run)
    proxy = run / "proxies" / json.loads(whole[Path("result.json")])["verdict"]["arms"]["random"]["proxies"][-1]
    patterns = ("r*.json", "*.html", "steps/*", "valsets/*", "pools/search/pool.bin", "pools/verdict/pool.*.bin")
    damaged = {path for pattern in patterns for path in run.glob(pattern)} | {*proxy.glob("[lm]*")}
    for path in damaged - {run / "recipe.json"}:
        os.truncate(path, int(share * path.stat().st_size))
    for path in (proxy / ".tmpAb12Cd", run / "steps" / ".a.json.000000-1-00000000.partial"):
        path.write_text("left")
    quadmix.run(output=run, **options)
    assert contents(run) == whole


@pytest.mark.parametrize("name", ["recipe.json", "held_out_ids.json", "report.html", "report.json", "result.json"])
def test_a_users_file_in_the_runs_folder_is_not_replaced(options, run, name):
    (run / name).write_text('{"mine": 1}')
    before = contents(run)
    with pytest.raises(QuadmixError, match=name):
        quadmix.run(output=run, **options)
    if name == "report.html":
        with pytest.raises(QuadmixError, match=name):
            quadmix.report(run)
    assert contents(run) == before


def test_a_running_run_is_neither_reported_nor_rescored(run, tmp_path):
    with RunFolder(run).claim({}):
        for command in (lambda: quadmix.report(run), lambda: quadmix.rescore(run, tmp_path / "again")):
            with pytest.raises(QuadmixError, match="no finished run"):
                command()
    assert not (tmp_path / "again").exists()


def test_rescore_offers_no_saved_recipe_that_breaks_its_limits(run, tmp_path):
    result = quadmix.rescore(run, tmp_path / "a", min_share=["other_a=0.77"], device="cpu")
    assert "best_measured" not in result["verdict"]["arms"]
    assert result["domains"]["other_a"]["share_after"] > 0.74
    again = quadmix.rescore(tmp_path / "a", tmp_path / "b", min_share=["0"], device="cpu")
    assert "best_measured" in again["verdict"]["arms"]


def test_a_paper_run_is_rescored_unless_its_corpus_has_changed(options, tmp_path):
    corpus = Path(shutil.copy(options["corpus"], tmp_path))
    first = quadmix.run(output=tmp_path / "run", **options | {"corpus": corpus, "method": "paper", "proxies": 2})
    corpus.touch()
    second = quadmix.rescore(tmp_path / "run", tmp_path / "a", objective="tasks", device="cpu")
    assert second["search"]["proxies"].keys() == first["search"]["proxies"].keys()
    pq.write_table(pq.read_table(corpus)[:500], corpus)
    with pytest.raises(QuadmixError, match="corpus has changed"):
        quadmix.rescore(tmp_path / "run", tmp_path / "b", device="cpu")


@pytest.mark.parametrize(
    ("changes", "arms"),
    [
        ({"domain": None, "quality": None}, 3),
        ({"domain": None, "quality": None, "method": "paper"}, 3),
        ({"quality": ["constant", "missing"], "domain": "lonely", "max_repeats": 1}, 6),
        ({"tokens": "100k", "min_share": ["0.25"], "max_share": ["0.25"], "quality": None}, 4),
    ],
)
def test_an_awkward_run_meets_its_budget(options, tmp_path, changes, arms):
    table = pq.read_table(options["corpus"])
    extra = {"constant": [1.0] * 600, "missing": pa.nulls(600, pa.float64()), "lonely": ["one"] + ["rest"] * 599}
    pq.write_table(pa.table(table.to_pydict() | extra), tmp_path / "corpus.parquet")
    result = quadmix.run(output=tmp_path / "run", **options | {"corpus": tmp_path / "corpus.parquet"} | changes)
    assert result["tokens"] == pytest.approx(result["plan"]["tokens"], rel=0.03)
    assert len(result["verdict"]["arms"]) == arms
    texts = pq.read_table(result["dataset"])["text"].to_pylist()
    if "max_repeats" in changes:
        assert len(set(texts)) == len(texts)
    if "min_share" in changes:
        assert [row["share_after"] for row in result["domains"].values()] == pytest.approx([0.25] * 4, abs=0.01)


def test_a_passage_that_one_task_holds_out_is_not_searched_on_in_another(options, tmp_path):
    items = [json.loads(line) for line in options["val_set"].read_text().splitlines()[:100]]
    tasks = [item | {"task": "all"} for item in items] + [item | {"task": str(n // 5)} for n, item in enumerate(items)]
    (tmp_path / "set.jsonl").write_text("\n".join(map(json.dumps, tasks)))
    settings = RunConfig(val_set=tmp_path / "set.jsonl", tokenizer=options["tokenizer"])
    target = load_target(settings, scale_for(settings, "cpu"))
    assert len(target.search) > 100 and not set(target.search.texts()) & set(target.held_out.texts())


def test_a_finished_run_is_written_again_by_domain(options, run):
    result = quadmix.run(output=run, by_domain=True, **options)
    kept = {name for name, row in result["domains"].items() if row["documents_after"]}
    assert {path.name for path in (run / "dataset").glob("[!.]*")} == {*kept, "_blend.json", "_manifest.json"}
