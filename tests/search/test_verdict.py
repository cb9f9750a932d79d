from dataclasses import replace

import numpy as np
import pytest

from benchmarks.studies.bench import one_rung_verdict
from benchmarks.studies.coverage import CONTESTS, NOISES, SHAPES, SIX_SEEDS, coverage, multiple_coverage, verdicts
from quadmix.errors import QuadmixError
from quadmix.search import verdict as statistics
from quadmix.search.ladder import token_multiple
from quadmix.search.objective import Objective, signal_and_noise
from quadmix.search.verdict import check_held_out


def arms(random, means, seeds=4, seed_noise=0.02, item_noise=0.3):
    shared = random.normal(size=400) + random.normal(size=(seeds, 1))  # pairing removes both
    return {
        name: shared + mean + seed_noise * random.normal(size=(seeds, 1)) + item_noise * random.normal(size=400)
        for name, mean in means.items()
    }


@pytest.mark.parametrize(("seed_noise", "item_noise"), [(0.05, 0.0), (0.02, 0.3), (0.0, 0.3)])
def test_intervals_cover_the_truth_95_times_in_100(make_world, seed_noise, item_noise):
    valset, random, covered = make_world().valset, np.random.default_rng(0), 0
    weights = Objective.parse("tasks", None, valset).document_weights(valset)
    for _ in range(600):
        losses = arms(random, {"recommended": 0, "random": 0.1}, 4, seed_noise, item_noise)
        arm = one_rung_verdict(losses, valset, weights)["arms"]["random"]
        covered += arm["low"] < 0.1 < arm["high"]
    assert 0.925 < covered / 600 < 0.975


@pytest.mark.parametrize(
    ("rivals", "beats", "chosen", "words"),
    [
        ({"best_measured": 0.0, "random": 0.5, "top_a": 0.3}, True, "recommended", "beats every baseline"),
        ({"best_measured": 0.0, "random": 0.5, "top_a": 0.0}, False, "recommended", "not ahead"),
        (
            {"best_measured": -0.3, "random": 0.5, "top_a": -0.6},
            False,
            "top_a",
            "a baseline's selection, because top_a",
        ),
        ({"best_measured": 0.0, "random": -0.5, "top_a": 0.3}, False, "random", "it is ahead of recommended"),
        (
            {"best_measured": -0.6, "random": 0.5, "top_a": -0.3},
            True,
            "best_measured",
            "strongest baseline, top_a: +0.",
        ),
        ({"best_measured": -0.3, "random": 0.5, "top_a": 0.3}, True, "best_measured", "best measured recipe beats"),
    ],
)
def test_the_verdict_says_what_the_intervals_show(make_world, rivals, beats, chosen, words):
    losses = arms(np.random.default_rng(0), {"recommended": 0.0} | rivals)
    verdict = one_rung_verdict(losses, make_world().valset, np.full(400, 1 / 400))
    assert (verdict["beats_baselines"], verdict["chosen"]) == (beats, chosen)
    assert words in verdict["summary"]
    assert verdict["arms"]["random"]["loss"] == pytest.approx(losses["random"].mean())


@pytest.mark.parametrize("noise", ["passages", "three seeds"])
@pytest.mark.parametrize("shape", [name for name in SHAPES if "skewed" not in name])
def test_intervals_cover_the_truth_on_awkward_targets(shape, noise):
    assert coverage(SHAPES[shape], NOISES[noise], 400) >= 0.92  # 95%, less 2.75 standard errors


@pytest.mark.parametrize("name", ["12 equal arms", "One of six baselines is equal"])
def test_early_stops_seldom_give_a_false_claim(name):
    *errors, _ = verdicts(SHAPES["CORE-like"], SIX_SEEDS, CONTESTS[name][0], 60).values()
    assert max(errors) <= 0.05


def test_early_stops_save_proxies_and_keep_the_win():
    wins, *_, trained = verdicts(SHAPES["CORE-like"], SIX_SEEDS, [12, 8, 20, 20, 20, 20], 20).values()
    assert wins >= 0.95 and trained < 0.65


def test_the_token_multiples_interval_covers_the_truth():
    assert multiple_coverage(SHAPES["CORE-like"], SIX_SEEDS, 1.4, 150) >= 0.92


