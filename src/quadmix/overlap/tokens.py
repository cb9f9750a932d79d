"""Splitting UTF-8 text into normalised words, numbers and symbols, each as a 64-bit hash.

Text is read as if it had been put into Unicode's NFKD form and case-folded. A token's low 17 bits describe it: the
count of its letters (8 bits), that of its digits (8 bits), and whether it is only a part of a word. A symbol has none.
"""

import unicodedata
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from quadmix.base.hashing import mix

Hashes = NDArray[np.uint64]

LETTERS, DIGITS, PART = np.uint64(0xFF), np.uint64(0xFF00), np.uint64(0x10000)
DESCRIPTION = LETTERS | DIGITS | PART
PARTS_PER_WORD = 3

# In scripts without spaces each character, with its marks, is a token. An ideograph counts as a word.
_IDEOGRAPHS = ((0x3005, 0x3007), (0x3400, 0x9FFF), (0xA000, 0xA48C), (0xF900, 0xFAFF), (0x17000, 0x18D8F),
               (0x20000, 0x323AF))  # fmt: skip
# Thai and Lao; Myanmar; Khmer; Tai Le and Tai Lue; Tai Tham; Balinese; kana and Bopomofo; Javanese; Tai Viet
_PARTS = ((0x0E00, 0x0EFF), (0x1000, 0x109F), (0x1780, 0x17FF), (0x1950, 0x19DF), (0x1A20, 0x1AAF), (0x1B00, 0x1B7F),
          (0x3040, 0x31FF), (0xA980, 0xA9FF), (0xAA60, 0xAADF))  # fmt: skip
# Beside format characters: the grapheme joiner, Arabic's tatweel and variation selectors
_INVISIBLE = ((0x034F, 0x034F), (0x0640, 0x0640), (0xFE00, 0xFE0F))
_CHARACTERS = 0x323B0  # later ones are tags, selectors and private, and are skipped
_OPERATORS = "-*/%&\\"  # which Unicode classes as punctuation
_LABELS = ("question", "answer", "choices", "options", "ii", "iii", "iv")

_ZERO, _ONE, _ALL = np.uint64(0), np.uint64(1), np.uint64(2**64 - 1)
_JOINS, _MARK, _UNORDERED = np.uint64(1), np.uint64(2), np.uint64(4)


class Alphabet(NamedTuple):
    """What each character is normalised to: the rows `starts[c]:starts[c + 1]` of `units`."""

    starts: NDArray[np.int64]
    units: Hashes  # [units, 3]: hash (0 for a separator), description, flags; the first 128 rows are ASCII
    labels: Hashes  # the tokens of `_LABELS`


@cache
def alphabet() -> Alphabet:
    points = np.arange(_CHARACTERS, dtype=np.uint32)
    characters = points.tobytes().decode("utf-32-le", "replace")
    category = np.array(list(map(unicodedata.category, characters)), "U2")
    major = category.astype("U1")

    def within(ranges: tuple[tuple[int, int], ...]) -> NDArray[np.bool_]:
        return np.logical_or.reduce([(first <= points) & (points <= last) for first, last in ranges])

    digit, mark = category == "Nd", major == "M"
    letter = (major == "L") | ((major == "N") & ~digit)
    ideograph, part = letter & within(_IDEOGRAPHS), letter & within(_PARTS)
    symbol = np.isin(category, ["Sm", "So", "Ps", "Pe"]) | np.isin(points, list(map(ord, _OPERATORS)))
    # Normalisation sorts these marks. Hashing them without regard to order has the same effect.
    unordered = np.zeros_like(mark)
    unordered[mark] = [unicodedata.combining(chr(point)) > 0 for point in points[mark]]

    # The digits' hashes are linear, so that counting shows as even steps.
    spread: Any = (points + _ONE) * np.uint64(0x9E3779B97F4A7C15)
    hashes = np.where(digit, spread, mix.py_func(spread)) * (letter | digit | mark | symbol)
    description = (letter | (mark & ~unordered)) + 2 * ideograph + 0x100 * digit + int(PART) * part
    flags = _JOINS * ((letter | digit) & ~ideograph & ~part) + _MARK * mark + _UNORDERED * unordered

    folded = "\0".join(characters[1:])
    for _ in range(2):  # Unicode's compatibility caseless match
        folded = unicodedata.normalize("NFKD", folded).casefold()
    units = np.frombuffer(f" \0{unicodedata.normalize('NFKD', folded)}".encode("utf-32-le"), np.uint32)
    owners = np.cumsum(units == 0)
    kept = (units != 0) & ~((category == "Cf") | within(_INVISIBLE))[units]
    table = np.stack([hashes, description.astype(np.uint64), flags], axis=1)[units[kept]]
    result = Alphabet(np.searchsorted(owners[kept], np.arange(_CHARACTERS + 1)), table, np.zeros(8, np.uint64))
    split_words(np.frombuffer(" ".join(_LABELS).encode(), np.uint8), result, result.labels)
    return result


