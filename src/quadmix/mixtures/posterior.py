"""How far the objective may lie from the fitted law, as draws from the Laplace approximation to its posterior.

A draw is the change in the fit if the runs' errors and the priors' means were drawn again, to first order. One run's
errors are alike across tasks, and so is one domain's worth, so both are drawn with the correlation that the fit shows.
Without that, a mean over 100 tasks would look ten times as certain as it is. It costs about as much as one fit.
Shapes: N runs, M domains, K counted losses, D draws.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from quadmix.base.arrays import Floats
from quadmix.mixtures.law import FittedLaw

DRAWS = 256
_BLOCK_RUNS = 512  # whose errors are drawn at once, to bound the memory
_ALIKE = 2  # imagined cases in which all tasks agree, so that a few real ones cannot make their errors cancel


@dataclass(frozen=True)
class Posterior:
    law: FittedLaw
    task_weights: Floats
    moves: dict[int, Floats]  # for each counted task, the change in its parameters [D, parameters]
    noise: float  # the standard deviation of one run's objective

    def mean(self, shares: Floats) -> Floats:
        """The objective: [N, M] -> [N]."""
        return self.law.predict(shares) @ self.task_weights

    def deviations(self, shares: Floats) -> Floats:
        """Each draw's objective less the mean: [N, M] -> [N, D]."""
        total, scale = np.zeros((DRAWS, len(shares))), self.task_weights * self.law.spread
        for task, move in self.moves.items():
            total += move @ (scale[task] * self.law.jacobian(task, shares))
        return total.T


def draw_posterior(law: FittedLaw, shares: Floats, losses: Floats, task_weights: Floats) -> Posterior:
    """The draws have a fixed seed and take the runs in sorted order, so they depend only on the tables' content."""
    order = np.lexsort(np.hstack([np.nan_to_num(losses), shares]).T)
    shares, losses = shares[order], losses[order]
    errors = ((losses - law.predict(shares)) / np.where(law.spread > 0, law.spread, 1.0)).T
    seen, errors = np.isfinite(errors), np.nan_to_num(errors).clip(-1e3, 1e3)
    of_runs, of_priors = law.precisions(errors)
    of_runs *= seen

    tasks, random = np.flatnonzero(task_weights * law.spread), np.random.default_rng(0)
    between_errors = _correlation_factor((errors * np.sqrt(of_runs))[tasks])
    curvatures = of_priors[tasks, None] * np.eye(of_priors.shape[1])
    moves = np.zeros((len(tasks), DRAWS, of_priors.shape[1]))
    for block in (slice(at, at + _BLOCK_RUNS) for at in range(0, len(shares), _BLOCK_RUNS)):
        new_errors = _normal(between_errors, len(shares[block]), random)
        for at, task in enumerate(tasks):
            jacobian = law.jacobian(int(task), shares[block]) * np.sqrt(of_runs[task, block])
            curvatures[at] += jacobian @ jacobian.T
            moves[at] += new_errors[at] @ jacobian.T
    new_means = _normal(_correlation_factor(law.log_weight[tasks]), of_priors.shape[1], random)
    for at, task in enumerate(tasks):
        moves[at] = (moves[at] + new_means[at] * np.sqrt(of_priors[task])) @ np.linalg.inv(curvatures[at])
    noise = np.linalg.norm((task_weights * law.spread * np.sqrt(law.noise))[tasks] @ between_errors)
    return Posterior(law, task_weights, dict(zip(tasks.tolist(), moves, strict=True)), float(noise))


def _correlation_factor(values: Floats) -> Floats:
    """The Cholesky factor [K, K] of the correlation between the rows of `values`, about a mean of 0."""
    scaled = values / np.sqrt((values**2).mean(axis=1, keepdims=True) + 1e-30)
    return np.linalg.cholesky((scaled @ scaled.T + _ALIKE) / (values.shape[1] + _ALIKE) + 1e-6 * np.eye(len(values)))


def _normal(factor: Floats, count: int, random: np.random.Generator) -> NDArray[np.floating]:
    """[K, D, count], correlated along K."""
    independent = random.standard_normal((len(factor), DRAWS * count), dtype=np.float32)
    return (factor.astype(np.float32) @ independent).reshape(len(factor), DRAWS, count)
