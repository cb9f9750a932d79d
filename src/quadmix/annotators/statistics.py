"""Three shares that are low in menus, tables, spam and boilerplate. None needs a list of one language's words."""

from pathlib import Path
from typing import Any

import numba
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from quadmix.annotators.annotator import Annotate, BuiltInOptions, Columns
from quadmix.annotators.words import Hashes, Offsets, Texts, extend

# Read as a number, a line's last bytes: closers are passed over, and then it must end as a sentence does.
_CLOSERS = np.array([int.from_bytes(mark.encode()) for mark in "\"')]*”’»」』）"])
_FULL_STOPS = np.array([int.from_bytes(mark.encode()) for mark in ".!?。！？।؟۔։።"])
_ONE = np.uint64(1)


class Statistics:
    @property
    def columns(self) -> dict[str, pa.DataType]:
        return dict.fromkeys(("word_share", "sentence_share", "unrepeated_share"), pa.float32())

    @property
    def settings(self) -> dict[str, Any]:
        return {"annotator": "statistics"}

    def fit(self, sample: Texts, seed: int, work: Path) -> Annotate:
        return statistics


def annotator(options: BuiltInOptions) -> Statistics | None:
    return Statistics() if options.statistics else None


def statistics(texts: Texts) -> Columns:
    hashes, offsets, _ = texts.tokens
    words, sentences, unrepeated = shares = np.zeros((3, len(texts)), np.float32)
    seen = np.empty(8 * np.diff(offsets).max(initial=1), np.uint64)
    _word_shares(hashes, offsets, seen, words, unrepeated)
    _sentence_shares(texts.data, texts.bounds, sentences)
    return list(shares)


@numba.njit(cache=True, nogil=True)
def _word_shares(
    hashes: Hashes, offsets: Offsets, seen: Hashes, words: NDArray[np.float32], unrepeated: NDArray[np.float32]
) -> None:
    """The share of tokens that are words, and the share of trigrams that repeat no earlier one."""
    for text in range(len(words)):
        tokens = hashes[offsets[text] : offsets[text + 1]]
        size, count, fresh = 1, 0, 0
        while size < 4 * len(tokens):
            size *= 2
        seen[:size], mask = 0, np.uint64(size - 1)
        for token in tokens:
            count += token & _ONE == _ONE
        for i in range(len(tokens) - 2):
            trigram = extend(extend(tokens[i], tokens[i + 1]), tokens[i + 2]) | _ONE
            slot = trigram >> _ONE & mask
            while seen[slot] != 0 and seen[slot] != trigram:
                slot = slot + _ONE & mask
            fresh += seen[slot] == 0
            seen[slot] = trigram
        words[text] = count / max(len(tokens), 1)
        unrepeated[text] = fresh / (len(tokens) - 2) if len(tokens) > 2 else 1


@numba.njit(cache=True, nogil=True)
def _sentence_shares(data: NDArray[np.uint8], bounds: Offsets, shares: NDArray[np.float32]) -> None:
    """The share of bytes in lines that end as a sentence. A line that starts in lower case goes on from the last."""
    for number in range(len(shares)):
        text = data[bounds[number] : bounds[number + 1]]
        start, total, finished, unfinished = 0, 0, 0, 0
        while start < len(text):
            stop = start
            while stop < len(text) and text[np.uint64(stop)] != 10:
                stop += 1
            end = stop
            while start < end and text[start] <= 32:
                start += 1
            while start < end and text[end - 1] <= 32:
                end -= 1
            unfinished = end - start + (unfinished if start < end and 97 <= text[start] <= 122 else 0)
            total += end - start
            if _ends_sentence(text[start:end]):
                finished, unfinished = finished + unfinished, 0
            start = stop + 1
        shares[number] = finished / max(total, 1)


@numba.njit(cache=True, nogil=True)
def _ends_sentence(line: NDArray[np.uint8]) -> bool:
    character, shift = 0, 0
    for byte in line[::-1]:
        character, shift = character | int(byte) << shift, shift + 8
        if byte & 0xC0 != 0x80:
            if character not in _CLOSERS:
                return character in _FULL_STOPS
            character, shift = 0, 0
    return False
