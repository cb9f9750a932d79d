"""The sampling variance of a weighted mean of items. Tasks are fixed strata, and passages are what is sampled.

The estimator is cluster-robust, with the small-sample correction and degrees of freedom of Bell and McCaffrey (2002).
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtri

from quadmix.base.arrays import Floats


class Variance(NamedTuple):
    value: float
    freedom: float  # degrees of freedom


def variance_of_sum(values: Floats, freedoms: Floats) -> Variance:
    """Of independent parts, with Satterthwaite's degrees of freedom.

    A variance from few observations is often far too low, and would then hide how rough it is. So each part counts
    towards the degrees of freedom at its upper quartile.
    """
    upper = values * freedoms / chdtri(freedoms, 0.75)
    if not upper.any():
        return Variance(0.0, float(freedoms.sum()))
    return Variance(float(values.sum()), float(1 / ((upper / upper.sum()) ** 2 / freedoms).sum()))


def residual_scale(shares: Floats) -> Floats:
    """What undoes the shrinking of a passage's residual by its own share of the mean. `shares` sum to 1 on axis 0.

    It is the larger of the factors for independent items and for items that err wholly with their passage. For n
    passages of one size, both are √(n / (n − 1)).
    """
    independent, together = 1 - shares, (1 - shares) ** 2 + ((shares**2).sum(axis=0) - shares**2)
    return np.maximum(np.minimum(independent, together), 1e-30) ** -0.5


class PassageSample:
    """Items with their tasks, passages and weights, which sum to 1. Two passages or more must have weight."""

    def __init__(self, task: NDArray[np.int32], passage: NDArray[np.uint64], weights: Floats) -> None:
        self._items = np.flatnonzero(weights)
        self._weights = weights[self._items]
        self._passage, owner = (np.unique(each[self._items], return_inverse=True)[1] for each in (passage, task))
        # A task of one passage has no spread of its own. Such tasks form one stratum, which is measured against the
        # mean of all items: that counts the gaps between tasks as noise, and so errs on the wide side.
        alone = np.bincount(np.unique(np.stack([owner, self._passage]), axis=1)[0]) == 1
        kinds, self._stratum = np.unique(np.where(alone[owner], -1, owner), return_inverse=True)
        self._shape = (self._passage.max() + 1, len(kinds))  # [passages, strata]
        self._pooled = kinds == -1
        self._mass = self._by_cell(self._weights)
        centre = np.where(self._pooled, self._mass.sum(axis=1, keepdims=True), self._mass)
        self._totals = centre.sum(axis=0)
        shares = centre / self._totals
        self._scale = residual_scale(shares)
        pull = self._scale * self._mass
        self._freedoms = np.array([_freedom(pull[:, [n]], shares[:, [n]]) for n in range(len(kinds))])
        self.freedom = _freedom(pull, shares)  # were all passages equally noisy; known before any loss is

    def variance(self, values: Floats) -> Variance:
        """Of the weighted mean of `values` [items]."""
        sums = self._by_cell(self._weights * values[self._items])
        centres = np.where(self._pooled, sums.sum(), sums.sum(axis=0)) / self._totals
        residuals = self._scale * (sums - self._mass * centres)
        # One noisy task can leave fewer degrees of freedom than the sizes suggest.
        observed = variance_of_sum((residuals**2).sum(axis=0), self._freedoms).freedom
        return Variance(float((residuals.sum(axis=1) ** 2).sum()), min(self.freedom, observed))

    def _by_cell(self, values: Floats) -> Floats:
        cells = np.ravel_multi_index((self._passage, self._stratum), self._shape)
        return np.bincount(cells, values, np.prod(self._shape)).reshape(self._shape)


def _freedom(pull: Floats, shares: Floats) -> float:
    """tr(C)² / tr(C²), for the covariance C of the passages' residuals, given independent errors of one size.

    The residuals are (diag(own) − pull sharesᵀ) errors. So C is diag(own²) + left rightᵀ, and is never formed.
    """
    pull = pull / pull.max()
    own = pull.sum(axis=1)
    cross = own[:, None] * shares
    left, right = np.hstack([pull, cross]), np.hstack([pull @ (shares.T @ shares) - cross, -pull])
    diagonal, small = (left * right).sum(axis=1), right.T @ left
    trace, squares = (own**2 + diagonal).sum(), (own**4 + 2 * own**2 * diagonal).sum() + (small * small.T).sum()
    # Where one passage has nearly all of a mean, the sums above cancel to rounding error. The answer is then 1.
    return max(float(trace**2 / squares), 1.0) if squares > 1e-12 else 1.0
