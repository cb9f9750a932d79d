"""A proxy's training data: pieces of the pool's documents, drawn so that two recipes differ in little but the recipe.

Every draw is a hash of the document, so recipes under one seed share their pieces and their order wherever they
overlap. A fractional copy is a whole document or nothing, as in the real output.
"""

import mmap
from dataclasses import dataclass

import numpy as np
from numba import njit
from numpy.typing import NDArray

from quadmix.base.hashing import mix, salt, uniform, unit
from quadmix.errors import QuadmixError

_READ_AHEAD = 2**20  # tokens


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
        self._prefetch(first * self.context + _READ_AHEAD, last * self.context + _READ_AHEAD)
        tokens = np.empty((last - first) * self.context + 1, np.int64)
        _read(tokens, first * self.context, np.asarray(self.store), self.starts, self.edges, self.end_of_text)
        return np.lib.stride_tricks.sliding_window_view(tokens, self.context + 1)[:: self.context]

    def _prefetch(self, start: int, stop: int) -> None:
        """Ask the system for this span's pieces. A pool that is not in memory would stall a GPU at each of them."""
        if isinstance(mapping := self.store.base, mmap.mmap) and hasattr(mmap, "MADV_WILLNEED"):
            first, last = np.searchsorted(self.edges[:-1], (start, stop))
            lengths = (np.diff(self.edges[first : last + 1]) - 1) * self.store.itemsize
            for begin, length in zip(
                (self.starts[first:last] * self.store.itemsize).tolist(), lengths.tolist(), strict=True
            ):
                mapping.madvise(mmap.MADV_WILLNEED, begin - begin % mmap.PAGESIZE, length + begin % mmap.PAGESIZE)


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
    times = (copies + uniform(keys, seed, "proxy copies")).astype(np.int32)
    if not (selected := int(times @ np.diff(offsets))):
        raise QuadmixError("A recipe selects no document of the proxies' pool. Raise --tokens, or add documents.")
    kept = max(1.5 * tokens, 100 * context) / selected  # with room to spare, as the exact cut follows
    pieces = _pieces(offsets, keys, times, context - 1, kept, salt(seed, "keep piece"), salt(seed, "place piece"))
    (starts, lengths), (priority, position) = pieces[:, :2].T.astype(np.int64), pieces[:, 2:].T
    wanted = np.argsort(priority, kind="stable")
    wanted = wanted[: np.searchsorted(np.cumsum(lengths[wanted] + 1), tokens, side="right") + 1]
    order = wanted[np.argsort(position[wanted], kind="stable")]
    edges = np.concatenate([[0], np.cumsum(lengths[order] + 1)])
    return Stream(store, starts[order], edges, end_of_text, context, max(1, tokens // context))


@njit(cache=True, nogil=True)
def _pieces(
    offsets: NDArray[np.int64],
    keys: NDArray[np.uint64],
    copies: NDArray[np.int32],
    longest: int,
    kept: float,
    keeping: np.uint64,
    ordering: np.uint64,
) -> NDArray[np.float64]:
    """A row for each copy of each piece: its start, length, priority (low is kept first) and position in [0, 1)."""
    pieces = [(0.0, 0.0, 0.0, 0.0)][:0]  # empty, of a type that Numba knows
    for document in np.flatnonzero(copies):
        key, start, length = keys[document], offsets[document], offsets[document + 1] - offsets[document]
        count, times = -(-length // longest), copies[document]
        for piece in range(count):
            # Steps of an irrational size spread consecutive pieces evenly over [0, 1).
            priority = (unit(key, keeping) + piece * 0.6180339887498949) % 1.0
            first, last = start + piece * length // count, start + (piece + 1) * length // count
            for copy in range(times if priority < kept else 0):
                position = (unit(mix(key + np.uint64(piece)), ordering) + copy / times) % 1.0
                pieces.append((float(first), float(last - first), priority, position))
    return np.array(pieces)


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
