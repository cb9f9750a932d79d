"""Which parts of a benchmark's text are evidence of a copy, and which could be on any page.

An n-gram needs enough distinct words, and must be no template. A phrase, which is a whole short piece of a row, needs
enough characters or, if it is a formula, enough symbols that neither count on nor repeat.
"""

import numba
import numpy as np
from numpy.typing import NDArray

from quadmix.overlap.hashes import HashSet, end_of, find, hash_of, may_hold, ngrams
from quadmix.overlap.pieces import ITEM
from quadmix.overlap.tokens import DIGITS, LETTERS, PART, Alphabet, Hashes, drop_labels, drop_symbols, split_words

WORDS = 13  # of an n-gram
SHORTEST, LONGEST = 4, 24  # words of a phrase
HINT = 3  # follows the kinds of piece: a whole item that is too short to be evidence alone

# Counting, repeated symbols and tables of figures match by chance, so an n-gram needs this many distinct non-numbers.
_DISTINCT_WORDS = 7
_PHRASE_WORDS = 3  # the same for a phrase
_CHARACTERS = (36, 44, 60)  # that a phrase needs, by the kind of piece
_STEPS = (8, 12, 16)  # that a formula needs, by the kind of piece
_WINDOW_STEPS, _WINDOW_SIGNS, _WINDOW_STRIDE = 12, 4, 4  # for windows of a piece that is longer than a phrase
_PASSAGE_WORDS = 64

Integers = NDArray[np.int64]
Texts = tuple[NDArray[np.uint8], Integers]  # UTF-8 bytes, and offsets [texts + 1]


