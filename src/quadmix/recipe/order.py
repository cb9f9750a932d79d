"""Sorting keys with their places in the low bits, which is several times faster than an argsort, and stable."""

import numpy as np
from numba import njit
from numpy.typing import NDArray

PLACE_BITS = 31
PLACE = 2**PLACE_BITS - 1


def sorted_with_places(keys: NDArray[np.uint32]) -> NDArray[np.int64]:
    """The keys in order, each shifted up to make room for its index."""
    packed = _pack(keys)
    packed.sort()
    return packed


def stable_order(keys: NDArray[np.uint64]) -> NDArray[np.intp]:
    """`np.argsort(keys, kind="stable")`. Low bits make way for the places, and then settle the ties that this left."""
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
        return _mid_ranks_of_packed(sorted_with_places(keys))
    return _mid_ranks_in_order(keys.take(order := stable_order(keys)), order)


@njit(cache=True, nogil=True)
def _mid_ranks_in_order(ordered: NDArray[np.uint64], order: NDArray[np.intp]) -> NDArray[np.uint32]:
    doubled, first = np.empty(len(order), np.uint32), 0
    for last in range(1, len(order) + 1):
        if last == len(order) or ordered[last] != ordered[first]:
            for j in range(first, last):
                doubled[np.uint32(order[j])] = first + last
            first = last
    return doubled


@njit(cache=True, nogil=True)
def _mid_ranks_of_packed(packed: NDArray[np.int64]) -> NDArray[np.uint32]:
    doubled, first = np.empty(len(packed), np.uint32), 0
    for last in range(1, len(packed) + 1):
        if last == len(packed) or packed[last] >> PLACE_BITS != packed[first] >> PLACE_BITS:
            for j in range(first, last):
                doubled[packed[j] & PLACE] = first + last
            first = last
    return doubled


@njit(cache=True, nogil=True)
def _pack(keys: NDArray[np.uint32]) -> NDArray[np.int64]:
    packed = np.empty(len(keys), np.int64)
    for place in range(len(keys)):
        packed[place] = np.int64(keys[place]) << PLACE_BITS | place
    return packed
