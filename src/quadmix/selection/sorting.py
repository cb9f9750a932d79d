"""Fast in-memory sorts of scores.

Scores become unsigned integer keys in the same order: 32 bits where that loses nothing, else 64. Each key is sorted
with its index packed into its low bits, which is stable and several times faster than an argsort.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from quadmix.corpus.table import DocumentTable

INDEX_BITS = 31
INDEX_MASK = 2**INDEX_BITS - 1


def needs_64_bits(scores: NDArray[np.float64]) -> NDArray[np.bool_]:
    """[criteria]: whether float32 would change any of the scores [documents, criteria]."""
    rows, criteria = 64, scores.shape[1]  # many rows at a time make a loop long enough for SIMD
    changed = np.zeros((rows, criteria), np.bool_)
    if scores.size:
        _mark_changed(np.ascontiguousarray(scores, np.float64).ravel(), changed.ravel())
    return np.logical_or.reduce(changed)


def present_keys(table: DocumentTable, criterion: int, wide: bool) -> NDArray[np.unsignedinteger]:
    """`score_keys` of the documents whose source has the score."""
    keys = score_keys(table.scores, criterion, wide)
    return keys if table.absent is None else keys[~table.absent[:, criterion]]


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


def sorted_with_indices(keys: NDArray[np.uint32]) -> NDArray[np.int64]:
    """The keys in order, each shifted up to make room for its index."""
    packed = _pack(keys)
    packed.sort()
    return packed


def stable_order(keys: NDArray[np.uint64]) -> NDArray[np.intp]:
    """`np.argsort(keys, kind="stable")`. Low bits are dropped to fit the indices, and then break the ties."""
    if len(keys) < 2:
        return np.arange(len(keys))
    bits, packed = (len(keys) - 1).bit_length(), keys - keys.min()
    dropped = max(int(packed.max()).bit_length() + bits - 64, 0)
    packed >>= dropped
    packed <<= bits
    packed |= np.arange(len(keys), dtype=np.uint64)
    packed.sort()
    order = packed.view(np.int64) & (1 << bits) - 1
    packed >>= bits
    if dropped and (same := packed[1:] == packed[:-1]).any():
        follows = np.append(False, same)
        tied = np.flatnonzero(follows | np.append(same, False))
        group, members = np.cumsum(~follows[tied], dtype=np.uint64), order[tied]
        order[tied] = members[stable_order(group << dropped | keys[members] - keys.min() & (1 << dropped) - 1)]
    return order


def doubled_mid_ranks(keys: NDArray[np.unsignedinteger]) -> NDArray[np.uint32]:
    """For each key: twice the count of lower keys, plus the count of equal ones."""
    if keys.dtype == np.uint32:
        return _mid_ranks_of_packed(sorted_with_indices(keys.view(np.uint32)))
    bits = np.uint64(len(keys).bit_length())
    packed = _pack_high_bits(keys, bits)
    packed.sort()
    return _mid_ranks_of_high_bits(packed, keys, bits)


@njit(cache=True, nogil=True)
def _pack_high_bits(keys: NDArray, bits: np.uint64) -> NDArray[np.uint64]:
    packed = np.empty(len(keys), np.uint64)
    for i in range(len(keys)):
        packed[i] = keys[i] >> bits << bits | np.uint64(i)
    return packed


@njit(cache=True, nogil=True)
def _mid_ranks_of_high_bits(packed: NDArray[np.uint64], keys: NDArray, bits: np.uint64) -> NDArray[np.uint32]:
    """`packed` has indices in its low `bits`. Where the rest agree, the whole `keys` decide the order."""
    doubled, first, mask = np.empty(len(packed), np.uint32), 0, (np.uint64(1) << bits) - np.uint64(1)
    for last in range(1, len(packed) + 1):
        if last < len(packed) and packed[last] >> bits == packed[first] >> bits:
            continue
        equal = True
        for j in range(first + 1, last):
            equal &= keys[packed[j] & mask] == keys[packed[first] & mask]
        if equal:
            for j in range(first, last):
                doubled[packed[j] & mask] = first + last
        else:
            _rank_close_keys(packed[first:last] & mask, keys, first, doubled)
        first = last
    return doubled


@njit(cache=True, nogil=True)
def _rank_close_keys(indices: NDArray[np.uint64], keys: NDArray, below: int, doubled: NDArray[np.uint32]) -> None:
    indices, first = indices[np.argsort(keys[indices], kind="mergesort")], 0
    for last in range(1, len(indices) + 1):
        if last == len(indices) or keys[indices[last]] != keys[indices[first]]:
            for j in range(first, last):
                doubled[indices[j]] = 2 * below + first + last
            first = last


@njit(cache=True, nogil=True)
def _mid_ranks_of_packed(packed: NDArray[np.int64]) -> NDArray[np.uint32]:
    doubled, first = np.empty(len(packed), np.uint32), 0
    for last in range(1, len(packed) + 1):
        if last == len(packed) or packed[last] >> INDEX_BITS != packed[first] >> INDEX_BITS:
            for j in range(first, last):
                doubled[packed[j] & INDEX_MASK] = first + last
            first = last
    return doubled


@njit(cache=True, nogil=True)
def _pack(keys: NDArray[np.uint32]) -> NDArray[np.int64]:
    packed = np.empty(len(keys), np.int64)
    for i in range(len(keys)):
        packed[i] = np.int64(keys[i]) << INDEX_BITS | i
    return packed
