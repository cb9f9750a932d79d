"""Find the candidate with the lowest predicted loss, within `--max-regression` on the bounded losses.

Each step linearises the loss at the present candidate and moves all domains at once, by steps that shrink. The bounded
losses join it with Lagrange multipliers. A step costs one pass over the sample, however many domains there are.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from quadmix.base.arrays import Floats
from quadmix.search.problem import Problem
from quadmix.search.regression import features
from quadmix.search.space import Candidate, average
from quadmix.search.steps import Steps, best_single_criterion
from quadmix.search.unigram import SelectionStats
from quadmix.search.worth import Worth

_FROM_RANDOM = np.r_[np.ones(4), np.geomspace(1.0, 0.05, 20)]  # the steps' sizes
_FROM_OPTIMUM = np.geomspace(0.6, 0.06, 10)
_DROPPED = 0.02  # of a domain's natural share: one that ends below this gets nothing
_MULTIPLIERS = (0.003, 100.0)  # the least can still grow within the steps


@dataclass(frozen=True)
class Goal:
    """Losses as functions of a selection, less a random selection's. The first is lowered, and the rest are bounded."""

    token_weights: Floats  # [losses, words]
    coefficients: Floats  # [losses, features]

    def losses(self, problem: Problem, selection: SelectionStats) -> Floats:
        ours, random = (
            self.token_weights @ problem.unigram.token_losses(each) + self.coefficients @ np.concatenate(features(each))
            for each in (selection, problem.at_random)
        )
        return ours - random


@dataclass(frozen=True)
class Optimum:
    candidate: Candidate
    multipliers: Floats  # [losses − 1], what a nat of each bounded loss costs in the first

    @property
    def binding(self) -> NDArray[np.bool_]:
        return self.multipliers > 5 * _MULTIPLIERS[0]


def optimise(problem: Problem, goal: Goal, start: Optimum | None = None) -> Optimum:
    """`start` is the optimum of a similar goal, from which fewer steps are needed."""
    space, limit = problem.space, problem.max_regression
    candidate = start.candidate if start else space.natural()
    multipliers = start.multipliers if start else np.full(len(goal.coefficients) - 1, 0.3)
    least = np.clip(_DROPPED / 2 * space.natural_shares, space.limits.low, space.limits.high)
    candidate = replace(candidate, shares=space.limits.project(np.maximum(candidate.shares, least)))
    steps, path = Steps(problem, least), []
    for number, size in enumerate(_FROM_OPTIMUM if start else _FROM_RANDOM):
        selection, copies = problem.select(candidate)
        path.append((candidate, losses := goal.losses(problem, selection)))
        # A multiplier follows where its loss is heading, both summed over the steps and at once. That damps the swings.
        heading = 2 * losses - path[max(number - 1, 0)][1]
        excess = np.clip((heading[1:] - limit) / max(limit, 0.02), -1.5, 1)
        multipliers = np.clip(multipliers * np.exp(0.4 * excess), *_MULTIPLIERS)
        mix = np.r_[1, multipliers * np.exp(0.6 * excess)]
        worth = Worth(problem, mix @ goal.token_weights, mix @ goal.coefficients, selection, copies)
        if len(space.criteria) > 1:
            candidate = candidate if start or number else best_single_criterion(candidate, worth)
            candidate = steps.move_weights(candidate, worth, size, together=number % 2 == 1)
        candidate = steps.move_amounts(candidate, worth, size)
    path.append((candidate, goal.losses(problem, problem.select(candidate)[0])))
    # A nearly linear loss can swing to the end, so this is the last candidate that is about as good as any on the way.
    # One that is over the bound counts as if it were mixed with a random selection.
    gains = np.array([-losses[0] * (limit + 1e-9) / (max(limit, *losses[1:]) + 1e-9) for _, losses in path])
    candidate = path[np.flatnonzero(gains >= gains.max() - 0.05 * abs(gains.max()))[-1]][0]
    kept = np.where(candidate.shares < _DROPPED * space.natural_shares, 0, candidate.shares)
    return Optimum(within_bounds(problem, goal, replace(candidate, shares=space.limits.project(kept))), multipliers)


def within_bounds(problem: Problem, goal: Goal, candidate: Candidate) -> Candidate:
    """The candidate, mixed with as little of a random selection as its bounded losses need."""

    def mixed(part: float) -> Candidate:
        return average([candidate, problem.space.natural()], np.array([1 - part, part]))

    def allowed(trial: Candidate) -> bool:
        return bool((goal.losses(problem, problem.select(trial)[0])[1:] <= problem.max_regression).all())

    if allowed(candidate):
        return candidate
    low, high = 0.0, 1.0  # roots of the part, which is usually small
    for _ in range(6):
        middle = (low + high) / 2
        low, high = (low, middle) if allowed(mixed(middle**2)) else (middle, high)
    return mixed(high**2)
