import numpy as np
import pytest

from benchmarks.plain.search import move
from quadmix.search import guided, paper
from quadmix.search.problem import Measured
from quadmix.search.regression import fit_regression
from quadmix.search.verdict import baselines


def search(world, method, proxies, truth, noise):
    random, measured = np.random.default_rng(0), Measured([], np.empty((0, 3)))
    for count in method.rounds(proxies):
        recipes = measured.recipes + method.propose(world.problem, measured, count, random)
        new = [truth(recipe) + noise * random.normal(size=3) for recipe in recipes[-count:]]
        measured = Measured(recipes, np.vstack([measured.losses, new]))
    return measured, method.recommend(world.problem, measured, random)


def taken(world, recipe):
    return world.documents.select(recipe, world.budget)[1] * world.documents.tokens / world.budget


@pytest.mark.parametrize("budget_share", [0.05, 0.6, 3.0])
def test_every_candidate_keeps_to_its_shares_the_limits_and_the_cap(make_world, budget_share):
    world, random = make_world(budget_share, ["small=0.04"], ["large=0.7"], size=20_000), np.random.default_rng(1)
    candidate = world.space.natural()
    for _ in range(30):
        for _ in range(10):
            candidate = move(world.space, candidate, random, 1.0)
        copies = world.documents.expected_copies(world.space.recipe(candidate))
        np.testing.assert_allclose(world.shares(copies), candidate.shares, atol=0.006)
        assert candidate.shares.sum() == pytest.approx(1) and copies.max() <= 4
        assert candidate.shares[2] >= 0.04 - 1e-9 and candidate.shares[0] <= 0.7 + 1e-9


@pytest.mark.parametrize("seed", range(4))
def test_the_count_model_matches_counts_of_real_draws(make_world, seed):
    world, random = make_world(), np.random.default_rng(seed)
    candidate, valset, unigram = world.space.natural(), world.valset, world.problem.unigram
    for _ in range(15 * seed):
        candidate = move(world.space, candidate, random, 1.0)
    recipe = world.space.recipe(candidate)
    copies, losses = world.documents.select(recipe, world.budget)[1], []
    for _ in range(100):
        drawn = np.floor(copies + random.random(len(copies)))
        seen = np.bincount(world.store, np.repeat(drawn, world.documents.tokens), 3000) + 0.3
        losses.append(-np.log(seen / seen.sum())[valset.tokens[valset.scored]].mean())

    selection = unigram.select_recipe(recipe)
    assert unigram.token_weights(np.full(400, 1 / 400)) @ unigram.token_losses(selection) == pytest.approx(
        np.mean(losses), abs=0.025
    )
    np.testing.assert_allclose(selection.shares, world.shares(copies), atol=0.01)  # a document is 0.003
    quality = taken(world, recipe) @ (world.documents.percentiles - 0.5)
    np.testing.assert_allclose(selection.quality.sum(0), quality, atol=0.02)


def test_guided_search_finds_what_only_the_proxies_can_see(make_world):
    world = make_world()
    worth = world.documents.percentiles[:, 1] + 0.5 * (world.documents.domain == 1)
    _, found = search(world, guided, 16, lambda recipe: -taken(world, recipe) @ worth, noise=0.02)
    tokens = taken(world, found.recipe)
    assert tokens @ world.documents.percentiles[:, 1] > 0.7
    assert tokens[world.documents.domain == 1].sum() > 0.6


def test_the_papers_search_moves_towards_a_useful_domain(make_world):
    world = make_world()

    def truth(recipe):
        return -taken(world, recipe)[world.documents.domain == 1].sum()

    measured, found = search(world, paper, 60, truth, noise=0.01)
    assert truth(found.recipe) < np.quantile(measured.losses[:, 0], 0.15)
    assert np.corrcoef(found.predicted, measured.losses[:, 0])[0, 1] > 0.7


@pytest.mark.parametrize("method", [guided, paper])
def test_cross_validation_never_sees_the_run_it_predicts(make_world, method, monkeypatch):
    monkeypatch.setattr(guided, "_AVERAGED", 1)
    monkeypatch.setattr(paper, "_DRAWS", paper._DRAWS_AT_ONCE)
    world, random = make_world(), np.random.default_rng(0)
    recipes, losses = paper.propose(world.problem, None, 10, random), random.normal(size=(10, 3))
    first = method.recommend(world.problem, Measured(recipes, losses), random).predicted
    losses[3] += 5
    second = method.recommend(world.problem, Measured(recipes, losses), random).predicted
    assert first[3] == second[3] and not np.allclose(first, second)


@pytest.mark.parametrize("method", [guided, paper])
def test_two_proxies_give_a_recipe_but_no_cross_validation(make_world, method):
    world = make_world()
    _, found = search(world, method, 2, lambda recipe: 1.0, noise=0.1)
    assert np.isnan(found.predicted).all() and taken(world, found.recipe).sum() == pytest.approx(1, abs=0.01)


def test_the_papers_draws_have_its_ranges():
    draws = paper.draw_parameters(4000, 3, 2, np.random.default_rng(0))
    np.testing.assert_allclose(draws[..., :2].sum(2), 1)
    np.testing.assert_allclose(draws[..., 2:].mean((0, 1)), [500, 0.05, 0.5, 0.0005], rtol=0.03)
    assert np.corrcoef(draws[:, 0, 0], draws[:, 1, 0])[0, 1] > 0.3  # the global weight is shared


@pytest.mark.parametrize("slope", [0.0, 1.0, 2.0])
def test_the_fit_trusts_counts_as_far_as_they_predict(slope):
    random = np.random.default_rng(0)
    counts, groups = random.normal(size=(60, 4)) / 10, [random.normal(size=(60, size)) for size in (4, 3, 8)]
    truth = 7 + slope * counts + 0.05 * groups[1][:, :1]
    losses = truth + 0.01 * random.normal(size=(60, 4))
    fit = fit_regression(counts[:16], [group[:16] for group in groups], losses[:16], np.full(4, 0.25))
    assert fit.slope.mean() == pytest.approx(slope, abs=0.08)
    assert np.abs(fit.predict(counts, groups) - truth)[16:].mean() < 0.01


def test_a_few_runs_whose_losses_barely_move_are_not_explained_by_cancelling_terms():
    random = np.random.default_rng(0)
    counts = random.normal(size=(4, 1))
    groups = [counts + random.normal(size=(4, size)) / 10 for size in (4, 3, 8)]
    fit = fit_regression(counts, groups, 6 + 0.004 * counts + 1e-4 * random.normal(size=(4, 1)), np.ones(1))
    assert fit.slope == pytest.approx(0.004, rel=0.1) and np.abs(fit.coefficients).max() < 1e-3


def test_baselines_are_a_uniform_sample_and_the_top_of_the_corpus(make_world):
    world = make_world()
    arms, documents = baselines(world.space, world.documents), world.documents
    np.testing.assert_allclose(documents.select(arms["random"], world.budget)[1], 0.1, rtol=0.005)
    order = np.argsort(-documents.percentiles[:, 1])
    top = np.isin(np.arange(len(documents)), order[np.cumsum(documents.tokens[order]) <= world.budget])
    assert np.abs(documents.select(arms["top_second"], world.budget)[1] - top).sum() <= 4
