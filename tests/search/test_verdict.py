import numpy as np
import pytest

from quadmix.search.noise import signal_and_noise
from quadmix.search.objective import Objective
from quadmix.search.verdict import judge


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
        arm = judge(losses, valset, weights)["arms"]["random"]
        covered += arm["low"] < 0.1 < arm["high"]
    assert 0.925 < covered / 600 < 0.975


@pytest.mark.parametrize(
    ("rivals", "beats", "chosen", "words"),
    [
        ({"best_measured": 0.0, "random": 0.5, "top_a": 0.3}, True, "recommended", "beats every baseline"),
        ({"best_measured": 0.0, "random": 0.5, "top_a": 0.0}, False, "recommended", "not ahead"),
        ({"best_measured": -0.3, "random": 0.5, "top_a": -0.6}, False, "top_a", "top_a is clearly better"),
        ({"best_measured": -0.3, "random": 0.5, "top_a": 0.3}, True, "best_measured", "best_measured is clearly"),
    ],
)
def test_the_verdict_says_what_the_intervals_show(make_world, rivals, beats, chosen, words):
    losses = arms(np.random.default_rng(0), {"recommended": 0.0} | rivals)
    verdict = judge(losses, make_world().valset, np.full(400, 1 / 400))
    assert (verdict["beats_baselines"], verdict["chosen"]) == (beats, chosen)
    assert words in verdict["summary"]
    assert verdict["arms"]["random"]["loss"] == pytest.approx(losses["random"].mean())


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
