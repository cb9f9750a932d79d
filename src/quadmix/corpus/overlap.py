"""Finding documents that share a run of 13 words with the validation set.

A word is a run of letters and digits, with ASCII case ignored; a Chinese or Japanese character is a word of its own.
Runs are compared by 64-bit hashes: a small bit filter turns nearly all away before the sorted list is searched.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numba
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from quadmix.corpus.hashing import mix

WORDS = 13
# Counting, repeated symbols and tables of figures match by chance, so a run needs this many distinct non-numbers.
_DISTINCT_WORDS = 7
# A run that this many texts share is a task's instruction, unless it is part of a stretch as long as a passage.
_TEMPLATE_TEXTS = 100
_PASSAGE_WORDS = 64

_BASE = np.uint64(0x9E3779B97F4A7C15)
_LEAVING = np.uint64(pow(int(_BASE), WORDS, 2**64))
_ZERO, _ONE = np.uint64(0), np.uint64(1)

Hashes = NDArray[np.uint64]


def _byte_codes() -> Hashes:
    """0 for a separator. The lowest bit is set for all else but digits."""
    codes = np.zeros(256, np.uint64)
    for byte in range(256):
        if byte >= 128 or chr(byte).isalnum():
            folded = bytes([byte]).lower()[0]
            codes[byte] = (pow(folded + 2, 37, 2**61 - 1) * 8 & ~1) | (not bytes([byte]).isdigit())
    return codes


_CODES = _byte_codes()


class Runs(NamedTuple):
    """The hashes of the runs to avoid."""

    sorted: Hashes
    bits: Hashes  # a power of two long


def collect_runs(texts: Sequence[str]) -> Runs:
    hashes, ends = _telling_runs(*_buffers(pa.array(list(dict.fromkeys(texts)), pa.large_string())))
    distinct, counts = np.unique(hashes, return_counts=True)
    if len(common := distinct[counts >= _TEMPLATE_TEXTS]):
        templates = common[_only_in_short_stretches(hashes, ends, common, _filter(common))]
        distinct = np.delete(distinct, np.searchsorted(distinct, templates))
    return Runs(distinct, _filter(distinct))


def overlapping(texts: pa.Array, runs: Runs) -> NDArray[np.bool_]:
    """Which of the large strings `texts` contain one of the runs."""
    return _overlapping(*_buffers(texts), runs.sorted, runs.bits)


def _buffers(texts: pa.Array) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int64)[texts.offset : texts.offset + len(texts) + 1]
    return np.frombuffer(memoryview(data or b"").toreadonly(), np.uint8), bounds.copy()


@numba.njit(cache=True, nogil=True)
def _words(text: NDArray[np.uint8], words: Hashes) -> int:
    """Fill `words` with a hash per word, odd if it has a letter, and return how many. ASCII takes no branch."""
    count, word, letters, place, size = _ZERO, _ZERO, _ZERO, _ZERO, np.uint64(len(text))
    while place < size:
        byte = text[place]
        code = _CODES[byte]
        place += _ONE
        if byte >= 0xC2:
            if byte == 0xC2:  # the no-break space and Latin-1 punctuation
                code, place = _ZERO, place + _ONE
            elif 0xE2 <= byte <= 0xE9 and place + _ONE < size:
                second, third = np.uint64(text[place]), np.uint64(text[place + _ONE])
                code, place = _ZERO, place + np.uint64(2)  # U+2000 to U+303F are punctuation and symbols
                if byte > 0xE3 or (byte == 0xE3 and second > 0x80):
                    words[count] = (word << _ONE) | (letters & _ONE)
                    count += np.uint64(word != _ZERO)
                    word, letters = mix((np.uint64(byte) << np.uint64(16)) | (second << np.uint64(8)) | third), _ONE
        inside = _ZERO - np.uint64(code != _ZERO)
        words[count] = (word << _ONE) | (letters & _ONE)
        count += np.uint64(word != _ZERO) & ~inside
        word = (((word << np.uint64(7)) | (word >> np.uint64(57))) ^ code) & inside
        letters = (letters | code) & inside
    words[count] = (word << _ONE) | (letters & _ONE)
    return int(count) + int(word != _ZERO)


@numba.njit(cache=True, nogil=True)
def _runs(words: Hashes, count: int, runs: Hashes) -> int:
    """Fill `runs` with a hash of the run that starts at each word, and return how many."""
    if count < WORDS:
        return 0
    rolling = _ZERO
    for place in range(WORDS):
        rolling = rolling * _BASE + words[place]
    runs[0] = mix(rolling)
    entering, later = words[WORDS:], runs[1:]
    for place in range(count - WORDS):
        rolling = rolling * _BASE + (entering[place] - words[place] * _LEAVING)
        later[place] = mix(rolling)
    return count - WORDS + 1


@numba.njit(cache=True, nogil=True, inline="always")
def _slot(run: np.uint64, size: int) -> tuple[np.uint64, np.uint64]:
    """A run's word of the filter, and its three bits there."""
    six = np.uint64(63)
    bits = (_ONE << (run & six)) | (_ONE << ((run >> np.uint64(6)) & six)) | (_ONE << ((run >> np.uint64(12)) & six))
    return (run >> np.uint64(32)) & np.uint64(size - 1), bits


