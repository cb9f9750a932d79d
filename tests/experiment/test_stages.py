"""The stages of a run, with another back end and evaluator in place of the built-in ones."""

import json
import os
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pytest

from benchmarks.studies.planted import write_planted
from quadmix.base.names import as_list
from quadmix.config.commands import RunConfig
from quadmix.config.saving import SavedCommand
from quadmix.corpus.describe import describe_corpus
from quadmix.execution import open_executor
from quadmix.execution.local import LocalExecutor
from quadmix.experiment import pipeline, write
from quadmix.experiment.estimate import dry_run
from quadmix.experiment.folder import RunFolder
from quadmix.experiment.prepare import prepare
from quadmix.experiment.search import search
from quadmix.experiment.trials import Engine
from quadmix.experiment.verdict import verdict
from quadmix.io.storage import read_json, write_json
from quadmix.proxy.backend import Trained
from quadmix.search import guided
from quadmix.selection.in_memory import Documents

SIZES = {"tokens": "8k", "proxy_tokens": "1k", "proxies": 4, "verdict_seeds": 3, "quick": True}
SAVED = SavedCommand([], "")


@dataclass
class ShareBackend:
    """Its checkpoint is the share of the data that came from the useful domain."""

    key: tuple = ("share",)
    seeds: list = field(default_factory=list)

    def train(self, spec, data, seed, folder, device):
        self.seeds.append(seed)
        table = data.pool.table
        useful = np.average(table.domain == table.domains.index("useful"), weights=data.copies * table.tokens)
        write_json(folder / "share.json", useful)
        return Trained(np.zeros(1, np.float32), diverged=False)

    def estimate_seconds(self, spec, device):
        return 100.0


class ShareEvaluator:
    key = ("share",)

    def evaluate(self, checkpoint, valsets, device):
        return [(2 - read_json(checkpoint / "share.json")) * np.linspace(0.9, 1.1, len(each)) for each in valsets]

    def estimate_seconds(self, spec, valsets, device):
        return 1.0


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(LocalExecutor, "map_models", lambda _, work, jobs, __: map(work, jobs))
    monkeypatch.setattr(guided, "_AVERAGED", 3)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    config = RunConfig(**write_planted(tmp_path, documents=600) | SIZES | {"quality": ["signal"]})
    corpus, engine = describe_corpus(config.corpus, **config.layout()), Engine("cpu", ShareBackend(), ShareEvaluator())
    with open_executor(1) as executor:
        yield prepare(corpus, config, RunFolder(tmp_path / "run"), executor, engine)


def test_a_whole_run_and_its_estimate_go_through_the_back_end_and_the_evaluator(run):
    estimate, result = dry_run(run).estimate, pipeline.run_stages(run, SAVED)
    folder, trainings = run.runner.folder.path, run.runner.engine.backend.seeds
    assert estimate["trainings"] == pytest.approx(len(trainings), rel=0.3)
    assert estimate["seconds"] == pytest.approx(101 * estimate["trainings"], rel=0.1)
    assert len(trainings) == len(list(folder.glob("proxies/*/share.json"))) > 12
    assert not list(folder.glob("proxies/*/*.safetensors"))
    assert result.verdict.beats_baselines
    share = result.domains["useful"].share_after
    assert result.verdict.arms[result.verdict.chosen].loss == pytest.approx(2 - share, abs=0.1)
    trainings.clear()
    for path in folder.glob("proxies/*/losses-*"):
        path.unlink()
    assert pipeline.run_stages(run, SAVED) == result and not trainings


class NarrowEvaluator(ShareEvaluator):
    """General text loses 0.4 nats for each one that the target gains."""

    def evaluate(self, checkpoint, valsets, device):
        losses = zip(valsets, super().evaluate(checkpoint, valsets, device), strict=True)
        return [3 - 0.4 * each if valset.metadata["name"] == "general text" else each for valset, each in losses]


