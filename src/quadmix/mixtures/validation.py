"""How well the law predicts runs that it was not fitted on."""

import numpy as np

from quadmix.mixtures.law import Floats, fit_law

FOLDS = 5


def held_out_predictions(shares: Floats, losses: Floats, seed: int) -> Floats:
    """Each run's losses [N, K], from a law that saw no run of the same mixture. NaN where the loss is missing."""
    _, mixture = np.unique(shares, axis=0, return_inverse=True)
    turn = np.random.default_rng(seed).permutation(mixture.max() + 1)[mixture]
    # Dealing out each loss's own runs leaves every fold enough to fit on, whichever losses are missing.
    folds = np.full(losses.shape, -1)
    for task, seen in enumerate(np.isfinite(losses).T):
        folds[seen, task] = np.unique(turn[seen], return_inverse=True)[1] % FOLDS
    predictions = np.full(losses.shape, np.nan)
    for fold in range(folds.max() + 1):
        held = folds == fold
        rest = ~held.all(axis=1)
        law = fit_law(shares[rest], np.where(held, np.nan, losses)[rest])
        predictions[held] = law.predict(shares)[held]
    return predictions


def agreement(predicted: Floats, measured: Floats) -> dict[str, float | None]:
    """Over the runs that have both values. A figure is None where it is undefined."""
    both = np.isfinite(predicted) & np.isfinite(measured)
    predicted, measured = predicted[both], measured[both]
    squared_error = float(np.mean((predicted - measured) ** 2)) if both.any() else None
    varies = squared_error is not None and np.ptp(measured) > 0
    return {
        "runs": int(both.sum()),
        "spearman": spearman(predicted, measured) if varies and np.ptp(predicted) > 0 else None,
        "r2": float(1 - squared_error / measured.var()) if varies and squared_error is not None else None,
        "rmse": None if squared_error is None else squared_error**0.5,
    }


def spearman(first: Floats, second: Floats) -> float:
    # SciPy's takes longer to import than the whole fit takes to run.
    return float(np.corrcoef(_ranks(first), _ranks(second))[0, 1])


def _ranks(values: Floats) -> Floats:
    _, group, ties = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(ties) - ties / 2)[group]
