"""A proxy's training data: pieces of the pool's documents, drawn so that two recipes differ in little but the recipe.

Every draw is a hash of the document, so recipes under one seed share their pieces and their order wherever they
overlap. Within a document, pieces are drawn at even steps rather than by coin flips.
"""

from dataclasses import dataclass

import numpy as np
from numba import njit
from numpy.typing import NDArray

from quadmix.corpus.hashing import mix, salt, unit


@dataclass(frozen=True)
class Stream:
    """Pieces end to end, each followed by end-of-text, read as rows that overlap by one token."""

    store: NDArray[np.unsignedinteger]  # the pool's tokens
    starts: NDArray[np.int64]  # [pieces], in `store`
    edges: NDArray[np.int64]  # [pieces + 1], in the stream
    end_of_text: int
    context: int
    rows: int

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, rows: slice) -> NDArray[np.int64]:
        first, last, _ = rows.indices(self.rows)
        tokens = np.empty((last - first) * self.context + 1, np.int64)
        _read(tokens, first * self.context, np.asarray(self.store), self.starts, self.edges, self.end_of_text)
        return np.lib.stride_tricks.sliding_window_view(tokens, self.context + 1)[:: self.context]


def draw_stream(
    store: NDArray[np.unsignedinteger],
    offsets: NDArray[np.int64],
    keys: NDArray[np.uint64],
    copies: NDArray[np.float64],
    *,
    tokens: int,
    context: int,
    end_of_text: int,
    seed: int,
) -> Stream:
    """`tokens` tokens of the selection that gives each document its expected `copies`.

    A larger selection is cut by dropping pieces with all their copies, so what remains repeats as the whole does.
    """
    kept = 1.5 * tokens / float(copies @ np.diff(offsets))  # with room to spare, as the exact cut follows
    streams = [salt(seed, purpose) for purpose in ("keep piece", "round piece", "place piece")]
    starts, lengths, priority, place = _pieces(offsets, keys, copies, context - 1, kept, *streams)
    wanted = np.argsort(priority, kind="stable")
    wanted = wanted[: np.searchsorted(np.cumsum(lengths[wanted] + 1), tokens, side="right") + 1]
    order = wanted[np.argsort(place[wanted], kind="stable")]
    edges = np.concatenate([[0], np.cumsum(lengths[order] + 1)])
    return Stream(store, starts[order], edges, end_of_text, context, max(1, tokens // context))


@njit(cache=True, nogil=True)
def _pieces(
    offsets: NDArray[np.int64],
    keys: NDArray[np.uint64],
    copies: NDArray[np.float64],
    longest: int,
    kept: float,
    keeping: np.uint64,
    rounding: np.uint64,
    placing: np.uint64,
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float64], NDArray[np.float64]]:
    """For each copy of each piece: its start, length, priority (low is kept first) and place in [0, 1)."""
    starts, lengths, priorities, places = [], [], [], []
    for document in np.flatnonzero(copies):
        key, start, length = keys[document], offsets[document], offsets[document + 1] - offsets[document]
        count = -(-length // longest)
        for piece in range(count):
            # Steps of an irrational size spread any run of pieces evenly over [0, 1).
            priority = (unit(key, keeping) + piece * 0.6180339887498949) % 1.0
            times = int(copies[document] + (unit(key, rounding) + piece * 0.41421356237309515) % 1.0)
            for copy in range(times if priority < kept else 0):
                starts.append(start + piece * length // count)
                lengths.append((piece + 1) * length // count - piece * length // count)
                priorities.append(priority)
                places.append((unit(mix(key + np.uint64(piece)), placing) + copy / times) % 1.0)
    return np.array(starts), np.array(lengths), np.array(priorities), np.array(places)


@njit(cache=True, nogil=True)
def _read(
    out: NDArray[np.int64],
    position: int,
    store: NDArray[np.unsignedinteger],
    starts: NDArray[np.int64],
    edges: NDArray[np.int64],
    end_of_text: int,
) -> None:
    """Fill `out` from `position` on. A draw that fell a little short starts over."""
    position %= edges[-1]
    piece = np.searchsorted(edges, position, side="right") - 1
    for index in range(len(out)):
        if position + 1 < edges[piece + 1]:
            out[index] = store[starts[piece] + position - edges[piece]]
            position += 1
        else:
            out[index] = end_of_text
            piece = (piece + 1) % len(starts)
            position = edges[piece]
