"""Per task, a Bayesian linear model from what a recipe selects to the proxy's loss.

    loss = intercept + slope × the count model's loss + coefficients · features + noise

How far to trust the counts, and how much room each group of features gets, is chosen by the evidence of all tasks
together. So a dozen proxies lean on the counts where those predict well, and drop them where they do not.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np

from quadmix.base.arrays import Floats
from quadmix.search.counts import Selection

_PRIOR_SLOPES = (1.0, 0.5, 0.0)
_RUNS_TO_DOUBT_COUNTS = 6  # fewer would overrule the counts by chance
_VARIANCES = (0.0, 1.0, 10.0, 100.0)  # of a group's effect across the measured recipes, in units of the noise's
_PREFER_PLAIN = 0.5  # log evidence that each step up in `_VARIANCES` must earn


def features(selection: Selection) -> tuple[Floats, Floats, Floats]:
    """Three groups: the mixture; quality and repeats overall; quality within each domain.

    Roots and squares let a share or a filter have a best value short of its extreme.
    """
    quality = selection.quality.sum(0)
    overall = np.concatenate([quality, quality**2, [selection.repeated.sum() / 2]])
    return np.sqrt(np.maximum(selection.shares, 0)), overall, selection.quality.ravel()


@dataclass(frozen=True)
class Regression:
    intercept: Floats  # [tasks]
    slope: Floats  # [tasks]
    coefficients: Floats  # [features, tasks]

    def predict(self, counts: Floats, groups: list[Floats]) -> Floats:
        """`counts` is [runs, tasks] and each group [runs, features]. Returns [runs, tasks]."""
        return self.intercept + self.slope * counts + np.hstack(groups) @ self.coefficients


def fit_regression(counts: Floats, groups: list[Floats], losses: Floats, task_weights: Floats) -> Regression:
    runs = len(losses)
    count, loss, centred = counts - counts.mean(0), losses - losses.mean(0), [group - group.mean(0) for group in groups]
    unit = [1 / max((group**2).sum() / runs, 1e-6) for group in centred]
    count_unit = 1 / np.maximum((count**2).mean(0), 1e-8)
    kernels = [scale * group @ group.T for scale, group in zip(unit, centred, strict=True)]
    # Tasks share one training run, so together they weigh as a few independent ones.
    votes = task_weights * min(3.0, 1 / (task_weights**2).sum())

    prior_slopes, slope_variances = (_PRIOR_SLOPES, _VARIANCES) if runs >= _RUNS_TO_DOUBT_COUNTS else ((1.0,), (0.0,))

    best = (-np.inf, np.zeros(losses.shape[1]), np.zeros_like(loss), np.zeros(len(groups)))
    for levels in product(range(len(_VARIANCES)), repeat=len(groups)):
        variances = np.take(_VARIANCES, levels)
        covariance = np.eye(runs) + np.tensordot(variances, kernels, 1)
        whitened_count, whitened_loss = np.split(np.linalg.solve(covariance, np.hstack([count, loss])), 2, axis=1)
        log_volume, leverage = np.linalg.slogdet(covariance)[1], (count * whitened_count).sum(0)
        for prior, (level, variance) in product(prior_slopes, enumerate(slope_variances)):
            # The count column differs by task, so it joins the covariance as a rank-one update.
            residual, whitened = loss - prior * count, whitened_loss - prior * whitened_count
            room, pull = variance * count_unit, (count * whitened).sum(0)
            shift = room * pull / (1 + room * leverage)
            misfit = np.maximum((residual * whitened).sum(0) - shift * pull, 1e-12)
            evidence = -votes @ ((runs - 1) * np.log(misfit) + log_volume + np.log1p(room * leverage)) / 2
            if (evidence := evidence - _PREFER_PLAIN * (sum(levels) + level)) > best[0]:
                slope = np.maximum(prior + shift, 0)  # worse counts are never a reason to choose a recipe
                best = (evidence, slope, whitened_loss - slope * whitened_count, variances)

    _, slope, dual, variances = best
    coefficients = np.vstack(
        [v * scale * group.T @ dual for v, scale, group in zip(variances, unit, centred, strict=True)]
    )
    intercept = losses.mean(0) - slope * counts.mean(0) - np.hstack(groups).mean(0) @ coefficients
    return Regression(intercept, slope, coefficients)