@pytest.mark.parametrize(
    ("gains", "text"),
    [
        ({1: (0.2, 0.1, 0.3), 2: (-0.2, -0.3, -0.1)}, "1.41x (95% interval 1.19x to 1.68x)"),
        ({1: (0.3, 0.2, 0.4), 2: (0.0, -0.2, 0.2)}, "2.00x (95% interval 1.41x to more than 2x)"),
        ({1: (0.9, 0.8, 1.0), 2: (0.6, 0.4, 0.8), 4: (0.3, 0.1, 0.5)}, "more than 4x"),
        ({1: (0.3, 0.2, 0.4), 2: (0.1, -0.2, 0.4)}, "more than 2x (95% interval at least 1.41x)"),
        ({0.5: (-0.2, -0.3, -0.1), 1: (-0.6, -0.7, -0.5)}, "less than 0.5x"),
        (
            {0.5: (0.4, 0.3, 0.5), 1: (0.0, -0.1, 0.1), 2: (-0.2, -0.6, 0.2)},
            "1.00x (95% interval 0.84x to more than 2x)",
        ),
    ],
)
def test_the_token_multiple_as_computed_by_hand(gains, text):
    found = token_multiple({multiple: statistics.Gain(*gain) for multiple, gain in gains.items()})
    assert found["text"] == text and (found["value"] is None) == ("than" in text[:9])


def test_the_headline_names_the_strongest_baseline_and_a_win_takes_them_all(make_world):
    losses = arms(np.random.default_rng(0), {"recommended": 0, "best_measured": 0.1, "random": 0.6, "top_a": 0.3})
    losses["random"] += np.array([[1], [-1], [1], [-1]])
    verdict = one_rung_verdict(losses, make_world().valset, np.full(400, 1 / 400))
    assert (verdict["against"], verdict["beats_baselines"]) == ("top_a", False)
    assert "strongest baseline, top_a" in verdict["summary"] and "told apart from random" in verdict["summary"]
    allowed, plain = verdict["comparisons"]["top_a"], verdict["arms"]["top_a"]
    assert 0 < allowed["low"] < plain["low"] < plain["gain"] == allowed["gain"] < plain["high"] < allowed["high"]


def test_a_written_baseline_is_judged_against_random(make_world):
    losses = arms(np.random.default_rng(0), {"recommended": 0.0, "random": -0.5, "top_a": -0.5})
    losses["random"] += (losses["top_a"] - losses["random"]).mean() + 0.01
    verdict = one_rung_verdict(losses, make_world().valset, np.full(400, 1 / 400))
    assert (verdict["chosen"], verdict["against"]) == ("top_a", "random")
    assert "not clearly ahead of random: +0.010" in verdict["summary"]


def test_a_target_that_is_too_small_is_named(make_world, monkeypatch):
    said, valset = [], make_world().valset
    monkeypatch.setattr(statistics.log, "warning", lambda text, *values: said.append(text % values))
    check_held_out(valset, np.full(400, 1 / 400))
    assert not said
    four = (np.arange(400) < 4) / 4
    check_held_out(valset, four)
    assert "too small" in said[0] and "as 4 passages" in said[0]
    with pytest.raises(QuadmixError, match="one held-out passage"):
        check_held_out(replace(valset, passage=valset.passage // 4), four)


@pytest.mark.parametrize(
    ("mean", "task_weight", "expected"),
    [
        ("documents", None, [4 / 8, 3 / 8, 1 / 8]),
        ("tasks", None, [1 / 3, 1 / 3, 1 / 3]),
        ("categories", None, [1 / 4, 1 / 4, 1 / 2]),
        ("tasks", ["a=3", "b=0"], [3 / 4, 0, 1 / 4]),
    ],
)
def test_objectives_weigh_tasks_as_computed_by_hand(make_world, mean, task_weight, expected):
    valset = make_world().valset
    weights = Objective.parse(mean, task_weight, valset).document_weights(valset)
    np.testing.assert_allclose(np.bincount(valset.task, weights), expected)


def test_spread_and_noise_as_computed_by_hand(make_world):
    valset = make_world().valset
    losses = np.array([[1.0], [2.0], [3.0]]) * (valset.task == 0)
    repeats = losses[:2] + np.array([[0.2], [-0.2]])
    figures = signal_and_noise(valset, Objective.parse("documents", None, valset), losses, repeats)
    assert figures["tasks"]["a"] == pytest.approx({"spread": 1, "noise": 0.02**0.5, "ratio": 50**0.5})
    assert (figures["tasks"]["b"]["ratio"], figures["spread"]) == (0, 0.5)
