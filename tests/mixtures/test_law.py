import numpy as np
import pytest
from scipy.optimize import approx_fprime, minimize
from scipy.stats import spearmanr

from benchmarks.plain.fit import pooled_law
from quadmix.mixtures.law import PooledLaw, _linearise, fit_law, held_out_predictions
from quadmix.mixtures.optimum import best_mixture, distances, usual_distance
from quadmix.search.agreement import agreement, spearman
from quadmix.search.limits import ShareLimits


def random_law(random, tasks=3, domains=6):
    return PooledLaw(
        offset=random.uniform(2, 5, tasks),
        slope=random.uniform(0.2, 1, tasks),
        floor=np.full(tasks, 1e-4),
        weight=random.lognormal(0, 1.5, (tasks, domains)),
        power=random.uniform(0.3, 0.8, (tasks, 1)).repeat(domains, axis=1),
    )


def r2(predicted, truth):
    return (1 - ((predicted - truth) ** 2).mean(axis=0) / truth.var(axis=0)).min()


def test_predictions_and_gradient_match_the_plain_law():
    random = np.random.default_rng(0)
    law, shares, weights = random_law(random), random.dirichlet(np.ones(6)), random.dirichlet(np.ones(3))

    def plain(x):
        return np.array([pooled_law(*task, x) for task in zip(*vars(law).values(), strict=True)])

    value, gradient = law.objective(shares, weights)
    assert law.predict(shares[None])[0] == pytest.approx(plain(shares))
    assert value == pytest.approx(plain(shares) @ weights)
    assert gradient == pytest.approx(approx_fprime(shares, lambda x: plain(x) @ weights), rel=1e-4)


def test_jacobian_matches_finite_differences():
    random = np.random.default_rng(0)
    theta, relative = random.normal(size=12), 4 * random.dirichlet(np.ones(4), 7).T
    numeric = approx_fprime(theta, lambda t: t[0] + _linearise(t[None], relative)[0][0])
    _, jacobian = _linearise(theta[None], relative)
    assert jacobian[0] == pytest.approx(numeric.T, abs=1e-5)


@pytest.mark.parametrize("concentration", [0.3, 3, 300])
def test_a_planted_law_is_recovered_from_sparse_or_narrow_mixtures(concentration):
    random = np.random.default_rng(1)
    shares = random.dirichlet(np.full(6, concentration), 260)
    truth = random_law(random).predict(shares)
    noisy = truth[:60] + 0.05 * truth.std(axis=0) * random.normal(size=(60, 3))
    assert r2(fit_law(shares[:60], noisy).predict(shares[60:]), truth[60:]) > 0.99


@pytest.mark.parametrize("shape", [np.exp, np.positive], ids=["log-linear", "linear"])
def test_other_smooth_laws_are_followed(shape):
    random = np.random.default_rng(2)
    shares = random.dirichlet(np.ones(5), 260)
    truth = shape(shares @ random.normal(size=(5, 4)))
    assert r2(fit_law(shares[:60], truth[:60]).predict(shares[60:]), truth[60:]) > 0.97


def test_diverged_runs_and_missing_losses_do_not_bend_the_law():
    random = np.random.default_rng(3)
    shares = random.dirichlet(np.ones(6), 260)
    truth = random_law(random).predict(shares)
    damaged = np.where(random.random((60, 3)) < 0.15, np.nan, truth[:60])
    damaged[0], damaged[1] = 11.0, 1e30
    assert r2(fit_law(shares[:60], damaged).predict(shares[60:]), truth[60:]) > 0.99


def test_units_and_other_losses_do_not_change_a_fit():
    random = np.random.default_rng(4)
    shares = random.dirichlet(np.ones(6), 30)
    losses = random_law(random).predict(shares) + 0.02 * random.normal(size=(30, 3))
    alone = fit_law(shares, 1000 * losses[:, :1] - 7).predict(shares)
    assert (alone + 7) / 1000 == pytest.approx(fit_law(shares, losses).predict(shares)[:, :1])


def test_a_run_and_its_repeats_never_inform_their_own_held_out_prediction():
    random = np.random.default_rng(5)
    shares = np.tile(random.dirichlet(np.ones(6), 20), (2, 1))
    losses = random_law(random).predict(shares)
    changed = losses.copy()
    changed[[3, 23]] += 0.1
    before, after = held_out_predictions(shares, losses, 0), held_out_predictions(shares, changed, 0)
    assert (before[[3, 23]] == after[[3, 23]]).all()
    assert not np.allclose(before, after)


def test_noise_gets_no_held_out_credit():
    random = np.random.default_rng(6)
    shares, losses = random.dirichlet(np.ones(12), 40), random.normal(size=(40, 20))
    held_out = held_out_predictions(shares, losses, 0)
    figures = [agreement(*pair) for pair in zip(held_out.T, losses.T, strict=True)]
    assert np.mean([figure["r2"] for figure in figures]) < 0
    assert np.mean([figure["spearman"] for figure in figures]) < 0.1


def test_spearman_matches_scipy_with_ties():
    first, second = np.random.default_rng(7).integers(0, 6, (2, 40)).astype(float)
    assert spearman(first, second) == pytest.approx(spearmanr(first, second).statistic)


@pytest.mark.parametrize("seed", range(20))
def test_best_mixture_is_as_good_as_slsqp_within_the_limits(seed):
    random = np.random.default_rng(seed)
    law, weights, inside = random_law(random), random.dirichlet(np.ones(3)), random.dirichlet(np.ones(6))
    limits = ShareLimits(inside * (random.random(6) < 0.3), np.where(random.random(6) < 0.5, inside * 1.2, 1.0))
    best = best_mixture(law, weights, limits)
    oracle = minimize(
        lambda x: law.predict(x[None])[0] @ weights,
        inside,
        bounds=list(zip(limits.low, limits.high, strict=True)),
        constraints={"type": "eq", "fun": lambda x: x.sum() - 1},
        tol=1e-10,
    )
    assert best.sum() == pytest.approx(1)
    assert (limits.low <= best).all() and (best <= limits.high).all()
    assert law.objective(best, weights)[0] <= oracle.fun + 1e-6


def test_distances_by_hand():
    shares = np.array([[1.0, 0], [0.9, 0.1], [0.9, 0.1], [0.5, 0.5], [0.2, 0.8]])
    assert distances(np.array([0.6, 0.4]), shares) == pytest.approx([0.4, 0.3, 0.3, 0.1, 0.4])
    assert usual_distance(shares) == pytest.approx(0.2)
