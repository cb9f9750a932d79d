"""`compare`, `run --compare` and the ladder, with a stand-in for the trainer whose losses are known."""

import json
import os
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import quadmix
from benchmarks.studies.planted import write_planted
from quadmix.errors import QuadmixError
from quadmix.execution.local import LocalExecutor
from quadmix.experiment import engine, plan
from quadmix.experiment.given import recipe_files
from quadmix.experiment.trials import Engine
from quadmix.io.storage import read_json, write_json
from quadmix.proxy.backend import Trained
from quadmix.recipe.recipe import Recipe
from quadmix.search import guided
from tests.terminal import printed

USEFUL, OTHER = {"useful": 0.7, "other_a": 0.3}, {"useful": 0.1, "other_b": 0.9}
SEARCH = {"tokens": "8k", "proxy_tokens": "1k", "proxies": 4, "quality": ["signal"]}


@dataclass
class Law:
    """Loss falls by 1 for twice the tokens, and by `worth` for all data from the useful domain."""

    worth: dict = field(default_factory=lambda: {"tiny": 1.0, "small": 1.0})
    trained: list = field(default_factory=list)
    folders: list = field(default_factory=list)
    key: tuple = ("law",)

    def train(self, spec, data, seed, folder, device):
        table = data.pool.table
        useful = np.average(table.domain == table.domains.index("useful"), weights=data.copies * table.tokens)
        self.trained.append((spec, data.copies.max(), data.copies @ table.tokens))
        self.folders.append(folder)
        noise = 0.002 * np.random.default_rng([seed, round(1e6 * useful)]).normal()
        write_json(folder / "loss.json", 20 - np.log2(spec.tokens) - self.worth[spec.preset] * (useful + noise))
        (folder / "model.safetensors").touch()
        return Trained(np.zeros(1, np.float32), diverged=False)

    def evaluate(self, checkpoint, valsets, device):
        if not (checkpoint / "model.safetensors").exists():
            raise QuadmixError("The checkpoint was discarded.")
        return [read_json(checkpoint / "loss.json") + np.linspace(-0.1, 0.1, len(each)) for each in valsets]

    def estimate_seconds(self, spec, *scored_on):
        return spec.tokens / 10 if len(scored_on) == 1 else 0.0


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    options = write_planted(tmp_path_factory.mktemp("planted"), documents=1200)
    return options | {"quality": None, "device": "cpu", "workers": 1, "quick": True}


@pytest.fixture
def law(monkeypatch, tmp_path):
    monkeypatch.setattr(LocalExecutor, "map_models", lambda _, work, jobs, __: map(work, jobs))
    monkeypatch.setattr(guided, "_AVERAGED", 3)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(engine, "Engine", lambda device: Engine(device, law, law))
    monkeypatch.chdir(tmp_path)
    write_json(tmp_path / "useful.json", USEFUL)
    write_json(tmp_path / "other.json", OTHER)
    return (law := Law())


def test_the_better_shares_win_and_the_saved_command_resumes(planted, law):
    estimate = quadmix.compare(recipe=["other.json", "useful.json"], dry_run=True, **planted).estimate
    assert not law.trained and not Path("quadmix-compare").exists()
    result = quadmix.compare(recipe=["other.json", "useful.json"], **planted)
    verdict = result.verdict
    assert estimate["seconds"] == pytest.approx(sum(spec.tokens / 10 for spec, *_ in law.trained), rel=0.3)
    assert list(verdict.arms) == ["other", "useful", "random", "equal_shares"]
    assert (verdict.chosen, verdict.tied, verdict.beats_baselines) == ("useful", [], True)
    assert verdict.summary.startswith("The recipe useful is ahead of other, with proxies of 81.9k parameters")
    assert "weak evidence" in verdict.summary
    pair = verdict.pairs["useful"]["other"]
    assert pair.low < pair.gain == pytest.approx(0.6, abs=0.01) and verdict.pairs["other"]["useful"].high == -pair.low
    assert verdict.selections["useful"].shares == pytest.approx(USEFUL | {"other_b": 0, "other_c": 0}, abs=0.01)
    for name, share in (("useful", 0.7), ("other", 0.1)):
        assert verdict.token_multiple.arms[name].value == pytest.approx(2 ** (share - 0.25), rel=0.04)
    assert verdict["effects"]["general"] and len(set(law.folders)) == len(law.folders)
    assert max(most for _, most, _ in law.trained) <= 1
    assert min(selected / spec.tokens for spec, _, selected in law.trained) > 0.85
    assert not Path("quadmix-compare/dataset").exists() and "dataset" not in result
    assert len(list(Path().glob("quadmix-compare/proxies/*/*.safetensors"))) == 2

    law.trained.clear()
    again = json.loads(printed(["compare", "--config", "quadmix-compare/config.yaml", "--workers", "1", "--json"]))
    assert again["verdict"] == verdict and not law.trained
    assert verdict.summary in printed(["report", "quadmix-compare"])
    with pytest.raises(QuadmixError, match="holds a comparison"):
        quadmix.rescore("quadmix-compare", "again")


