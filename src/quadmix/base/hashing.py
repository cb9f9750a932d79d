"""Seeded random draws as hashes of a document's key, so that none depends on order, batching or worker count."""

import hashlib
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray


@numba.njit(cache=True, nogil=True, inline="always")
def mix(value: np.uint64) -> np.uint64:
    """SplitMix64's finaliser: a bijection in which every input bit moves every output bit."""
    value = np.uint64(value)
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@numba.njit(cache=True, nogil=True, inline="always")
def unit(key: np.uint64, stream: np.uint64) -> float:
    """One key's draw in [0, 1), for Numba loops. `stream` comes from `salt`."""
    return np.int64(mix(np.uint64(key) ^ np.uint64(stream)) >> np.uint64(11)) * 2.0**-53


def salt(seed: int, purpose: str) -> np.uint64:
    """Names a stream of draws. Streams of different seeds or purposes are independent."""
    return np.uint64(int.from_bytes(hashlib.blake2b(f"{seed}:{purpose}".encode(), digest_size=8).digest(), "little"))


def uniform(keys: NDArray[np.uint64], seed: int, purpose: str) -> NDArray[np.float64]:
    """A draw in [0, 1) for each key."""
    return _units(np.ascontiguousarray(keys, np.uint64).ravel(), salt(seed, purpose)).reshape(np.shape(keys))


@numba.njit(cache=True, nogil=True)
def _units(keys: NDArray[np.uint64], stream: np.uint64) -> NDArray[np.float64]:
    draws = np.empty(len(keys))
    for i in range(len(keys)):
        draws[i] = unit(keys[i], stream)
    return draws


def document_keys(shard: int, rows: NDArray[np.int64]) -> NDArray[np.uint64]:
    """Distinct, well-mixed keys for rows of the shard whose 64-bit identity is `shard`."""
    # In NumPy, because the first Numba call of a process takes most of a second.
    spread: Any = np.uint64(shard) + rows.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return np.asarray(mix.py_func(spread))
