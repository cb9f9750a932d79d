"""Scores as unsigned integers in the same order: 32 bits where that loses nothing, which sorts faster, else 64."""

import numpy as np
from numba import njit
from numpy.typing import NDArray


def needs_64_bits(scores: NDArray[np.float64]) -> NDArray[np.bool_]:
    """[criteria]: whether float32 would change any of the scores [documents, criteria]."""
    rows, criteria = 64, scores.shape[1]  # many rows at a time make a loop that is long enough for vectors
    changed = np.zeros((rows, criteria), np.bool_)
    if scores.size:
        _mark_changed(np.ascontiguousarray(scores, np.float64).ravel(), changed.ravel())
    return np.logical_or.reduce(changed)


def score_keys(scores: NDArray[np.float64], criterion: int, wide: bool) -> NDArray[np.unsignedinteger]:
    """One criterion's keys, of 64 bits if `wide`. A missing score is below all others, and −0 equals 0."""
    return (_keys64 if wide else _keys32)(np.asarray(scores[:, criterion], np.float64))


@njit(cache=True, nogil=True)
def _mark_changed(values: NDArray[np.float64], changed: NDArray[np.bool_]) -> None:
    for first in range(0, len(values), len(changed)):
        block = values[first : first + len(changed)]
        for i in range(len(block)):
            changed[i] |= (np.float32(block[i]) != block[i]) & (block[i] == block[i])


@njit(cache=True, nogil=True)
def _keys32(scores: NDArray[np.float64]) -> NDArray[np.uint32]:
    keys = scores.astype(np.float32).view(np.int32)
    for i in range(len(keys)):
        size = keys[i] & (2**31 - 1)
        keys[i] = 0 if size > 0xFF << 23 else (size if keys[i] >= 0 else -size) ^ -(2**31)
    return keys.view(np.uint32)


@njit(cache=True, nogil=True)
def _keys64(scores: NDArray[np.float64]) -> NDArray[np.uint64]:
    keys = scores.copy().view(np.int64)
    for i in range(len(keys)):
        size = keys[i] & 0x7FFFFFFFFFFFFFFF
        keys[i] = 0 if size > 0x7FF << 52 else (size if keys[i] >= 0 else -size) ^ ~0x7FFFFFFFFFFFFFFF
    return keys.view(np.uint64)
