"""How well the law predicts runs that it was not fitted on."""

import numpy as np

from quadmix.base.arrays import Floats
from quadmix.mixtures.law import fit_law

FOLDS = 5


def held_out_predictions(shares: Floats, losses: Floats, seed: int) -> Floats:
    """Each run's losses [N, K], from a law that saw no run of the same mixture. NaN where the loss is missing."""
    _, mixture = np.unique(shares, axis=0, return_inverse=True)
    order = np.random.default_rng(seed).permutation(mixture.max() + 1)[mixture]
    # Dealing out each loss's own runs leaves every fold enough to fit on, whichever losses are missing.
    folds = np.full(losses.shape, -1)
    for task, seen in enumerate(np.isfinite(losses).T):
        folds[seen, task] = np.unique(order[seen], return_inverse=True)[1] % FOLDS
    predictions = np.full(losses.shape, np.nan)
    for fold in range(folds.max() + 1):
        held = folds == fold
        rest = ~held.all(axis=1)
        law = fit_law(shares[rest], np.where(held, np.nan, losses)[rest])
        predictions[held] = law.predict(shares)[held]
    return predictions
