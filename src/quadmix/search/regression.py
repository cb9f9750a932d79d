"""Per task, a Bayesian linear model from what a recipe selects to the proxy's loss.

    loss = intercept + slope × the unigram model's loss + coefficients · features + noise

The priors of the slope and of each group of features are chosen by marginal likelihood over all tasks together.
So a dozen proxies lean on the unigram model where it predicts well, and drop it where it does not.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from quadmix.base.arrays import Floats
from quadmix.search.unigram import SelectionStats

_PRIOR_SLOPES = (1.0, 0.5, 0.0)
_RUNS_TO_FIT_SLOPE = 6  # fewer would overrule the unigram model by chance
_VARIANCES = (0.0, 1.0, 10.0, 100.0)  # of a group's effect across the measured recipes, in units of the noise's
_PREFER_PLAIN = 0.5  # log evidence that each step up in `_VARIANCES` must earn


def features(selection: SelectionStats) -> tuple[Floats, Floats, Floats]:
    """Three groups: the mixture; quality and repeats overall; quality within each domain.

    Roots and squares let a share or a filter have a best value short of its extreme.
    """
    quality = selection.quality.sum(0)
    overall = np.concatenate([quality, quality**2, [selection.repeated.sum() / 2]])
    return np.sqrt(np.maximum(selection.shares, 0)), overall, selection.quality.ravel()


def feature_slopes(selection: SelectionStats, coefficients: Floats) -> tuple[Floats, Floats, float]:
    """The derivatives of `coefficients` · features by the selection's shares, its quality and its repeated share."""
    domains, criteria = selection.quality.shape
    roots, linear, square, repeats, own = np.split(coefficients, np.cumsum([domains, criteria, criteria, 1]))
    by_quality = linear + 2 * square * selection.quality.sum(0) + own.reshape(domains, criteria)
    return roots / (2 * np.sqrt(np.maximum(selection.shares, 1e-9))), by_quality, float(repeats[0]) / 2


@dataclass(frozen=True)
class Regression:
    intercept: Floats  # [tasks]
    slope: Floats  # [tasks]
    coefficients: Floats  # [features, tasks]

    def predict(self, unigram: Floats, groups: list[Floats]) -> Floats:
        """`unigram` is [runs, tasks] and each group [runs, features]. Returns [runs, tasks]."""
        return self.intercept + self.slope * unigram + np.hstack(groups) @ self.coefficients


def fit_regression(unigram: Floats, groups: list[Floats], losses: Floats, task_weights: Floats) -> Regression:
    runs, centred = len(losses), [group - group.mean(0) for group in groups]
    column, loss = unigram - unigram.mean(0), losses - losses.mean(0)
    unit = [1 / max((group**2).sum() / runs, 1e-6) for group in centred]
    column_unit = 1 / np.maximum((column**2).mean(0), 1e-8)
    kernels = [scale * group @ group.T for scale, group in zip(unit, centred, strict=True)]
    # Tasks share one training run, so together they weigh as a few independent ones.
    importance = task_weights * min(3.0, 1 / (task_weights**2).sum())

    # With few runs the slope is 1, or less where the losses vary less than the unigram model's, as a trained base's do.
    # The features would otherwise have to cancel the excess, and would point the wrong way beyond the measured recipes.
    fixed = np.sqrt(np.minimum(((loss**2).mean(0) + 1e-8) * column_unit, 1))
    prior_slopes: Sequence[float | Floats]
    prior_slopes, slope_variances = (_PRIOR_SLOPES, _VARIANCES) if runs >= _RUNS_TO_FIT_SLOPE else ((fixed,), (0.0,))

    best = (-np.inf, np.zeros(losses.shape[1]), np.zeros_like(loss), np.zeros(len(groups)))
    for levels in product(range(len(_VARIANCES)), repeat=len(groups)):
        variances = np.take(_VARIANCES, levels)
        covariance = np.eye(runs) + np.tensordot(variances, kernels, 1)
        whitened_column, whitened_loss = np.split(np.linalg.solve(covariance, np.hstack([column, loss])), 2, axis=1)
        log_volume, leverage = np.linalg.slogdet(covariance)[1], (column * whitened_column).sum(0)
        for prior, (level, variance) in product(prior_slopes, enumerate(slope_variances)):
            # The unigram column differs by task, so it joins the covariance as a rank-one update.
            residual, whitened = loss - prior * column, whitened_loss - prior * whitened_column
            slope_var, pull = variance * column_unit, (column * whitened).sum(0)
            shift = slope_var * pull / (1 + slope_var * leverage)
            misfit = np.maximum((residual * whitened).sum(0) - shift * pull, 1e-12)
            evidence = -importance @ ((runs - 1) * np.log(misfit) + log_volume + np.log1p(slope_var * leverage)) / 2
            if (evidence := evidence - _PREFER_PLAIN * (sum(levels) + level)) > best[0]:
                slope = np.maximum(prior + shift, 0)  # a higher unigram loss is never a reason to choose a recipe
                best = (evidence, slope, whitened_loss - slope * whitened_column, variances)

    _, slope, dual, variances = best
    coefficients = np.vstack(
        [v * scale * group.T @ dual for v, scale, group in zip(variances, unit, centred, strict=True)]
    )
    intercept = losses.mean(0) - slope * unigram.mean(0) - np.hstack(groups).mean(0) @ coefficients
    return Regression(intercept, slope, coefficients)