def max_tokens(size: int) -> int:
    """The most tokens that `size` bytes can give, and some to spare. One character can expand to six."""
    return 2 * size + 2


@numba.njit(cache=True, nogil=True)
def split_words(text: NDArray[np.uint8], alphabet: Alphabet, tokens: Hashes) -> int:
    """Fill `tokens` and return how many there are. ASCII takes no branch."""
    starts, units, _ = alphabet
    count, token, description, joins, index, size = _ZERO, _ZERO, _ZERO, _ZERO, _ZERO, np.uint64(len(text))
    while index < size:
        point = np.uint64(text[index])
        index += _ONE
        if point < 0x80:
            keep = _ZERO - (joins & units[point, 2])
            joins = units[point, 2]
            tokens[count] = (token << np.uint64(17)) + description
            count += np.uint64(token != _ZERO) & ~keep
            token = (_rotate(token) & keep) + units[point, 0]
            description = (description & keep) + units[point, 1]
            continue
        more = np.uint64(1 + (point >= 0xE0) + (point >= 0xF0))
        if point < 0xC2 or index + more > size:  # not UTF-8
            continue
        point &= np.uint64(0x3F) >> more
        for _ in range(more):
            point = (point << np.uint64(6)) | (np.uint64(text[index]) & np.uint64(0x3F))
            index += _ONE
        if point >= _CHARACTERS:
            continue
        for unit in range(starts[point], starts[point + _ONE]):
            flags = units[unit, 2]
            keep = _ALL if flags & _MARK else _ZERO - (joins & flags)
            joins = joins if flags & _MARK else flags & _JOINS
            tokens[count] = (token << np.uint64(17)) + description
            count += np.uint64(token != _ZERO) & ~keep
            token = ((token if flags & _UNORDERED else _rotate(token)) & keep) + units[unit, 0]
            description = (description & keep) + units[unit, 1]
    tokens[count] = (token << np.uint64(17)) + description
    return int(count) + int(token != _ZERO)


@numba.njit(cache=True, nogil=True, inline="always")
def _rotate(value: np.uint64) -> np.uint64:
    return (value << np.uint64(7)) | (value >> np.uint64(57))


@numba.njit(cache=True, nogil=True)
def drop_symbols(tokens: Hashes) -> Hashes:
    """The words and numbers, moved to the front of `tokens`."""
    count = _ZERO
    for token in tokens:
        tokens[count] = token
        count += np.uint64(token & DESCRIPTION != _ZERO)
    return tokens[:count]


@numba.njit(cache=True, nogil=True)
def drop_labels(words: Hashes, labels: Hashes) -> Hashes:
    """The words but those that a quiz's layout adds: single letters and digits, "Question", "Answer" and the like."""
    count = _ZERO
    for word in words:
        label = (word & DESCRIPTION == 1) | (word & DESCRIPTION == 0x100)
        for index in range(len(_LABELS)):
            label |= word == labels[index]
        words[count] = word
        count += np.uint64(not label)
    return words[:count]
