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
        return _mid_ranks_of_packed(sorted_with_places(keys.view(np.uint32)))
    bits = np.uint64(len(keys).bit_length())
    packed = _pack_high_bits(keys, bits)
    packed.sort()
    return _mid_ranks_of_high_bits(packed, keys, bits)


@njit(cache=True, nogil=True)
def _pack_high_bits(keys: NDArray, bits: np.uint64) -> NDArray[np.uint64]:
    packed = np.empty(len(keys), np.uint64)
    for place in range(len(keys)):
        packed[place] = keys[place] >> bits << bits | np.uint64(place)
    return packed


@njit(cache=True, nogil=True)
def _mid_ranks_of_high_bits(packed: NDArray[np.uint64], keys: NDArray, bits: np.uint64) -> NDArray[np.uint32]:
    """`packed` has places in its low `bits`. Where the rest agree, the whole `keys` settle the order."""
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
def _rank_close_keys(places: NDArray[np.uint64], keys: NDArray, below: int, doubled: NDArray[np.uint32]) -> None:
    places, first = places[np.argsort(keys[places], kind="mergesort")], 0
    for last in range(1, len(places) + 1):
        if last == len(places) or keys[places[last]] != keys[places[first]]:
            for j in range(first, last):
                doubled[places[j]] = 2 * below + first + last
            first = last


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
