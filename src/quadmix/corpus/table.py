"""Documents as columns of numbers: all that a recipe needs to select them, without their text."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

COPIES = "@copies"  # the built-in score: how many times a document occurs in the corpus


@dataclass(frozen=True)
class DocumentTable:
    domain: NDArray[np.int32]  # [documents], an index into `domains`
    scores: NDArray[np.float64]  # [documents, criteria]; higher is better, NaN is missing
    tokens: NDArray[np.int32]  # [documents]
    key: NDArray[np.uint64]  # [documents], a hash of shard and row, from which seeded draws start
    row: NDArray[np.int64]  # [documents], the row number in its shard
    domains: tuple[str, ...]
    criteria: tuple[str, ...]
    absent: NDArray[np.bool_] | None = None  # [documents, criteria]: its source has no such score. None if all have

    def __len__(self) -> int:
        return len(self.domain)
