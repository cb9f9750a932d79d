"""The classes that one pass of the sampled softmax sees."""

import numpy as np
from numpy.typing import NDArray


class NegativeSampler:
    """Every target of the pass, plus a systematic sample of the other tokens."""

    def __init__(self, frequencies: NDArray[np.float64], negatives: int, seed: int) -> None:
        # The square root spreads the draws: common tokens are mostly among the targets already.
        weights = np.sqrt(frequencies)
        self._chance = np.minimum(negatives * weights / weights.sum(), 1.0)
        self._edges = np.cumsum(self._chance)
        self._random = np.random.default_rng(seed)

    def draw(self, targets: NDArray[np.integer]) -> tuple[NDArray[np.int64], NDArray[np.float32], NDArray[np.int64]]:
        """The classes (the targets', then the drawn ones), the drawn ones' chances, and each target's class."""
        present, places = np.unique(targets, return_inverse=True)
        points = np.arange(self._random.random(), self._edges[-1], 1.0)
        drawn = np.searchsorted(self._edges[:-1], points, side="right")
        drawn = drawn[~np.isin(drawn, present, kind="table")]
        return np.concatenate([present, drawn]), self._chance[drawn].astype(np.float32), places
