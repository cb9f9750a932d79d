"""The default method: optimise recipes under a unigram model, and correct that model by regression on the proxies.

A round finds the optimum of all the evidence, and from there the optima of several refits, one per thread. Each costs
10 to 24 passes over the unigram model's sample.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from quadmix.base.progress import progress
from quadmix.recipe.recipe import Recipe
from quadmix.search.optimise import Goal, Optimum, optimise, within_bounds
from quadmix.search.problem import Measured, Problem, Recommendation, folds
from quadmix.search.space import Candidate, Space, average
from quadmix.search.surrogate import Surrogate

KEEPS_SHARE_LIMITS = True

_AVERAGED = 10  # optima behind the recommendation


def rounds(proxies: int) -> list[int]:
    """Half to learn how the loss behaves, then two rounds near the best. All are even, for two cores or GPUs."""
    later = proxies // 8 * 2
    return [proxies - 2 * later, later, later] if later else [proxies]


def propose(problem: Problem, measured: Measured, count: int, random: np.random.Generator) -> list[Recipe]:
    surrogate = Surrogate(problem, measured)
    if measured.recipes:
        refits = [partial(surrogate.goal, each) for each in random.spawn(count)]
        candidates = [optimum.candidate for optimum in _optima(problem, surrogate.goal(), refits)[1:]]
    else:
        candidates = _opening(problem, surrogate, count, random)
    return [problem.space.recipe(candidate) for candidate in candidates]


def recommend(problem: Problem, measured: Measured, random: np.random.Generator) -> Recommendation:
    """The mean of several refits' optima. What they agree on stays, and what one owes to noise fades."""
    surrogate, predicted = Surrogate(problem, measured), np.full(len(measured.recipes), np.nan)
    for fitted, unseen in folds(len(predicted)):
        predicted[unseen] = surrogate.predict(surrogate.fit(fitted), unseen) @ problem.task_weights
    goal = surrogate.goal()
    whole, *optima = _optima(problem, goal, [partial(surrogate.goal, each) for each in random.spawn(_AVERAGED)])
    mean = average([optimum.candidate for optimum in optima])
    chosen = within_bounds(problem, goal, mean)

    regressions = goal.losses(problem, problem.select(chosen)[0])[1:]
    binding = whole.binding | (goal.losses(problem, problem.select(mean)[0])[1:] > problem.max_regression)
    bounds = [{"regression": value, "binding": bool(binds)} for value, binds in zip(regressions, binding, strict=True)]
    shares = np.array([chosen.shares, *(optimum.candidate.shares for optimum in optima)]).T
    notes = {
        "count_slope": float(surrogate.fit(np.arange(len(predicted))).slope @ problem.task_weights),
        "share_ranges": {
            domain: {"low": row.min(), "high": row.max()}
            for domain, row in zip(problem.space.domains, shares, strict=True)
        },
        "max_regression": {
            "limit": problem.max_regression,
            "binding": bool(binding.any()),
            "general": None if problem.general is None else bounds.pop() | {"measured": measured.general is not None},
            "categories": dict(zip(problem.categories, bounds, strict=True)),
        },
    }
    over = np.flatnonzero((surrogate.regressions(goal) > problem.max_regression).any(1))
    return Recommendation(problem.space.recipe(chosen), predicted, notes, tuple(over.tolist()))


def _optima(problem: Problem, goal: Goal, refits: Sequence[Callable[[], Goal]]) -> list[Optimum]:
    """The optimum of `goal`, and then of each refit's."""
    with progress("Optimising recipes", 2 + len(refits)) as advance:
        first = optimise(problem, goal)
        advance(2)
        return [first, *problem.map(lambda refit: optimise(problem, refit(), first), refits, advance)]


def _opening(problem: Problem, surrogate: Surrogate, count: int, random: np.random.Generator) -> list[Candidate]:
    """The unigram model's optima for some of the tasks, and others that tell mixture, quality and repeats apart."""
    space, tasks, candidates = problem.space, len(problem.task_weights), []
    refits = [partial(surrogate.goal, each, random.exponential(size=tasks)) for each in random.spawn((count - 1) // 4)]
    optima = _optima(problem, surrogate.goal(), refits)
    for number in range(count):
        optimum = optima[number // 4].candidate
        if number % 4 == 0:
            candidates.append(optimum)
        elif number == 2:  # what --max-regression is measured from
            candidates.append(space.natural())
        elif number % 4 == 2:
            candidates.append(_random_candidate(space, random))
        else:  # each criterion in turn, on a good mixture
            criterion = np.arange(len(space.criteria)) == (number // 2) % max(1, len(space.criteria))
            shares = (optimum.shares + space.natural_shares / 4) * random.lognormal(0, 0.3, len(space.domains))
            candidates.append(space.plain(shares, criterion.astype(np.float64), spread=random.uniform(0, 0.5)))
    return candidates


def _random_candidate(space: Space, random: np.random.Generator) -> Candidate:
    domains, criteria = len(space.domains), len(space.criteria)
    weights = random.exponential(size=criteria) * random.exponential(size=(domains, criteria))
    shares = np.sqrt(space.natural_shares) * random.exponential(size=domains)
    plain = space.plain(shares, weights / weights.sum(1, keepdims=True), spread=random.random())
    return replace(plain, boost=random.random() * random.random(domains), sharpness=random.random(domains))
