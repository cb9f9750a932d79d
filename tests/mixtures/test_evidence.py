import numpy as np
import pytest

import quadmix
from benchmarks.fit import real_runs
from quadmix.mixtures.evidence import plausible_optima, ranking_skill, shrink
from quadmix.mixtures.law import fit_law
from quadmix.mixtures.optimum import best_mixture
from quadmix.mixtures.posterior import draw_posterior
from quadmix.search.limits import ShareLimits
from tests.mixtures.samples import planted

WORTH = np.array([3.0, 2, 1, 1, 0.5])
FREE = ShareLimits(np.zeros(5), np.ones(5))


def noisy_runs(random, runs=40, tasks=1, noise=0.01):
    shares = random.dirichlet(np.full(5, 0.7), runs)
    return shares, np.tile((4 - np.log(np.sqrt(shares) @ WORTH) + random.normal(0, noise, runs))[:, None], tasks)


def optima_of(shares, losses, limits=FREE):
    law, weights = fit_law(shares, losses), np.full(losses.shape[1], 1 / losses.shape[1])
    optimum = best_mixture(law, weights, limits)
    return optimum, plausible_optima(draw_posterior(law, shares, losses, weights), optimum, limits)


def test_ranges_cover_the_planted_optimum_and_match_the_spread_of_repeated_fits():
    random, truth = np.random.default_rng(0), WORTH**2 / (WORTH @ WORTH)
    optimum, optima = map(np.array, zip(*(optima_of(*noisy_runs(random, 150)) for _ in range(30)), strict=True))
    low, high = np.quantile(optima, [0.05, 0.95], axis=1)
    assert 0.8 <= ((low <= truth) & (truth <= high)).mean() <= 0.98
    assert optima.std(axis=1).mean(axis=0) == pytest.approx(optimum.std(axis=0), rel=0.4)


def test_copies_of_a_task_add_no_certainty():
    one, many = (optima_of(*noisy_runs(np.random.default_rng(1), tasks=tasks))[1].std(axis=0) for tasks in (1, 9))
    assert many == pytest.approx(one, rel=0.2)


def test_plausible_optima_are_mixtures_within_the_limits():
    limits = ShareLimits(np.array([0, 0, 0, 0.2, 0]), np.array([0.3, 1, 1, 1, 0]))
    optima = optima_of(*noisy_runs(np.random.default_rng(2), runs=8, noise=0.05), limits)[1]
    assert optima.sum(axis=1) == pytest.approx(1)
    assert ((limits.low <= optima) & (optima <= limits.high)).all()


def test_shrinking_by_hand():
    optimum, natural, limits = np.array([0.6, 0.4]), np.array([0.4, 0.6]), ShareLimits(np.zeros(2), np.ones(2))

    def first(error, skill=1.0):
        return shrink(optimum, optimum + np.array([[error, -error], [-error, error]]), natural, skill, limits)[0]

    assert (first(0), first(0.3), first(0, skill=0), first(0, skill=0.5)) == pytest.approx((0.6, 0.4, 0.4, 0.5))
    assert first(0.1) == pytest.approx(0.4 + 0.2 * (1 - 1 / 2**2), abs=0.02)
    assert [ranking_skill(*case) for case in [(0.5, 14), (-0.9, 99), (None, 9)]] == pytest.approx([0.75, 0, 0])


def test_a_domain_that_one_lucky_run_used_stays_near_its_natural_share(tables):
    random = np.random.default_rng(0)
    shares = np.pad(random.dirichlet(np.ones(3), 60), [(0, 0), (0, 1)])
    shares[0] = 0.98 * shares[0] + [0, 0, 0, 0.02]
    losses = planted(shares[:, :3]) + random.normal(0, 0.03, (60, 1))
    losses[0] = planted(shares[:1, :3]) - 0.05
    paths = tables(shares=shares, losses=losses, domains=("web", "books", "code", "rare"))
    result = quadmix.fit(*paths)
    rare = result.domains["rare"]
    assert rare["runs"] == 1 and rare["share"] < 0.01 < 0.03 < rare["law_share"] < rare["high"]
    assert all(row["low"] <= row["share"] <= row["high"] for row in result.domains.values())
    assert "say little about 'rare'" in " ".join(result.notes)
    assert quadmix.fit(*paths, seed=7).mixture == result.mixture


def test_losses_that_are_only_noise_leave_the_natural_mixture(tables):
    counts, moved = {"web": 80, "books": 15, "code": 5}, []
    for seed in range(5):
        paths = tables(losses=np.random.default_rng(seed).normal(size=(40, 2)))
        moved.append(abs(quadmix.fit(*paths, domain_tokens=counts, tokens=10).mixture["web"] - 0.8))
    assert np.median(moved) < 1e-9 and np.mean(moved) < 0.1


def test_olmixs_domain_of_one_run_gets_little(shared_data):
    runs = real_runs(shared_data, "Olmix full")
    limits, rare = ShareLimits.parse(None, None, runs.domains), runs.domains.index("s2pdf:fashion_beauty")
    optimum, optima = optima_of(runs.shares, runs.losses, limits)
    assert shrink(optimum, optima, runs.shares.mean(axis=0), 1.0, limits)[rare] < 0.01 < optimum[rare]
