"""A batch of texts, split once for all the built-in annotators.

A token is a sequence of letters, digits and underscores, or of other marks, as in DSIR. Letter case is ignored, and
a Chinese or Japanese character is a token of its own. A word is a token with a letter in it.
"""

from functools import cache, cached_property
from typing import NamedTuple
from unicodedata import category

import numba
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from quadmix.base.arrays import text_buffers
from quadmix.base.hashing import mix

Hashes = NDArray[np.uint64]
Offsets = NDArray[np.int64]

# A character's group: a token ends where the group changes.
_SPACE, _MARK, _ALPHANUMERIC, _IDEOGRAPH = range(4)
_LETTER = 4
_IDEOGRAPHS = (slice(0x3040, 0xA000), slice(0xF900, 0xFB00))
_BASE = np.uint64(0x9E3779B97F4A7C15)
_ONE = np.uint64(1)


class Tokens(NamedTuple):
    hashes: Hashes  # odd for a word
    offsets: Offsets  # [texts + 1], into `hashes`
    starts: Offsets  # each token's first byte


class Texts:
    def __init__(self, strings: pa.Array) -> None:
        """`strings` are large strings without nulls, and valid UTF-8."""
        self.strings = strings
        self.data, self.bounds = text_buffers(strings)

    def __len__(self) -> int:
        return len(self.strings)

    @cached_property
    def tokens(self) -> Tokens:
        most = self.bounds[-1] - self.bounds[0]  # pages that stay untouched cost nothing
        hashes, starts, offsets = np.empty(most, np.uint64), np.empty(most, np.int64), np.zeros_like(self.bounds)
        _split(self.data, self.bounds, _characters(), hashes, starts, offsets)
        return Tokens(hashes[: offsets[-1]], offsets, starts[: offsets[-1]])

    def spell(self, token: int) -> str:
        _, offsets, starts = self.tokens
        text = np.searchsorted(offsets, token, side="right") - 1
        end = starts[token + 1] if token + 1 < offsets[text + 1] else self.bounds[text + 1]
        return self.data[starts[token] : end].tobytes().decode().strip().lower()


def is_blank(texts: pa.Array) -> pa.Array:
    return pc.or_(pc.equal(pc.binary_length(texts), 0), pc.utf8_is_space(texts))


@numba.njit(cache=True, nogil=True, inline="always")
def extend(gram: np.uint64, token: np.uint64) -> np.uint64:
    """The hash of an n-gram with one more token."""
    return mix(gram * _BASE + token)


@cache
def _characters() -> NDArray[np.int32]:
    """By code point below 65,536: its lower case << 3 | whether it is a letter << 2 | its group."""
    characters = list(map(chr, range(1 << 16)))
    kind = np.array([*map(category, characters)], "U1")
    letter = (kind == "L") | (kind == "M")  # many scripts write vowels as combining marks
    group = np.where(letter | (kind == "N"), _ALPHANUMERIC, _MARK)
    group[ord("_")] = _ALPHANUMERIC
    group[list(map(str.isspace, characters))] = _SPACE
    for span in _IDEOGRAPHS:
        group[span][letter[span]] = _IDEOGRAPH
    lower = np.array([ord(character.lower()[0]) for character in characters])
    return (lower << 3 | letter * _LETTER | group).astype(np.int32)


@numba.njit(cache=True, nogil=True)
def _split(
    data: NDArray[np.uint8], bounds: Offsets, table: NDArray[np.int32], hashes: Hashes, starts: Offsets, ends: Offsets
) -> None:
    count = 0
    for text in range(len(bounds) - 1):
        at, end = bounds[text], bounds[text + 1]
        token, letters, previous = _ONE, 0, _SPACE
        while at <= end:  # one step past the end, as a space, closes the last token
            point, size = data[np.uint64(at)] if at < end else 32, 1
            if point >= 0x80:
                size = 2 + (point >= 0xE0) + (point >= 0xF0)
                point &= 0x7F >> size
                for step in range(1, size):
                    point = point << 6 | data[at + step] & 0x3F
            code = table[np.uint64(point)] if size < 4 else point << 3 | _MARK
            group = code & 3
            if group != previous or group == _IDEOGRAPH:
                if previous != _SPACE:
                    hashes[count] = mix(token) & ~_ONE | np.uint64(letters & _LETTER != 0)
                    count += 1
                if group != _SPACE:
                    starts[count] = at
                token, letters, previous = _ONE, 0, group
            token = (token + np.uint64(code)) * _BASE
            letters |= code
            at += size
        ends[text + 1] = count