@numba.njit(cache=True, nogil=True)
def _filter(runs: Hashes) -> Hashes:
    size = 1024
    while size * 3 < len(runs):
        size *= 2
    bits = np.zeros(size, np.uint64)
    for run in runs:
        slot, mask = _slot(run, size)
        bits[slot] |= mask
    return bits


@numba.njit(cache=True, nogil=True, inline="always")
def _find(run: np.uint64, known: Hashes, bits: Hashes) -> int:
    """The run's place in `known`, or -1."""
    slot, mask = _slot(run, len(bits))
    if bits[slot] & mask != mask:
        return -1
    # Hashes are uniform, so the place is near its share of the range: gallop out from there.
    low = high = int(float(run >> np.uint64(32)) * 2.0**-32 * len(known))
    step = 256
    while (low > 0 and known[low] > run) or (high < len(known) and known[high] <= run):
        low, high, step = max(low - step, 0), min(high + step, len(known)), step * 4
    place = low + int(np.searchsorted(known[low:high], run))
    return place if place < len(known) and known[place] == run else -1


@numba.njit(cache=True, nogil=True)
def _scratch(offsets: NDArray[np.int64]) -> tuple[Hashes, Hashes]:
    longest = np.diff(offsets).max() if len(offsets) > 1 else 0
    return np.empty(longest // 2 + 2, np.uint64), np.empty(longest // 2 + 2, np.uint64)


@numba.njit(cache=True, nogil=True)
def _overlapping(data: NDArray[np.uint8], offsets: NDArray[np.int64], known: Hashes, bits: Hashes) -> NDArray[np.bool_]:
    words, runs = _scratch(offsets)
    found = np.zeros(len(offsets) - 1, np.bool_)
    for text in range(len(found)):
        suspects = 0
        for place in range(_runs(words, _words(data[offsets[text] : offsets[text + 1]], words), runs)):
            slot, mask = _slot(runs[place], len(bits))  # no branch here, so that the cache misses overlap
            words[suspects] = runs[place]
            suspects += bits[slot] & mask == mask
        for run in words[:suspects]:
            if _find(run, known, bits) >= 0:
                found[text] = True
                break
    return found


@numba.njit(cache=True, nogil=True)
def _telling_runs(data: NDArray[np.uint8], offsets: NDArray[np.int64]) -> tuple[Hashes, NDArray[np.int64]]:
    """The runs with enough distinct words, text after text, and where each text's end."""
    words, runs = _scratch(offsets)
    kept, ends, total = np.empty(len(data) // 2 + len(offsets), np.uint64), np.empty(len(offsets) - 1, np.int64), 0
    seen = np.empty(_DISTINCT_WORDS, np.uint64)
    for text in range(len(ends)):
        for place in range(_runs(words, _words(data[offsets[text] : offsets[text + 1]], words), runs)):
            distinct = 0
            for step in range(WORDS):
                word = words[place + step]
                new = word & _ONE == _ONE
                for earlier in range(distinct):
                    new &= seen[earlier] != word
                seen[distinct] = word
                distinct += new
                if distinct == _DISTINCT_WORDS:
                    kept[total] = runs[place]
                    total += 1
                    break
        ends[text] = total
    return kept[:total], ends


@numba.njit(cache=True, nogil=True)
def _only_in_short_stretches(runs: Hashes, ends: NDArray[np.int64], common: Hashes, bits: Hashes) -> NDArray[np.bool_]:
    """Which common runs never lie in a passage's length of consecutive common runs."""
    short = np.ones(len(common), np.bool_)
    first = 0
    for end in ends:
        for place in range(first, end + 1):
            if place == end or _find(runs[place], common, bits) < 0:
                if place - first + WORDS - 1 >= _PASSAGE_WORDS:
                    for run in runs[first:place]:
                        short[_find(run, common, bits)] = False
                first = min(place + 1, end)
    return short
