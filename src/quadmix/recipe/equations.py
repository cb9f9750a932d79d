"""The method's equations as pure array functions. Pools in memory and streamed corpora both go through them."""

import numpy as np
from numba import njit
from numba.extending import register_jitable
from numpy.typing import ArrayLike, NDArray

from quadmix import defaults
from quadmix.corpus.hashing import uniform

_LARGEST = 2.0**32 - 1


@register_jitable
def sampling_curve(
    rank: ArrayLike,
    steepness: ArrayLike,
    threshold: ArrayLike,
    boost: ArrayLike,
    floor: ArrayLike,
    max_repeats: ArrayLike = defaults.MAX_REPEATS,
) -> NDArray[np.float64]:
    """Expected copies: (2 / (1 + exp(−λ(ω − r))))^η + ε where r ≤ ω, else ε. The arguments broadcast."""
    margin = np.subtract(threshold, rank)
    boosted = np.power(2 / (1 + np.exp(-np.multiply(steepness, np.maximum(margin, 0.0)))), boost)
    chosen = (margin >= 0) & np.greater(threshold, 0.0)
    return np.minimum(np.add(chosen * boosted, floor), max_repeats)


@njit(cache=True, nogil=True)
def merge(
    percentiles: NDArray[np.float32], domain: NDArray[np.int32], weights: NDArray[np.float64]
) -> NDArray[np.uint32]:
    """The α-weighted sum of percentiles as a 32-bit shortfall from the best possible, so 0 sorts first."""
    scaled = np.zeros_like(weights)
    for m in range(len(weights)):
        if weights[m].sum() > 0:
            scaled[m] = weights[m] / weights[m].sum() * _LARGEST
    shortfall = np.empty(len(domain), np.uint32)
    for i in range(len(domain)):
        m, quality = np.uint32(domain[i]), 0.0
        for n in range(weights.shape[1]):
            quality += scaled[m, n] * percentiles[i, n]
        shortfall[i] = np.int64(_LARGEST - quality)
    return shortfall


def tie_breaks(keys: NDArray[np.uint64], seed: int) -> NDArray[np.uint32]:
    """Among documents of equal merged quality, the lower value ranks first."""
    return (uniform(keys, seed, "ties") * _LARGEST).astype(np.uint32)
