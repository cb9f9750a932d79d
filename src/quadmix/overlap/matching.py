"""Finding documents that share a run of 13 words with the validation set.

A word is a run of letters and digits, with ASCII case ignored; a Chinese or Japanese character is a word of its own.
Runs are compared by 64-bit hashes: a small bit filter turns nearly all away before the sorted list is searched.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numba
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from quadmix.arrays import text_buffers
from quadmix.hashing import mix
from quadmix.storage import save_array

RULES = 1  # raise it when a change to matching makes cached results stale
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
# UTF-8 bytes, their offsets, and room for the longest text's words and runs.
_Texts = tuple[NDArray[np.uint8], NDArray[np.int64], Hashes, Hashes]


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
    strings = pa.array(list(dict.fromkeys(texts)), pa.large_string())
    hashes, ends = np.empty(strings.nbytes // 2, np.uint64), np.zeros(len(strings), np.int64)
    _telling_runs(_prepare(strings), hashes, ends)
    distinct, counts = np.unique(hashes[: ends.max(initial=0)], return_counts=True)
    if len(common := np.flatnonzero(counts >= _TEMPLATE_TEXTS)):
        passage = np.zeros(len(common), np.bool_)
        _mark_passages(hashes, ends, _with_filter(distinct[common]), passage)
        distinct = np.delete(distinct, common[~passage])
    return _with_filter(distinct)


def shared_runs(texts: Sequence[str]) -> tuple[Hashes, NDArray[np.int64]]:
    """The hashes of each text's telling runs of 13 words, templates left out, and where each text's hashes end."""
    strings = pa.array(texts, pa.large_string())
    hashes, ends = np.empty(strings.nbytes // 2, np.uint64), np.zeros(len(strings), np.int64)
    _telling_runs(_prepare(strings), hashes, ends)
    hashes = hashes[: ends.max(initial=0)]
    kept = np.isin(hashes, collect_runs(texts).sorted)
    return hashes[kept], np.concatenate([[0], np.cumsum(kept)])[ends]


def save_runs(path: Path, runs: Runs) -> None:
    save_array(path, np.concatenate([np.array([len(runs.bits)], np.uint64), runs.bits, runs.sorted]))


def load_runs(path: Path) -> Runs:
    stored = np.asarray(np.load(path, mmap_mode="c"))
    return Runs(sorted=stored[1 + int(stored[0]) :], bits=stored[1 : 1 + int(stored[0])])


def _with_filter(hashes: Hashes) -> Runs:
    bits = np.zeros(1 << (len(hashes) // 3 + 1023).bit_length(), np.uint64)  # over 20 bits a run
    _fill_filter(hashes, bits)
    return Runs(hashes, bits)


def overlapping(texts: pa.Array, runs: Runs) -> NDArray[np.bool_]:
    """Which of the large strings `texts` contain one of the runs."""
    found = np.zeros(len(texts), np.bool_)
    _mark_overlaps(_prepare(texts), runs.sorted, runs.bits, found)
    return found


def _prepare(texts: pa.Array) -> _Texts:
    data, offsets = text_buffers(texts)
    words, runs = np.empty((2, np.diff(offsets).max(initial=0) // 2 + 2), np.uint64)
    return data, offsets, words, runs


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
def _fill_filter(runs: Hashes, bits: Hashes) -> None:
    for run in runs:
        slot, mask = _slot(run, len(bits))
        bits[slot] |= mask


@numba.njit(cache=True, nogil=True)
def _find(run: np.uint64, known: Hashes) -> int:
    """The run's place in `known`, or -1. Hashes are uniform, so the search starts at its share of their range."""
    low = high = int(float(run >> np.uint64(32)) * 2.0**-32 * len(known))
    step = 256
    while (low > 0 and known[low] > run) or (high < len(known) and known[high] <= run):
        low, high, step = max(low - step, 0), min(high + step, len(known)), step * 4
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if known[middle] <= run else (low, middle)
    return low if low < len(known) and known[low] == run else -1


@numba.njit(cache=True, nogil=True)
def _mark_overlaps(texts: _Texts, known: Hashes, bits: Hashes, found: NDArray[np.bool_]) -> None:
    data, offsets, words, runs = texts
    for text in range(len(found)):
        suspects = 0
        for place in range(_runs(words, _words(data[offsets[text] : offsets[text + 1]], words), runs)):
            slot, mask = _slot(runs[place], len(bits))  # no branch here, so that the cache misses overlap
            words[suspects] = runs[place]
            suspects += bits[slot] & mask == mask
        for place in range(suspects):
            if _find(words[place], known) >= 0:
                found[text] = True
                break


@numba.njit(cache=True, nogil=True)
def _telling_runs(texts: _Texts, kept: Hashes, ends: NDArray[np.int64]) -> None:
    """Fill `kept` with the runs that have enough distinct words, text after text, and `ends` with each text's end."""
    data, offsets, words, runs = texts
    total = 0
    for text in range(len(ends)):
        distinct = 0  # in the run, less its last word
        count = _runs(words, _words(data[offsets[text] : offsets[text + 1]], words), runs)
        for place in range(WORDS - 1 if count else 0):
            distinct += _is_new(words[place], words, 0, place)
        for place in range(count):
            distinct += _is_new(words[place + WORDS - 1], words, place, WORDS - 1)
            kept[total] = runs[place]
            total += distinct >= _DISTINCT_WORDS
            distinct -= _is_new(words[place], words, place + 1, WORDS - 1)
        ends[text] = total


@numba.njit(cache=True, nogil=True)
def _is_new(word: np.uint64, words: Hashes, first: int, count: int) -> bool:
    """Whether `word` has a letter and is not among `count` words from `first` on."""
    new = word & _ONE == _ONE
    for step in range(count):
        new &= words[np.uint64(first + step)] != word
    return new


@numba.njit(cache=True, nogil=True)
def _mark_passages(runs: Hashes, ends: NDArray[np.int64], common: Runs, passage: NDArray[np.bool_]) -> None:
    """Mark the common runs that lie in a passage's length of consecutive common runs."""
    known, bits = common
    first = 0
    for end in ends:
        for place in range(first, end + 1):
            slot, mask = _slot(runs[place], len(bits))  # `runs` is longer than its last end
            if place == end or bits[slot] & mask != mask or _find(runs[place], known) < 0:
                if place - first + WORDS - 1 >= _PASSAGE_WORDS:
                    for inside in range(first, place):
                        passage[_find(runs[inside], known)] = True
                first = min(place + 1, end)