def test_a_fit_that_is_capped_by_what_inspect_counted_is_an_arm(planted, law):
    counted = quadmix.inspect(planted["corpus"], domain="domain", tokenizer=planted["tokenizer"])
    write_json(Path("tokens.json"), counted)
    domains = sorted(counted.domains)
    shares = np.random.default_rng(0).dirichlet(np.ones(len(domains)), 24)
    runs = {"run": np.arange(24)}
    mixtures = pa.table(runs | dict(zip(domains, shares.T, strict=True)))
    losses = pa.table(runs | {"loss": 3 - np.log(shares[:, domains.index("useful")] + 0.1)})
    tokens = 2 * counted.domains["useful"]["tokens"]
    fit = quadmix.fit(mixtures, losses, domain_tokens="tokens.json", tokens=tokens, max_repeats=1, output="fitted")
    assert fit.mixture["useful"] == pytest.approx(0.5, abs=0.01)
    verdict = quadmix.compare(recipe=["fitted", "other.json"], tokens=tokens, **planted).verdict
    assert verdict.chosen == "fitted" and verdict.selections["fitted"].shares["useful"] == pytest.approx(0.5, abs=0.05)


def test_the_same_recipe_twice_is_a_tie_and_trains_once(planted, law):
    recipes = {"a": "useful.json", "b": {"other_a": 30, "USEFUL": 70}}
    verdict = quadmix.compare(recipe=recipes, **planted).verdict
    assert verdict.summary.startswith("A tie: a and b are the same recipe.") and verdict.tied == ["b"]
    assert verdict.selections["b"].same_as == "a" and verdict.arms["a"].proxies == verdict.arms["b"].proxies


def test_recipes_bring_their_own_columns_and_near_equals_tie(planted, law):
    columns = {"domain": "domain", "quality": {"signal": "signal"}}
    curves = Recipe(("useful",), ("signal",), 1, 0, 0.5, 0, 0, columns=columns, other_domains="drop")
    shares = {"shares": {"useful": 1}, "quality": ["noise:low"]}
    options = planted | {"domain": None, "recipe": [curves, shares]}
    result = quadmix.compare(**options)
    assert result.plan["tokens"] == pytest.approx(result.corpus["tokens"] / 8, rel=0.15)
    assert result.verdict.summary.startswith("A tie") and len(result.verdict.tied) == 1
    for recipes, message in (
        ([curves, {"shares": {"useful": 1}, "quality": ["signal:low"]}], "made for different columns"),
        ([curves, {"usefull": 1}], r"\.json: None of the recipe's domains"),
        ({"random": curves}, "cannot name a recipe"),
    ):
        with pytest.raises(QuadmixError, match=message):
            quadmix.compare(**options | {"recipe": recipes})
    with pytest.raises(QuadmixError, match="largest budget that fits"):
        quadmix.compare(**options | {"recipe": curves, "tokens": 2 * result.corpus["tokens"]})


@pytest.mark.parametrize(
    ("given", "names"),
    [
        (["/x/a/recipe.json", "/x/b/recipe.json", "/x/web.csv"], ["a/recipe", "b/recipe", "web"]),
        (["/x/mix.json", "/x/mix.csv"], ["mix.json", "mix.csv"]),
        (["/x/mix.json", "/x/mix.json"], ["mix", "mix (2)"]),
        (["/x/random.json", "today=/x/a.json", "/y/today.json"], ["random.json", "today", "y/today"]),
        (["/x/shares.csv", "/x/mixture.csv"], ["shares", "mixture"]),
    ],
)
def test_arms_are_named_after_their_files(given, names):
    assert list(files := recipe_files(given)) == names
    assert recipe_files(files) == files  # as a saved configuration gives them back


