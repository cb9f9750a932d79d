"""How well predicted losses match measured ones."""

import numpy as np

from quadmix.base.arrays import Floats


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
