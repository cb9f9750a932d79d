"""Reading a remote file in few, large requests, and each byte once.

A reader says which byte ranges it expects to read. Neighbouring ranges are joined, and fetched in pieces of up to 64 MB
when they are first touched. A piece is dropped once it has been read, so a worker holds one or two.
"""

import io
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

REQUEST_BYTES = 64 << 20
PEEK_BYTES = 4 << 20  # in a request, where only a file's first rows are wanted
_GAP_BYTES = 8 << 20  # unwanted bytes that take about as long to fetch as another request does
_LEAST_BYTES = 256 << 10  # for a read that was not expected, such as that of a footer
_HELD_REQUESTS = 3


@dataclass(eq=False)
class _Piece:
    start: int
    data: bytes
    unread: float  # expected bytes; infinite in a header or footer, which is read again and again


@dataclass
class _Held:
    """What was fetched of one file. It outlasts a reader, since a job opens its file for the columns and the rows."""

    file: Hashable
    pieces: list[_Piece] = field(default_factory=list)  # the last used is last
    lock: threading.Lock = field(default_factory=threading.Lock)  # a paused reader may go on in another thread


_this_thread = threading.local()


class RangeReader(io.RawIOBase):
    """`fetch(start, stop)` makes one request. `file` changes when the bytes do."""

    def __init__(self, file: Hashable, size: int, fetch: Callable[[int, int], bytes], peek: bool = False) -> None:
        if not hasattr(_this_thread, "held") or _this_thread.held.file != file:
            _this_thread.held = _Held(file)
        self._held, self._size, self._fetch, self._position = _this_thread.held, size, fetch, 0
        self._peek, self._request = peek, PEEK_BYTES if peek else REQUEST_BYTES
        self._planned: list[tuple[int, int, float]] = []

    def expect(self, ranges: ArrayLike) -> None:
        """`ranges` are the [start, stop) that will be read, with no overlap."""
        bounds = np.minimum(np.sort(np.ravel(ranges)), self._size)
        starts, stops = bounds[::2], bounds[1::2]
        read_before = np.cumsum(np.column_stack([np.zeros_like(starts), stops - starts]))  # at each bound
        self._planned = []
        for joined in np.split(bounds, 2 * np.flatnonzero(starts[1:] - stops[:-1] > _GAP_BYTES) + 2):
            if len(joined):
                cuts = np.linspace(joined[0], joined[-1], -((joined[0] - joined[-1]) // self._request) + 1).astype(int)
                expected = np.diff(np.interp(cuts, bounds, read_before))
                self._planned += zip(cuts[:-1].tolist(), cuts[1:].tolist(), expected.tolist(), strict=True)

    def read(self, size: int | None = -1) -> bytes:
        stop = self._size if size is None or size < 0 else min(self._position + size, self._size)
        found = []
        with self._held.lock:
            while self._position < stop:
                piece = self._piece(self._position, stop)
                found.append(piece.data[self._position - piece.start : stop - piece.start])
                piece.unread -= len(found[-1])
                self._position += len(found[-1])
        return b"".join(found)

    def _piece(self, position: int, wanted: int) -> _Piece:
        pieces = self._held.pieces
        for piece in pieces:
            if 0 <= position - piece.start < len(piece.data):
                pieces.append(pieces.pop(pieces.index(piece)))
                return piece
        start = min(position, self._size - _LEAST_BYTES)  # a footer is read from its end
        unexpected = max(start, 0), min(max(wanted, start + _LEAST_BYTES), self._size), np.inf
        plan = [(0, self._size, np.inf)] if self._size <= self._request else self._planned
        start, stop, unread = next((each for each in plan if each[0] <= position < each[1]), unexpected)
        pieces[:] = [piece for piece in pieces if piece.unread >= 1 or self._peek]
        while pieces and sum(len(piece.data) for piece in pieces) + stop - start > _HELD_REQUESTS * REQUEST_BYTES:
            del pieces[0]
        pieces.append(_Piece(start, self._fetch(start, stop), unread))
        return pieces[-1]

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