@numba.njit(cache=True, nogil=True)
def distinctive_ngrams(texts: Texts, alphabet: Alphabet, scratch: Hashes) -> tuple[Hashes, Integers]:
    """The n-grams that have enough distinct words, text after text, and where each text's end."""
    data, offsets = texts
    kept, ends, total = np.empty(len(data) // 4, np.uint64), np.zeros(len(offsets) - 1, np.int64), 0
    for text in range(len(ends)):
        words = drop_symbols(scratch[0, : split_words(data[offsets[text] : offsets[text + 1]], alphabet, scratch[0])])
        hashes = ngrams(words, WORDS, scratch[1])
        if total + len(hashes) > len(kept):
            kept = np.concatenate((kept, np.empty(total + len(hashes), np.uint64)))
        seen = scratch[2]  # one bit for each word: their union in an n-gram nearly always proves enough distinct ones
        for index in range(len(words)):
            seen[index] = np.uint64(words[index] & LETTERS != 0) << (words[index] >> np.uint64(58))
        for start in range(len(hashes)):
            union = np.uint64(0)
            for step in range(WORDS):
                union |= seen[np.uint64(start + step)]
            for _ in range(_DISTINCT_WORDS - 1):
                union &= union - np.uint64(1)
            if union or _has_words(words[start : end_of(words, start, WORDS)], _DISTINCT_WORDS):
                kept[total] = hashes[start]
                total += 1
        ends[text] = total
    return kept[:total], ends


@numba.njit(cache=True, nogil=True)
def mark_templates(hashes: Hashes, ends: Integers, common: HashSet, rows: int) -> NDArray[np.bool_]:
    """Which of `common` are in `rows` rows, and in no passage's length of consecutive common n-grams."""
    known, bits = common
    counts, last_row, passage = np.zeros(len(known), np.int64), np.full(len(known), -1), np.zeros(len(known), np.bool_)
    first = 0
    for row, end in enumerate(ends):
        for index in range(first, end + 1):
            found = find(known, hashes[index]) if index < end and may_hold(bits, hashes[index]) else -1
            if found >= 0:
                counts[found] += last_row[found] != row
                last_row[found] = row
                continue
            if index - first + WORDS - 1 >= _PASSAGE_WORDS:
                for inside in range(first, index):
                    passage[find(known, hashes[inside])] = True
            first = min(index + 1, end)
    return (counts >= rows) & ~passage


@numba.njit(cache=True, nogil=True)
def distinctive_phrases(texts: Texts, kinds: Integers, alphabet: Alphabet, scratch: Hashes) -> Hashes:
    """[phrases, 4]: the phrase's hash, that of its opening, the index of its piece, and its kind."""
    data, offsets = texts
    phrases = [np.uint64(0)][:0]  # empty, and typed
    for piece, kind in enumerate(kinds):
        tokens = scratch[: split_words(data[offsets[piece] : offsets[piece + 1]], alphabet, scratch)]
        # A formula keeps its symbols and single digits, so it differs from its instruction and from a table of digits.
        if end_of(tokens, 0, LONGEST) >= len(tokens):
            if _signs(tokens) >= 2 and _has_opening(tokens) and _has_steps(tokens, _STEPS[kind]):
                phrases.extend(_entry(tokens, piece, kind))
        elif _signs(tokens) >= _WINDOW_SIGNS:
            for start in range(0, len(tokens) - LONGEST + _WINDOW_STRIDE, _WINDOW_STRIDE):
                first, signs = np.uint64(min(start, len(tokens) - LONGEST)), 0
                for step in range(LONGEST):  # without a slice, which costs more than the count
                    signs += tokens[first + np.uint64(step)] & LETTERS == 0
                if signs >= _WINDOW_SIGNS and _has_steps(tokens[first:][:LONGEST], _WINDOW_STEPS):
                    phrases.extend(_entry(tokens[first:][:LONGEST], piece, ITEM))
        if len(tokens) > 8 * LONGEST:
            continue
        words = drop_labels(drop_symbols(tokens), alphabet.labels)
        if end_of(words, 0, LONGEST) >= len(words) and _has_opening(words) and _has_words(words, _PHRASE_WORDS):
            if _characters(words) >= _CHARACTERS[kind]:
                phrases.extend(_entry(words, piece, kind))
            elif kind == ITEM:
                phrases.extend(_entry(words, piece, HINT))
    return np.array(phrases).reshape(-1, 4)


@numba.njit(cache=True, nogil=True)
def _has_opening(tokens: Hashes) -> bool:
    return end_of(tokens, 0, SHORTEST) <= len(tokens)


@numba.njit(cache=True, nogil=True)
def _entry(tokens: Hashes, piece: int, kind: int) -> list[np.uint64]:
    return [hash_of(tokens), hash_of(tokens[: end_of(tokens, 0, SHORTEST)]), np.uint64(piece), np.uint64(kind)]


@numba.njit(cache=True, nogil=True)
def _signs(tokens: Hashes) -> int:
    """How many are numbers or symbols."""
    count = 0
    for token in tokens:
        count += token & LETTERS == 0
    return count


@numba.njit(cache=True, nogil=True)
def _has_words(words: Hashes, needed: int) -> bool:
    """Whether so many are distinct, and no numbers."""
    for index, word in enumerate(words):
        new = word & LETTERS != 0
        for earlier in range(index):
            new &= words[earlier] != word
        if (needed := needed - new) == 0:
            return True
    return False


@numba.njit(cache=True, nogil=True, inline="always")
def _is_new_step(tokens: Hashes, index: int, lag: int) -> bool:
    """Whether no earlier token differs by as much from the one `lag` before it. Counting and repeats are not new."""
    new, step = True, tokens[index] - tokens[index - lag]
    for earlier in range(index - lag):
        new &= tokens[np.uint64(earlier + lag)] - tokens[earlier] != step
    return new


@numba.njit(cache=True, nogil=True)
def _characters(words: Hashes) -> int:
    """The length with spaces, as a measure of rarity. A word counts up to 10, digits double, and repeats nothing."""
    total = 0
    for index, word in enumerate(words):
        if index == 0 or _is_new_step(words, index, 1):
            total += (
                2 if word & PART else min(int(np.int64(word & LETTERS) + 2 * np.int64(word & DIGITS) // 256) + 1, 10)
            )
    return total


@numba.njit(cache=True, nogil=True)
def _has_steps(tokens: Hashes, needed: int) -> bool:
    """Whether so many tokens neither count on nor repeat, side by side or with a sign between. Each digit is one."""
    for lag in (1, 2):
        total, index = 0, lag
        while total < needed and index < len(tokens):
            if not tokens[index] & PART and _is_new_step(tokens, index, lag):
                total += max(int(np.int64(tokens[index] & DIGITS)) // 256, 1)
            index += 1
        if total < needed:
            return False
    return True
