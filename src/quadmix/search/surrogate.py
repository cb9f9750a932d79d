"""What the search believes of a recipe's losses: the unigram model, corrected by regression on the measured proxies.

Its outputs are the target's tasks, and then general text if the problem has any. Building it rates every measured
recipe once, and a fit takes milliseconds.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from quadmix.base.arrays import Floats
from quadmix.recipe.recipe import Recipe
from quadmix.search.optimise import Goal
from quadmix.search.problem import Measured, Problem
from quadmix.search.regression import Regression, features, fit_regression

_MOST_RUNS = 300  # in a refit, whose cost is cubic in them


class Surrogate:
    def __init__(self, problem: Problem, measured: Measured) -> None:
        self._problem, self._measured = problem, measured
        task, general = problem.valset.task, np.empty(0) if problem.general is None else problem.general
        self._output = np.r_[task, np.full(len(general), len(problem.valset.tasks))]  # of each item
        self._item_weights = np.r_[np.ones(len(task)), general]
        self._selections = problem.map(problem.unigram.select_recipe, measured.recipes)
        self._groups = [np.array(group) for group in zip(*map(features, self._selections), strict=True)]
        token_weights = problem.unigram.token_weights(self._means(self._item_weights))
        # [runs, outputs]
        self._unigram = np.array([token_weights @ problem.unigram.token_losses(each) for each in self._selections])

    def fit(self, runs: NDArray[np.intp]) -> Regression:
        """Of the tasks."""
        weights, groups = self._problem.task_weights, [group[runs] for group in self._groups]
        return fit_regression(self._unigram[runs, : len(weights)], groups, self._measured.losses[runs], weights)

    def predict(self, regression: Regression, runs: NDArray[np.intp]) -> Floats:
        return regression.predict(self._unigram[runs, : len(regression.slope)], [group[runs] for group in self._groups])

    def goal(self, random: np.random.Generator | None = None, emphasis: Floats | float = 1.0) -> Goal:
        """From all the evidence, with `emphasis` on each task. With `random` it is a refit: on three quarters of the
        proxies, and with the items reweighted to vary as much as three quarters of them would."""
        problem, runs, item_weights = self._problem, np.arange(len(self._selections)), self._item_weights
        if random:
            runs = random.permutation(runs)[: min(len(runs) - len(runs) // 4, _MOST_RUNS)]
            item_weights = item_weights * random.gamma(3, size=len(item_weights))
        losses, tasks = problem.loss_weights.copy(), len(problem.task_weights)
        losses[0, :tasks] *= emphasis / (emphasis * problem.task_weights).sum()
        # What no proxy has measured is left to the unigram model.
        slopes = np.ones(losses.shape[1])
        coefficients = np.zeros((sum(map(len, features(problem.at_random))), len(slopes)))
        if len(runs):
            fit = self.fit(runs)
            slopes[:tasks], coefficients[:, :tasks] = fit.slope, fit.coefficients
        if len(runs) and (general := self._measured.general) is not None:
            groups = [group[runs] for group in self._groups]
            fit = fit_regression(self._unigram[runs, tasks:], groups, general[runs, None], np.ones(1))
            slopes[tasks:], coefficients[:, tasks:] = fit.slope, fit.coefficients
        return Goal(losses * slopes @ problem.unigram.token_weights(self._means(item_weights)), losses @ coefficients.T)

    def allows(self, recipe: Recipe) -> bool:
        """Whether the fit puts the recipe within --max-regression."""
        regressions = self.goal().losses(self._problem, self._problem.unigram.select_recipe(recipe))[1:]
        return bool((regressions <= self._problem.max_regression).all())

    def regressions(self, goal: Goal) -> Floats:
        """[runs, bounded losses], each less a random selection's: as measured, or as fitted if random was not."""
        problem, measured = self._problem, self._measured
        values = np.array([goal.losses(problem, selection)[1:] for selection in self._selections])
        if random := [run for run, recipe in enumerate(measured.recipes) if problem.space.is_random(recipe)]:
            general = np.full(len(values), np.nan) if measured.general is None else measured.general
            losses = measured.losses @ problem.loss_weights[1:, : len(problem.task_weights)].T
            if problem.general is not None:
                losses[:, -1] = general
            values = np.where(np.isnan(losses), values, losses - losses[random[0]])
        return values

    def _means(self, item_weights: Floats) -> csr_array:
        """[outputs, items], each row with sum 1, or 0 for a task without items."""
        weights = item_weights / np.bincount(self._output, item_weights)[self._output]
        shape = self._problem.loss_weights.shape[1], len(weights)
        return csr_array((weights, (self._output, np.arange(len(weights)))), shape=shape)
