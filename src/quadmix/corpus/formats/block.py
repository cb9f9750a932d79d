"""What every input format yields."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from quadmix.corpus.files import Shard

BLOCK_BYTES = 4 << 20
BLOCK_ROWS = 1 << 15

Rows = NDArray[np.int64]


class Mark(NamedTuple):
    """A place where reading can start again. A format that cannot seek ignores it."""

    row: int = 0
    offset: int = 0  # in the format's own unit


@dataclass(frozen=True)
class Request:
    shard: Shard
    text: str  # the text column, by which a header is recognised
    columns: Sequence[str] | None = None  # a format may return more
    start: Mark = Mark()  # noqa: RUF009


@dataclass(frozen=True)
class Block:
    """Consecutive rows that are decoded only when asked for."""

    mark: Mark
    rows: int
    load: Callable[[Rows | None], Iterable[pa.RecordBatch]]  # sorted rows within the block, or None for all


@dataclass(frozen=True)
class Format:
    blocks: Callable[[Request], Iterator[Block]]
    seeks: bool  # when not compressed as a whole
    schema: Callable[[Request], pa.Schema] | None  # None if only the rows say which columns there are
