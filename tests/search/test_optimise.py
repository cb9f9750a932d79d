from dataclasses import replace

import numpy as np
import pytest

from benchmarks.plain.search import PlainUnigramModel, move
from benchmarks.search import NOTHING, gain, made_up, whole_search
from quadmix.search import guided
from quadmix.search.limits import ShareLimits
from quadmix.search.optimise import optimise
from quadmix.search.problem import Measured
from quadmix.search.regression import feature_slopes, features
from quadmix.search.surrogate import Surrogate


def small(domains=6, criteria=3, seed=0, documents=6000):
    return made_up(domains, criteria, documents, 60, seed=seed, vocabulary=2000, items=400)


@pytest.fixture(scope="module")
def sample():
    return small()


def optimum(problem):
    return optimise(problem, Surrogate(problem, NOTHING).goal())


def losses(problem, recipe):
    """The objective, the five categories and general text, less a random selection's."""
    return Surrogate(problem, NOTHING).goal().losses(problem, problem.unigram.select_recipe(recipe))


def wandered(space, seed):
    candidate, random = space.natural(), np.random.default_rng(seed)
    for _ in range(80):
        candidate = move(space, candidate, random, 1.0)
    return candidate


@pytest.mark.parametrize("seed", range(3))
def test_a_selection_is_the_plain_models(sample, seed):
    sample = replace(sample, general=None)
    problem = sample.problem()
    candidate = wandered(problem.space, seed)
    plain = sample.model(PlainUnigramModel, sample.target).select(candidate.weights, problem.space.curves(candidate))
    for name, values in vars(problem.select(candidate)[0]).items():
        np.testing.assert_allclose(values, getattr(plain, name), rtol=1e-3, atol=0.01 if name == "repeated" else 1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_the_documents_values_are_the_gradient_of_the_loss(sample, seed):
    problem = sample.problem()
    space, unigram, weights = problem.space, problem.unigram, Surrogate(problem, NOTHING).goal().token_weights[0]
    candidate = wandered(space, seed)
    other = replace(candidate, shares=candidate.shares * 1.02)
    (before, copies), (after, more) = problem.select(candidate), problem.select(other)
    fall = unigram.token_losses(before) - unigram.token_losses(replace(after, shares=before.shares))
    counted, present = unigram.values(weights, before, copies)
    linear = unigram.amounts @ (counted * (more - copies) + present * (np.minimum(more, 1) - np.minimum(copies, 1)))
    assert linear == pytest.approx(weights @ fall, rel=0.03)

    coefficients = np.random.default_rng(seed).normal(size=sum(map(len, features(before))))
    changes = after.shares - before.shares, after.quality - before.quality, after.repeated - before.repeated
    linear = sum(
        (slope * change).sum() for slope, change in zip(feature_slopes(before, coefficients), changes, strict=True)
    )
    exact = coefficients @ (np.concatenate(features(after)) - np.concatenate(features(before)))
    assert linear == pytest.approx(exact, abs=5e-4)


def test_the_optimum_is_as_good_as_the_plain_one_on_unseen_documents(sample):
    problem, unseen = sample.problem(), small(seed=1).problem()
    ours, plain = optimum(problem).candidate, sample.plain_optimum(problem.space)
    assert gain(unseen, ours) > 0.98 * gain(unseen, plain) > 0.1
    assert (ours.shares @ ours.weights)[0] > 0.7 and ours.shares @ ours.spread < 0.05


def test_many_small_domains_learn_the_scores_together():
    problem, unseen = (small(120, 6, seed).problem() for seed in (0, 1))
    found, space = optimum(problem).candidate, problem.space
    assert (found.shares @ found.weights)[2:].sum() < 0.1
    assert gain(unseen, found) > gain(unseen, space.plain(space.natural_shares, np.eye(6)[0]))


def test_scores_that_tell_nothing_cost_nothing_on_unseen_documents():
    def blind(sample):
        documents = sample.documents
        return replace(sample, documents=replace(documents, percentiles=documents.percentiles[::-1].copy())).problem()

    problem, unseen = blind(small()), blind(small(seed=1, documents=6000))
    found = optimum(problem).candidate
    assert gain(unseen, found) > gain(unseen, replace(found, spread=np.ones(6))) - 0.02


@pytest.mark.parametrize(
    ("domains", "criteria", "supply"), [(1, 2, 20), (4, 0, 20), (4, 1, 1), (5, 3, 0.3), (400, 2, 20)]
)
def test_an_optimum_keeps_to_the_budget_the_limits_and_the_bound(domains, criteria, supply):
    sample = small(domains, criteria, documents=600)  # of 400 domains, many have no document
    problem = replace(sample, supply=sample.supply * supply / 20).problem(max_regression=0.03)
    space = problem.space
    limits = ShareLimits.parse(0.2 / domains * (domains < 9), None, space.domains, 4 * space.supply)
    problem = replace(problem, space=replace(space, limits=limits))
    found = optimum(problem).candidate
    assert found.shares.sum() == pytest.approx(1) and problem.space.allows(space.recipe(found))
    assert (Surrogate(problem, NOTHING).goal().losses(problem, problem.select(found)[0])[1:] <= 0.03).all()


def test_a_tighter_bound_costs_more_of_the_target_and_is_used_up(sample):
    gains = []
    for limit in (1e9, 0.04, 0.01):
        found = optimum(problem := sample.problem(limit))
        target, *_, general = losses(problem, problem.space.recipe(found.candidate))
        assert found.binding.tolist() == [False] * 5 + [limit < 1]
        assert 0.5 * limit < general < 1.1 * limit or (limit > 1 and general > 0.05)
        gains.append(-target)
    assert gains[0] > gains[1] > gains[2] > 0


def test_one_category_cannot_be_given_up_for_the_others(sample):
    """The last category is general text, and has little weight."""
    task = np.full(40, 5, np.int32)
    target, part, names = sample.target, sample.general.take(np.arange(40)), (*sample.target.tasks, "other")
    tokens, tasks = np.r_[target.tokens, part.tokens], np.r_[target.task, task]
    offsets = np.arange(0, len(tokens) + 1, 16)
    target = type(target)(tokens, np.arange(len(tokens)) % 16 > 0, offsets, tasks, tasks < 0, names, names, {})
    for limit, (low, high) in ((1e9, (0.02, 1)), (0.005, (-0.02, 0.007))):
        problem = replace(sample, target=target, general=None).problem(limit)
        assert low < losses(problem, problem.space.recipe(optimum(problem).candidate))[-1] < high


def test_the_bound_follows_the_proxies_where_they_differ_from_the_unigram_model(sample, monkeypatch):
    monkeypatch.setattr(guided, "_AVERAGED", 2)
    problem, random = sample.problem(0.05), np.random.default_rng(0)
    recipes = guided.propose(problem, NOTHING, 12, random)
    counted = np.array([losses(problem, recipe) for recipe in recipes])
    general = 3 * counted[:, -1] + random.normal(0, 0.001, 12)
    measured = Measured(recipes, counted[:, 1:-1] + random.normal(0, 0.001, (12, 5)), general)
    found = guided.recommend(problem, measured, random)
    record = found.notes["max_regression"]
    assert record["binding"] and record["general"]["binding"] and record["general"]["measured"]
    assert 0.03 < 3 * losses(problem, found.recipe)[-1] < 0.055 and record["general"]["regression"] <= 0.05
    worst = np.column_stack([measured.losses - measured.losses[2], general - general[2]]).max(1)
    assert 0 in found.over_bound and found.over_bound == tuple(np.flatnonzero(worst > 0.05))
    surrogate = Surrogate(problem, measured)
    assert not surrogate.allows(recipes[0]) and surrogate.allows(recipes[2])


def test_threads_change_nothing_and_each_share_lies_in_its_range(sample, monkeypatch):
    monkeypatch.setattr(guided, "_AVERAGED", 3)
    problem = sample.problem()
    one, three = (whole_search(replace(problem, threads=threads), 8) for threads in (1, 3))
    assert one.recipe.to_json() == three.recipe.to_json() and one.notes == three.notes
    low, high = np.array([[row["low"], row["high"]] for row in one.notes["share_ranges"].values()]).T
    shares = problem.unigram.select_recipe(one.recipe).shares
    assert (low - 0.005 <= shares).all() and (shares <= high + 0.005).all() and 0.01 < (high - low).max() < 0.4
    assert not one.notes["max_regression"]["binding"]