@pytest.mark.parametrize("limit", [None, 10])
def test_the_search_keeps_general_text_within_the_bound_as_the_proxies_measure_it(run, limit):
    engine = replace(run.runner.engine, evaluator=NarrowEvaluator())
    run = replace(run, runner=replace(run.runner, engine=engine), plan=replace(run.plan, proxies=8))
    searched, space = search(replace(run, config=replace(run.config, max_regression=limit))), run.space
    useful = np.array(space.domains) == "useful"
    documents = Documents.from_table(run.runner.pool("all", (0, 1)).table, 0)
    shares = {
        name: np.average(useful[documents.domain], weights=documents.expected_copies(recipe) * documents.tokens)
        for name, recipe in searched.recipes.items()
    }
    record = searched.record["max_regression"]
    assert record["binding"] == (limit is None) != searched.allows(space.recipe(space.plain(1.0 * useful, 1.0)))
    if limit:
        assert shares["recommended"] > 0.8
    else:  # 0.1 nats buy a quarter of the tokens
        assert record["limit"] == 0.1 and record["general"]["measured"]
        assert shares["recommended"] > 0.35 and max(shares.values()) < space.natural_shares @ useful + 0.33


def test_another_back_end_or_evaluator_does_not_find_the_saved_proxies(run):
    pool, recipe, engine = run.runner.pool("all", (0, 1)), run.space.recipe(run.space.natural()), run.runner.engine
    engines = engine, replace(engine, backend=ShareBackend(("other",))), Engine("cpu", engine.backend), Engine("cpu")
    trials = [replace(run.runner, engine=e).trial(recipe, 0, run.plan.search_proxy, pool, (0, 1), []) for e in engines]
    assert len({trial.folder for trial in trials}) == 4


def test_the_verdict_takes_any_named_recipes_without_a_search(run):
    useful = np.array(run.space.domains) == "useful"
    recipes = {name: run.space.recipe(run.space.plain(1.0 * s, 1.0)) for name, s in (("old", ~useful), ("new", useful))}
    judged = verdict(recipes, run)
    assert list(judged.record.arms) == ["old", "new", "random", "equal_shares", "top_signal"]
    assert judged.recipe.to_json() == recipes["new"].to_json() and judged.record.beats_baselines
    assert (
        judged.record.summary.startswith("The recipe new beats")
        and "better than the recipe old" in judged.record.summary
    )


def test_the_report_sorts_the_corpus_again_only_if_its_census_was_deleted(run, monkeypatch):
    folder = run.runner.folder
    with monkeypatch.context() as patch:
        patch.setattr(write, "select_corpus", lambda *_, **__: pytest.fail("The corpus was sorted twice."))
        with monkeypatch.context() as killed, pytest.raises(ZeroDivisionError):
            killed.setattr(write, "Written", lambda *_: 1 / 0)
            pipeline.run_stages(run, SAVED)
        assert any(folder.path.glob("dataset/*.parquet")) and not (folder.path / "report.json").exists()
        result = pipeline.run_stages(run, SAVED)
    evidence = json.loads((folder.path / "report.json").read_text())
    assert sum(row["tokens"] for row in evidence["repeats"]) == result.tokens
    shutil.rmtree(folder.path / "steps")
    pipeline.run_stages(run, SAVED)
    assert json.loads((folder.path / "report.json").read_text()) == evidence and not folder.scratch.exists()


def test_the_result_and_the_report_name_each_tasks_span(run, tmp_path):
    rows = [json.loads(line) for line in Path(as_list(run.config.val_set)[0]).read_text().splitlines()]
    rows = [
        row | {"continuation": "yes" if n % 4 < 2 else "no"} if row["task"] == "a" else row
        for n, row in enumerate(rows)
    ]
    (tmp_path / "labels.jsonl").write_text("\n".join(map(json.dumps, rows)))
    config, runner = replace(run.config, val_set=tmp_path / "labels.jsonl"), run.runner
    result = pipeline.run_stages(
        prepare(runner.index.spec, config, runner.folder, runner.executor, runner.engine), SAVED
    )
    assert (result.val_set["strategy"], result.val_set["spans"]) == ("auto", {"a": "context", "b": "answer"})
    assert list(result.search["signal_and_noise"]) == ["auto", "continuation"]
    page = Path(result.report).read_text(encoding="utf-8")
    assert page.count("scored on the context") == page.count("scored on the answer") == 1
    assert "Chosen spans" in result._repr_html_()
