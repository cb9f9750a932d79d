"""A validation set in memory: documents end to end, without padding."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class ValSet:
    """Every document has a scored token, and its first token, which nothing predicts, is never scored."""

    tokens: NDArray[np.unsignedinteger]  # [tokens]
    scored: NDArray[np.bool_]  # [tokens], true at the scored token itself
    offsets: NDArray[np.int64]  # [documents + 1]
    task: NDArray[np.int32]  # [documents], an index into `tasks`
    held_out: NDArray[np.bool_]  # [documents]
    tasks: tuple[str, ...]
    categories: tuple[str, ...]  # one per task
    metadata: dict[str, Any]  # source, tokenizer, strategy

    def __len__(self) -> int:
        return len(self.task)

    def take(self, documents: NDArray[np.intp]) -> "ValSet":
        lengths = np.diff(self.offsets)[documents]
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        positions = np.repeat(self.offsets[documents] - offsets[:-1], lengths) + np.arange(offsets[-1])
        return replace(
            self,
            tokens=self.tokens[positions],
            scored=self.scored[positions],
            offsets=offsets,
            task=self.task[documents],
            held_out=self.held_out[documents],
        )
