"""The default method: optimise recipes under a unigram model, and correct that model by regression on the proxies.

Each proposal is a local search of 120 moves per domain, at one unigram rating per move.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from quadmix.base.arrays import Floats
from quadmix.recipe.recipe import Recipe
from quadmix.search.objective import task_sizes
from quadmix.search.problem import Measured, Problem, Recommendation, folds
from quadmix.search.regression import Regression, features, fit_regression
from quadmix.search.space import Candidate, Space, average

KEEPS_SHARE_LIMITS = True

_AVERAGED = 10  # optima behind the recommendation
_MOVES_PER_DOMAIN = 120


def rounds(proxies: int) -> list[int]:
    """Half to learn how the loss behaves, then two rounds near the best. All are even, for two cores or GPUs."""
    later = proxies // 8 * 2
    return [proxies - 2 * later, later, later] if later else [proxies]


def propose(problem: Problem, measured: Measured, count: int, random: np.random.Generator) -> list[Recipe]:
    if measured.recipes:
        data = _RegressionData.gather(problem, measured)
        candidates = [_optimum(problem, data.resampled_fit(random), random) for _ in range(count)]
    else:
        candidates = _opening(problem, count, random)
    return [problem.space.recipe(candidate) for candidate in candidates]


def recommend(problem: Problem, measured: Measured, random: np.random.Generator) -> Recommendation:
    """The mean of several fits' optima. What they agree on stays, and what one owes to noise fades."""
    data = _RegressionData.gather(problem, measured)
    predicted = np.full(len(measured.recipes), np.nan)
    for fitted, unseen in folds(len(predicted)):
        predicted[unseen] = data.predict(data.fit(fitted), unseen) @ problem.task_weights
    optima = [_optimum(problem, data.resampled_fit(random), random) for _ in range(_AVERAGED)]
    slope = data.fit(np.arange(len(predicted))).slope @ problem.task_weights
    return Recommendation(problem.space.recipe(average(optima)), predicted, {"count_slope": float(slope)})


@dataclass(frozen=True)
class _RegressionData:
    unigram: Floats  # [runs, tasks]
    groups: list[Floats]  # each [runs, features]
    losses: Floats  # [runs, tasks]
    task_weights: Floats

    @classmethod
    def gather(cls, problem: Problem, measured: Measured) -> "_RegressionData":
        selections = [problem.unigram.select_recipe(recipe) for recipe in measured.recipes]
        token_losses = np.array([problem.unigram.token_losses(selection) for selection in selections])
        valset = problem.valset
        means = (valset.task == np.arange(len(valset.tasks))[:, None]) / task_sizes(valset)[valset.task]
        groups = [np.array(group) for group in zip(*map(features, selections), strict=True)]
        return cls(token_losses @ problem.unigram.token_weights(means).T, groups, measured.losses, problem.task_weights)

    def fit(self, runs: NDArray[np.intp]) -> Regression:
        groups = [group[runs] for group in self.groups]
        return fit_regression(self.unigram[runs], groups, self.losses[runs], self.task_weights)

    def resampled_fit(self, random: np.random.Generator) -> Regression:
        runs = len(self.losses)
        return self.fit(random.permutation(runs)[: min(runs - runs // 4, 300)])

    def predict(self, regression: Regression, runs: NDArray[np.intp]) -> Floats:
        return regression.predict(self.unigram[runs], [group[runs] for group in self.groups])


def _opening(problem: Problem, count: int, random: np.random.Generator) -> list[Candidate]:
    """The unigram model's optima for some of the tasks, and others that tell mixture, quality and repeats apart."""
    space, candidates = problem.space, []
    for number in range(count):
        if number % 4 == 0:
            emphasis = random.exponential(size=len(problem.task_weights)) ** min(number, 1)
            candidates.append(optimum := _search(problem, problem.task_weights * emphasis, None, random))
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


def _optimum(problem: Problem, regression: Regression, random: np.random.Generator) -> Candidate:
    weights = problem.task_weights
    return _search(problem, weights * regression.slope, regression.coefficients @ weights, random)


def _search(problem: Problem, slopes: Floats, coefficients: Floats | None, random: np.random.Generator) -> Candidate:
    """Lower Σ slopes [tasks] × the unigram model's task losses + coefficients · features."""
    space, unigram, task = problem.space, problem.unigram, problem.valset.task
    weights = unigram.token_weights(slopes[task] / task_sizes(problem.valset)[task]).astype(np.float32)

    def rate(candidate: Candidate) -> float:
        selection = unigram.select(candidate.weights, space.curves(candidate))
        correction = 0.0 if coefficients is None else np.concatenate(features(selection)) @ coefficients
        return float(weights @ unigram.token_losses(selection)) + float(correction)

    # A filter that helps a little in every domain is hard to reach one domain at a time, so each is also a start.
    starts = [space.natural(), *(space.plain(space.natural_shares, row) for row in np.eye(len(space.criteria)))]
    return _local_search(min(starts, key=rate), space, rate, unigram.ranking_noise * max(slopes.sum(), 0.1), random)


def _local_search(
    start: Candidate, space: Space, rate: Callable[[Candidate], float], noise: float, random: np.random.Generator
) -> Candidate:
    """Try small changes, bold ones first, and keep each that lowers the rating.

    Ranking a domain anew picks other documents of the sample, which may rate better by chance. So such a change must
    gain more than `noise`.
    """
    best, lowest = start, rate(start)
    for size in np.geomspace(1.0, 0.2, _MOVES_PER_DOMAIN * len(space.domains)):
        candidate = space.move(best, random, size)
        margin = noise if candidate.shares is best.shares else noise / 20
        if (rating := rate(candidate)) < lowest - margin:
            best, lowest = candidate, rating
    return best
