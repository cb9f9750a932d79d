"""The default method: screen recipes on counts, measure a spread of them, and let the proxies correct the counts."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from quadmix.base.arrays import Floats
from quadmix.recipe.recipe import Recipe
from quadmix.search.objective import task_sizes
from quadmix.search.optimise import improve
from quadmix.search.problem import Measured, Problem, Recommendation, folds
from quadmix.search.regression import Regression, features, fit_regression
from quadmix.search.space import Candidate, Space, average

KEEPS_SHARE_LIMITS = True

_AVERAGED = 10  # optima behind the recommendation


def rounds(proxies: int) -> list[int]:
    """Half to learn how the loss behaves, then two rounds near the best. All are even, for two cores or GPUs."""
    later = proxies // 8 * 2
    return [proxies - 2 * later, later, later] if later else [proxies]


def propose(problem: Problem, measured: Measured, count: int, random: np.random.Generator) -> list[Recipe]:
    if measured.recipes:
        evidence = _Evidence.gather(problem, measured)
        candidates = [_optimum(problem, evidence.resampled_fit(random), random) for _ in range(count)]
    else:
        candidates = _opening(problem, count, random)
    return [problem.space.recipe(candidate) for candidate in candidates]


def recommend(problem: Problem, measured: Measured, random: np.random.Generator) -> Recommendation:
    """The mean of several fits' optima. What they agree on stays, and what one owes to noise fades."""
    evidence = _Evidence.gather(problem, measured)
    predicted = np.full(len(measured.recipes), np.nan)
    for fitted, unseen in folds(len(predicted)):
        predicted[unseen] = evidence.predict(evidence.fit(fitted), unseen) @ problem.task_weights
    optima = [_optimum(problem, evidence.resampled_fit(random), random) for _ in range(_AVERAGED)]
    slope = evidence.fit(np.arange(len(predicted))).slope @ problem.task_weights
    return Recommendation(problem.space.recipe(average(optima)), predicted, {"count_slope": float(slope)})


@dataclass(frozen=True)
class _Evidence:
    counts: Floats  # [runs, tasks]
    groups: list[Floats]  # each [runs, features]
    losses: Floats  # [runs, tasks]
    task_weights: Floats

    @classmethod
    def gather(cls, problem: Problem, measured: Measured) -> "_Evidence":
        selections = [problem.counts.select_recipe(recipe) for recipe in measured.recipes]
        word_losses = np.array([problem.counts.word_losses(selection) for selection in selections])
        valset = problem.valset
        means = (valset.task == np.arange(len(valset.tasks))[:, None]) / task_sizes(valset)[valset.task]
        groups = [np.array(group) for group in zip(*map(features, selections), strict=True)]
        return cls(word_losses @ problem.counts.word_weights(means).T, groups, measured.losses, problem.task_weights)

    def fit(self, runs: NDArray[np.intp]) -> Regression:
        groups = [group[runs] for group in self.groups]
        return fit_regression(self.counts[runs], groups, self.losses[runs], self.task_weights)

    def resampled_fit(self, random: np.random.Generator) -> Regression:
        runs = len(self.losses)
        return self.fit(random.permutation(runs)[: min(runs - runs // 4, 300)])

    def predict(self, regression: Regression, runs: NDArray[np.intp]) -> Floats:
        return regression.predict(self.counts[runs], [group[runs] for group in self.groups])


def _opening(problem: Problem, count: int, random: np.random.Generator) -> list[Candidate]:
    """Recipes that the counts like for some of the tasks, and others that tell mixture, quality and repeats apart."""
    space, candidates = problem.space, []
    for number in range(count):
        if number % 4 == 0:
            stress = random.exponential(size=len(problem.task_weights)) ** min(number, 1)
            candidates.append(liked := _search(problem, problem.task_weights * stress, None, random))
        elif number % 4 == 2:
            candidates.append(_wild(space, random))
        else:  # each criterion in turn, on a good mixture
            turn = np.arange(len(space.criteria)) == (number // 2) % max(1, len(space.criteria))
            shares = (liked.shares + space.natural_shares / 4) * random.lognormal(0, 0.3, len(space.domains))
            candidates.append(space.plain(shares, turn.astype(np.float64), spread=random.uniform(0, 0.5)))
    return candidates


def _wild(space: Space, random: np.random.Generator) -> Candidate:
    domains, criteria = len(space.domains), len(space.criteria)
    weights = random.exponential(size=criteria) * random.exponential(size=(domains, criteria))
    shares = np.sqrt(space.natural_shares) * random.exponential(size=domains)
    plain = space.plain(shares, weights / weights.sum(1, keepdims=True), spread=random.random())
    return replace(plain, boost=random.random() * random.random(domains), sharpness=random.random(domains))


def _optimum(problem: Problem, regression: Regression, random: np.random.Generator) -> Candidate:
    weights = problem.task_weights
    return _search(problem, weights * regression.slope, regression.coefficients @ weights, random)


def _search(problem: Problem, slopes: Floats, coefficients: Floats | None, random: np.random.Generator) -> Candidate:
    """Lower Σ slopes [tasks] × the count model's task losses + coefficients · features."""
    space, counts, task = problem.space, problem.counts, problem.valset.task
    words = counts.word_weights(slopes[task] / task_sizes(problem.valset)[task]).astype(np.float32)

    def rate(candidate: Candidate) -> float:
        selection = counts.select(candidate.weights, space.curves(candidate))
        correction = 0.0 if coefficients is None else np.concatenate(features(selection)) @ coefficients
        return float(words @ counts.word_losses(selection)) + float(correction)

    # A filter that helps a little in every domain is hard to reach one domain at a time, so each is also a start.
    starts = [space.natural(), *(space.plain(space.natural_shares, row) for row in np.eye(len(space.criteria)))]
    return improve(min(starts, key=rate), space, rate, counts.luck * max(slopes.sum(), 0.1), random)
