"""What the unigram model counts: the distinct tokens that the validation sets score, called words here.

Counting is one pass over the sample's tokens, and keeps 8 bytes for each distinct word of each document.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray
from scipy.sparse import csr_array

from quadmix.valset.valset import ValSet


class Rows(NamedTuple):
    """A sparse table of documents × words."""

    offsets: NDArray[np.int64]  # [documents + 1]
    word: NDArray[np.uint32]  # [entries]
    count: NDArray[np.float32]  # type: ignore[assignment]  # [entries]


def count_words(
    store: NDArray[np.unsignedinteger],
    starts: NDArray[np.int64],
    lengths: NDArray[np.int32],
    valsets: Sequence[ValSet],
    vocabulary: int,
) -> tuple[Rows, csr_array]:
    """The words of the documents at `starts` in `store`, and each word's weight in each item's loss, [items, words]."""
    words, word = np.unique(np.concatenate([valset.tokens[valset.scored] for valset in valsets]), return_inverse=True)
    scored = np.concatenate([valset.scored_counts() for valset in valsets])
    item = np.repeat(np.arange(len(scored)), scored)
    items = csr_array((1 / scored[item], (item, word)), shape=(len(scored), len(words)))
    word_of = np.full(vocabulary, -1, np.int32)
    word_of[words] = np.arange(len(words))
    return Rows(*_count(np.asarray(store), starts, lengths, word_of, len(words))), items


@njit(cache=True, nogil=True)
def _count(
    store: NDArray[np.unsignedinteger],
    starts: NDArray[np.int64],
    lengths: NDArray[np.int32],
    word_of: NDArray[np.int32],
    words: int,
) -> tuple[NDArray[np.int64], NDArray[np.uint32], NDArray[np.float32]]:
    offsets, size = np.zeros(len(starts) + 1, np.int64), np.minimum(lengths, words).sum()
    word, count = np.empty(size, np.uint32), np.empty(size, np.float32)  # pages that stay unused cost no memory
    entry = np.full(words, -1, np.int64)  # where each word was last written
    filled = 0
    for document in range(len(starts)):
        for token in store[starts[document] : starts[document] + lengths[document]]:
            found = word_of[token]
            if found >= 0:
                if entry[found] < offsets[document]:
                    entry[found], word[filled], count[filled] = filled, found, 0
                    filled += 1
                count[entry[found]] += 1
        offsets[document + 1] = filled
    return offsets, word[:filled], count[:filled]
