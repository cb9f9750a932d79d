"""The largest input that is read. A check raises ValueError, to which the reader adds the file's name."""

from collections.abc import Iterator
from itertools import accumulate
from typing import IO

ROW_BYTES = 256 * 10**6  # a document or an item with its other fields; also a whole recipe
LABELS = 10_000  # domains, or tasks
CRITERIA = 256
COLUMNS = 2_000  # of a corpus, nested fields included
NESTING = 32  # levels of objects and lists, the row itself included

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def check_size(size: int, what: str = "a row") -> None:
    if size > ROW_BYTES:
        raise ValueError(f"{what} is larger than the limit of {ROW_BYTES / 1e6:g} MB")


def check_depth(depth: int) -> None:
    if depth > NESTING:
        raise ValueError(f"its values are nested deeper than the limit of {NESTING} levels")


def bounded_lines(text: IO[str]) -> Iterator[str]:
    """A file without line ends is refused before it fills the memory."""
    while line := text.readline(ROW_BYTES + 1):
        check_size(len(line))
        yield line


class JsonDepth:
    """Follows JSON piece by piece, so that a parser never meets what is nested too deep."""

    def __init__(self, depth: int = 0) -> None:
        self._depth, self._in_string, self._backslash = depth, False, b""

    def feed(self, piece: bytes) -> None:
        unescaped = (self._backslash + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._backslash = b"\\" * unescaped.endswith(b"\\")
        stretches = unescaped.translate(None, _NOT_STRUCTURE).split(b'"')
        steps = (1 if bracket in b"[{" else -1 for bracket in b"".join(stretches[self._in_string :: 2]))
        depths = list(accumulate(steps, initial=self._depth))
        check_depth(max(depths))
        self._depth, self._in_string = depths[-1], self._in_string ^ (len(stretches) % 2 == 0)


def check_json_depth(value: bytes) -> None:
    if value.count(b"[") + value.count(b"{") > NESTING:
        JsonDepth().feed(value)
