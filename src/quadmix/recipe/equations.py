"""QuaDMix's equations as pure array functions, shared by selection in memory and streamed selection."""

import numpy as np
from numba import njit
from numba.extending import register_jitable
from numpy.typing import ArrayLike, NDArray

from quadmix.base.arrays import Floats
from quadmix.base.hashing import uniform
from quadmix.config import defaults

TIE_BITS = 18  # what a 64-bit sort key has left after a domain and a quality key
_LARGEST = 2.0**32 - 1


@register_jitable
def sampling_curve(
    rank: ArrayLike,
    steepness: ArrayLike,
    threshold: ArrayLike,
    boost: ArrayLike,
    floor: ArrayLike,
    max_repeats: ArrayLike = defaults.MAX_REPEATS,
) -> Floats:
    """Expected copies: (2 / (1 + exp(−λ(ω − r))))^η + ε where r ≤ ω, else ε. The arguments broadcast."""
    margin = np.subtract(threshold, rank)
    boosted = np.power(2 / (1 + np.exp(-np.multiply(steepness, np.maximum(margin, 0.0)))), boost)
    chosen = (margin >= 0) & np.greater(threshold, 0.0)
    return np.minimum(np.add(chosen * boosted, floor), max_repeats)


@njit(cache=True, nogil=True)
def expected_copies(ranks: Floats, domain: NDArray[np.int32], curves: Floats, max_repeats: float) -> Floats:
    """`sampling_curve` for each document, given `Recipe.curves`. Most documents lie past ω and cost no exponential."""
    copies = np.empty(len(ranks))
    for i in range(len(ranks)):
        m = np.uint32(domain[i])
        if ranks[i] > curves[1, m]:
            copies[i] = min(curves[3, m], max_repeats)
        else:
            copies[i] = sampling_curve(ranks[i], curves[0, m], curves[1, m], curves[2, m], curves[3, m], max_repeats)
    return copies


def merge(
    percentiles: NDArray[np.floating], domain: NDArray[np.int32], weights: Floats, ties: NDArray[np.int32]
) -> NDArray[np.uint32]:
    """The α-weighted mean of percentiles as a 32-bit quality key. The best possible is 0, so it sorts first.

    A percentile is NaN where the document's source lacks that score. The mean is then over the others; if they have no
    weight, the tie-break stands in as a random percentile.
    """
    totals = weights.sum(axis=1, keepdims=True)
    scaled = np.ascontiguousarray(weights / np.where(totals, totals, 1) * _LARGEST)
    keys, some_absent = _quality_keys(percentiles, domain, scaled)
    if some_absent:
        _redo_absent(percentiles, domain, scaled, ties, keys)
    return keys


@njit(cache=True, nogil=True)
def _quality_keys(percentiles: NDArray, domain: NDArray[np.int32], scaled: Floats) -> tuple[NDArray[np.uint32], bool]:
    """Also says whether a percentile was NaN. A test for each document would slow every corpus by a fifth."""
    keys, total = np.empty(len(domain), np.uint32), 0.0
    for i in range(len(domain)):
        row, quality = np.uint32(domain[i]), 0.0
        for n in range(scaled.shape[1]):
            quality += scaled[row, n] * percentiles[i, n]
        keys[i], total = np.int64(_LARGEST - quality), total + quality
    return keys, np.isnan(total)


@njit(cache=True, nogil=True)
def _redo_absent(percentiles: NDArray, domain: NDArray, scaled: Floats, ties: NDArray, keys: NDArray) -> None:
    for i in range(len(domain)):
        quality, present, total = 0.0, 0.0, 0.0
        for n in range(scaled.shape[1]):
            weight = scaled[domain[i], n]
            total += weight
            if not np.isnan(percentiles[i, n]):
                quality, present = quality + weight * percentiles[i, n], present + weight
        quality = quality * (total / present) if present else total * (1 - (ties[i] + 0.5) / 2**TIE_BITS)
        keys[i] = np.int64(_LARGEST - quality)


def tie_breaks(keys: NDArray[np.uint64], seed: int) -> NDArray[np.int32]:
    """Among documents of equal merged quality, the lower value ranks first, and then the earlier document."""
    return (uniform(keys, seed, "ties") * 2**TIE_BITS).astype(np.int32)
