"""Rolling hashes of n-grams, and sets of hashes.

A set is a sorted array behind a blocked Bloom filter, which answers nearly every miss with one read of memory.
"""

from typing import NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from quadmix.base.hashing import mix
from quadmix.overlap.tokens import PART, PARTS_PER_WORD, Hashes

BASE = np.uint64(0x9E3779B97F4A7C15)
_POWERS = np.array([pow(int(BASE), length, 2**64) for length in range(64)], np.uint64)
_ZERO, _ONE = np.uint64(0), np.uint64(1)


class HashSet(NamedTuple):
    sorted: Hashes
    bits: Hashes  # a power of two long


def hash_set(hashes: Hashes) -> HashSet:
    """`hashes` are sorted and distinct."""
    bits = np.zeros(1 << (len(hashes) // 3 + 1023).bit_length(), np.uint64)  # over 20 bits a hash
    _fill_filter(hashes, bits)
    return HashSet(hashes, bits)


@numba.njit(cache=True, nogil=True, inline="always")
def length(token: np.uint64) -> int:
    """In parts of a word."""
    return 1 if token & PART else PARTS_PER_WORD


@numba.njit(cache=True, nogil=True)
def hash_of(tokens: Hashes) -> np.uint64:
    rolling = _ZERO
    for token in tokens:
        rolling = rolling * BASE + token
    return mix(rolling)


@numba.njit(cache=True, nogil=True)
def end_of(tokens: Hashes, start: int, words: int) -> int:
    """Where the shortest n-gram from `start` that is `words` long ends, or past the last token if there is none."""
    missing = words * PARTS_PER_WORD
    while missing > 0 and start < len(tokens):
        missing -= length(tokens[start])
        start += 1
    return start + (missing > 0)


@numba.njit(cache=True, nogil=True)
def ngrams(tokens: Hashes, words: int, hashes: Hashes) -> Hashes:
    """For each start, `hash_of` the tokens up to `end_of` it. The result is the front of `hashes`."""
    rolling, flags = _ZERO, _ZERO
    hashes[0], prefixes = _ZERO, hashes[1:]
    for index in range(len(tokens)):
        rolling = rolling * BASE + tokens[index]
        prefixes[index] = rolling
        flags |= tokens[index]
    if not flags & PART:  # all n-grams have as many tokens, so the loop is vectorised
        count, ends, power = max(len(tokens) - words + 1, 0), hashes[words:], _POWERS[words]
        for start in range(count):
            hashes[start] = mix(ends[start] - hashes[start] * power)
        return hashes[:count]
    start, missing = 0, words * PARTS_PER_WORD
    for end in range(1, len(tokens) + 1):
        missing -= length(tokens[end - 1])
        while missing <= 0:
            hashes[start] = mix(hashes[end] - hashes[start] * _POWERS[end - start])
            missing += length(tokens[start])
            start += 1
    return hashes[:start]


@numba.njit(cache=True, nogil=True, inline="always")
def _slot(value: np.uint64, size: int) -> tuple[np.uint64, np.uint64]:
    """A hash's word of the filter, and its three bits there."""
    six = np.uint64(63)
    bits = (_ONE << (value & six)) | (_ONE << ((value >> np.uint64(6)) & six))
    return (value >> np.uint64(32)) & np.uint64(size - 1), bits | (_ONE << ((value >> np.uint64(12)) & six))


@numba.njit(cache=True, nogil=True)
def _fill_filter(hashes: Hashes, bits: Hashes) -> None:
    for value in hashes:
        slot, mask = _slot(value, len(bits))
        bits[slot] |= mask


@numba.njit(cache=True, nogil=True, inline="always")
def may_hold(bits: Hashes, value: np.uint64) -> bool:
    slot, mask = _slot(value, len(bits))
    return bool(bits[slot] & mask == mask)


@numba.njit(cache=True, nogil=True)
def candidates(hashes: Hashes, bits: Hashes, indices: NDArray[np.int64]) -> NDArray[np.int64]:
    """The indices of the hashes that pass the filter. No branch, so that the cache misses overlap."""
    count = _ZERO
    for index in range(len(hashes)):
        indices[count] = index
        count += np.uint64(may_hold(bits, hashes[index]))
    return indices[:count]


@numba.njit(cache=True, nogil=True)
def find(known: Hashes, value: np.uint64) -> int:
    """The index in sorted `known`, or -1. Hashes are uniform, so the search starts at its share of their range."""
    low = high = int(float(value >> np.uint64(32)) * 2.0**-32 * len(known))
    step = 256
    while (low > 0 and known[low] > value) or (high < len(known) and known[high] <= value):
        low, high, step = max(low - step, 0), min(high + step, len(known)), step * 4
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if known[middle] <= value else (low, middle)
    return low if low < len(known) and known[low] == value else -1