@pytest.mark.parametrize(("worth", "trend"), [(0.0, "fades"), (-1.0, "reverses"), (2.0, "grows")])
def test_the_headline_is_the_largest_rungs(planted, law, worth, trend):
    law.worth["small"] = worth
    result = quadmix.run(output="run", **planted | SEARCH | {"quick": False, "proxy": "tiny", "compare": "other.json"})
    verdict, (first, top) = result.verdict, result.verdict.rungs
    assert first.arms["random"].low > 0 and (top.proxy, top.compute >= 10) == ("small", True)
    assert any(arm.stopped for arm in first.arms.values())
    assert {"recommended", "other", "random"} < top.arms.keys() < first.arms.keys() and verdict.arms == top.arms
    assert verdict.beats_baselines == (worth > 0) == (" beats " in verdict.summary)
    assert "328k parameters" in verdict.summary.split(". ")[0] and "weak evidence" not in verdict.summary
    assert "a first look, with small proxies" in verdict.summary
    if worth > 0:
        assert " beats other, random and " in verdict.summary and "A first look" in Path(result.report).read_text(
            "utf-8"
        )
    if worth == 0:  # all arms tie on the largest rung, so no lead may be claimed there
        assert ("did better than" in verdict.summary) == ("with smaller proxies" in verdict.summary)
    if worth < 0:  # the user's own shares are then the best, and are written
        assert verdict.chosen == "other" and verdict.rungs[0].comparisons["random"].high < 0
        assert np.mean(np.array(pq.read_table(result.dataset)["domain"]) == "other_b") > 0.8
    assert verdict.trend == trend and len(set(law.folders)) == len(law.folders)
    kept = {path.parent.name for path in Path("run").glob("proxies/*/*.safetensors")}
    assert len(kept - {*result.search["proxies"], *result.search["repeats"]}) == 2


def test_a_users_arm_outside_the_limits_is_not_written(planted, law):
    options = planted | SEARCH | {"compare": ["useful.json"], "max_share": "useful=0.4"}
    verdict = quadmix.run(output="run", **options).verdict
    assert verdict.chosen != "useful" and not verdict.beats_baselines
    assert "useful did better on the target, but was not written" in verdict.summary
    with pytest.raises(QuadmixError, match="holds a run"):
        quadmix.compare(output="run", recipe="useful.json", **planted)


def test_a_gain_that_only_a_unigram_model_can_use_is_not_claimed(planted, tmp_path, monkeypatch):
    """Real trainings. Each word of the target fixes the next; the salad has the target's words in no order."""
    monkeypatch.setattr(LocalExecutor, "map_models", lambda _, work, jobs, __: map(work, jobs))
    monkeypatch.setitem(plan._SCALES, ("cpu", True), replace(plan._SCALES["cpu", True], multiples=()))
    random, texts = np.random.default_rng(0), pq.read_table(planted["corpus"])["text"].to_pylist()
    words = np.array([word for word, _ in Counter(" ".join(texts).split()).most_common(16)]).reshape(2, 8)

    def text(topic, length, ordered=True):
        steps = random.integers(8) + np.arange(length) if ordered else random.integers(8, size=length)
        return " ".join(words[topic, steps % 8])

    rows = [{"domain": "salad", "text": text(0, 60, ordered=False)} for _ in range(800)]
    rows += [{"domain": "prose", "text": text(n % 2, 60)} for n in range(1600)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "corpus.parquet")
    items = [text(0, 8).rsplit(" ", 1) for _ in range(200)]
    lines = [{"context": f"{n} {context}", "continuation": answer} for n, (context, answer) in enumerate(items)]
    (tmp_path / "target.jsonl").write_text("\n".join(map(json.dumps, lines)))
    options = {"corpus": tmp_path / "corpus.parquet", "val_set": tmp_path / "target.jsonl", "output": tmp_path / "out"}
    options |= {"dedup": "off", "decontaminate": False, "strategy": "continuation", "verdict_seeds": 3}
    options |= {"recipe": {"salad": 1}, "proxy_tokens": "2k", "verdict_proxy": ["tiny", "tiny:32k"]}
    verdict = quadmix.compare(**planted | options).verdict
    assert verdict.rungs[0].comparisons["random"].gain > 0.1
    assert not verdict.beats_baselines and " beats " not in verdict.summary and verdict.trend in ("fades", "reverses")
