"""What else moved, through `compare`, with unigram models in place of the proxies."""

import json
import os
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import quadmix
from benchmarks.studies.planted import _text, write_planted
from quadmix.execution.local import LocalExecutor
from quadmix.experiment.effects import _affordable
from quadmix.experiment.trials import Engine
from quadmix.proxy.backend import Trained
from quadmix.search.effects import is_topic_only
from quadmix.tokenizer import load_tokenizer
from quadmix.valset.losses import document_losses, mean
from tests.reporting.test_report import SCRIPT, Page
from tests.terminal import printed


class Counts:
    """Both the back end and the evaluator."""

    def __init__(self, task_means=False):
        self.key, self.task_means, self.trainings = ("counts",), task_means, 0

    def train(self, spec, data, seed, folder, device):
        self.trainings += 1
        expected = np.bincount(data.pool.tokens, np.repeat(data.copies, np.diff(data.pool.offsets)), 768)
        counts = np.random.default_rng(seed).poisson(expected * spec.tokens / expected.sum()) + 1
        folder.mkdir(parents=True, exist_ok=True)
        np.save(folder / "counts.npy", -np.log(counts / counts.sum()))
        return Trained(np.zeros(1, np.float32), diverged=False)

    def evaluate(self, checkpoint, valsets, device):
        nats, values = np.load(checkpoint / "counts.npy"), []
        for valset in valsets:
            losses = document_losses(valset, nats[valset.tokens[valset.scored]])
            means = mean(valset, losses).tasks
            values.append(np.array([means[valset.tasks[t]].value for t in valset.task]) if self.task_means else losses)
        return values


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return write_planted(tmp_path_factory.mktemp("planted"), documents=4000)


@pytest.fixture
def compare(planted, tmp_path, monkeypatch):
    """`wrong_on_topic` is the share of the target's words in the wrong options."""
    monkeypatch.setattr(LocalExecutor, "map_models", lambda _, work, jobs, __: map(work, jobs))
    monkeypatch.setattr(os, "fsync", lambda _: None)

    def compare(wrong_on_topic, counts):
        monkeypatch.setattr(
            import_module("quadmix.api.compare"), "make_engine", lambda *_: Engine("cpu", counts, counts)
        )
        random, rows = np.random.default_rng(0), []
        for number in range(400):
            choices = [_text(random, 4, 1.0), *(_text(random, 4, wrong_on_topic) for _ in range(2))]
            worded = {"task": "words", "choices": choices, "gold": 0}
            labelled = {"task": "labels", "choices": ["yes", "no"], "gold": int(random.integers(2))}
            rows.append({"query": _text(random, 8, 1.0)} | (worded if number % 4 else labelled))
        (tmp_path / "choices.jsonl").write_text("\n".join(map(json.dumps, rows)))
        recipes = {
            SCRIPT: {"useful": 1.0},
            "rest": {"other_a": 0.5, "other_b": 0.5},
            "half": {"useful": 0.5, "other_a": 0.5},
        }
        options = {"domain": "domain", "tokenizer": planted["tokenizer"], "val_set": tmp_path / "choices.jsonl"}
        sizes = {"tokens": "20k", "proxy_tokens": "10k", "verdict_seeds": 4, "quick": True, "workers": 1}
        return quadmix.compare(planted["corpus"], recipe=recipes, output=tmp_path / "out", **options, **sizes)

    compare.folder = tmp_path / "out"
    return compare


def test_a_gain_that_wrong_options_share_is_called_a_fit_of_topic(compare):
    result = compare(1.0, counts := Counts())
    effects, page = result.verdict["effects"], Page(result.report)
    assert result.verdict.chosen == SCRIPT and result.verdict.summary.endswith("a fit of topic and vocabulary.")
    assert f"so {SCRIPT}'s gain is a fit of topic" in page.text and "script" not in page.tags
    general = effects["general"]
    assert (
        general["domains"]["useful"]["arms"][SCRIPT]["gain"] > 0 > general["domains"]["other_c"]["arms"][SCRIPT]["high"]
    )
    assert general["arms"][SCRIPT]["high"] < 0 and "clearly worse than random on general text" in page.text
    shares = result.verdict["selections"]["random"]["shares"]
    overall = sum(shares[name] * each["arms"]["rest"]["gain"] for name, each in general["domains"].items())
    assert general["arms"]["rest"]["gain"] == pytest.approx(overall, abs=0.003)
    for text in ("Your recipes against each other", "tokenizer.json", "4,000 rows in 1 shard", "The context of labels"):
        assert text in page.text
    assert "the dataset" not in page.text.lower()
    shown = printed(["report", str(compare.folder)])
    assert "What else moved" in shown and "Margin" in shown and "Dataset" not in shown
    trainings = counts.trainings
    assert compare(1.0, counts) == result and counts.trainings == trainings


def test_margin_and_accuracy_are_those_of_a_plain_loop(compare, planted, tmp_path):
    result = compare(0.0, Counts())
    options, tokenizer = result.verdict["effects"]["options"], load_tokenizer(planted["tokenizer"])
    rows = [json.loads(line) for line in (tmp_path / "choices.jsonl").read_text().splitlines()]
    ids = json.loads(Path(result.held_out_ids).read_text())
    asked = [rows[int(name.rpartition("/")[2]) - 1] for name in ids if name.startswith("words")]
    encoded = [[tokenizer.encode([f" {choice}"])[0] for choice in row["choices"]] for row in asked]

    def figures(arm):
        models = [np.load(compare.folder / "proxies" / key / "counts.npy") for key in result.verdict.arms[arm].proxies]
        losses = np.array([[[nats[each].mean() for each in row] for row in encoded] for nats in models[:3]])
        right, wrong = losses[..., 0], losses[..., 1:].mean(-1)
        return np.array([-right.mean(), -wrong.mean(), (wrong - right).mean(), (losses.argmin(-1) == 0).mean()])

    gains = options["arms"][SCRIPT]
    assert (options["tasks"], options["questions"]) == (["words"], len(asked)) and options["chance"] == pytest.approx(
        1 / 3
    )
    assert [gain["gain"] for gain in gains.values()] == pytest.approx(figures(SCRIPT) - figures("random"))
    assert gains["margin"]["low"] > 0 and "topic" not in result.verdict.summary
    assert "right options gain more than wrong ones" in Page(result.report).text


def test_means_of_tasks_give_no_margin_and_the_page_says_so(compare):
    result = compare(1.0, Counts(task_means=True))
    assert result.verdict["effects"]["options"] is None and "topic" not in result.verdict.summary
    assert "That gives no margin and no accuracy" in Page(result.report).text


@pytest.mark.parametrize(
    ("right", "wrong", "spread", "expected"),
    [(0.24, 0.28, 0.1, True), (0.24, 0.02, 0.3, False), (0.24, 0.2, 0.01, False), (-0.1, -0.1, 0.1, False)],
)
def test_a_margin_within_noise_is_not_enough(right, wrong, spread, expected):
    gains = {"right": {"gain": right}, "wrong": {"gain": wrong}, "margin": {"low": right - wrong - spread}}
    assert is_topic_only(gains) == expected


def test_each_task_gets_an_equal_part_of_the_tokens():
    task = np.repeat(np.arange(3), [100, 100, 2])
    kept = _affordable(np.array([1, 10, 1])[task] / 128, task)
    assert np.bincount(task[kept]).tolist() == [61, 6, 2]
    assert _affordable(np.full(5, 3.0), np.zeros(5, int)).sum() == 2
