"""Negative sampling: the tokens that the sampled softmax scores each target against, and their weights."""

from itertools import count

import numpy as np
from numba import njit
from numpy.typing import NDArray

_GROUP_TOKENS = 2048  # that share their classes, on any device; more would bring more targets to score each against
_ROUNDING = 64  # of the number of classes, so that few shapes arise: each costs a kernel or a graph

Draw = tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float32]]


class NegativeSampler:
    """For each group of targets: the targets themselves, plus a systematic sample of the other tokens."""

    def __init__(self, frequencies: NDArray[np.float64], negatives: int, seed: int) -> None:
        # The square root spreads the draws: common tokens are mostly among the targets already.
        weights = np.sqrt(frequencies)
        self._chance = np.minimum(negatives * weights / weights.sum(), 1.0)
        self._edges = np.cumsum(self._chance)
        self._random = np.random.default_rng(seed)

    def draw(self, targets: NDArray[np.int64]) -> Draw:
        """Each target's class [groups, targets], each class's token and how many it stands for [groups, classes].

        A drawn class stands for 1 / its chance, a target for 1, and padding for 0.
        """
        groups = next(groups for groups in count(-(-len(targets) // _GROUP_TOKENS)) if len(targets) % groups == 0)
        return _draw(targets.reshape(groups, -1), self._random.random(groups), self._edges, self._chance)


@njit(cache=True, nogil=True)
def _draw(
    targets: NDArray[np.int64], starts: NDArray[np.float64], edges: NDArray[np.float64], chance: NDArray[np.float64]
) -> Draw:
    target_classes, class_of = np.empty_like(targets), np.full(len(edges), -1, np.int32)
    tokens = np.empty((len(targets), targets.shape[1] + int(edges[-1]) + 1 + _ROUNDING), np.int64)
    stands_for, widest = np.zeros(tokens.shape, np.float32), 0
    for group in range(len(targets)):
        tokens[group], classes = targets[group, 0], 0
        for position, token in enumerate(targets[group]):
            if class_of[token] < 0:
                class_of[token], tokens[group, classes], stands_for[group, classes] = classes, token, 1
                classes += 1
            target_classes[group, position] = class_of[token]
        for token in np.searchsorted(edges[:-1], np.arange(starts[group], edges[-1], 1.0), side="right"):
            if class_of[token] < 0:
                tokens[group, classes], stands_for[group, classes] = token, 1 / chance[token]
                classes += 1
        class_of[targets[group]] = -1
        widest = max(widest, -(-classes // _ROUNDING) * _ROUNDING)
    return target_classes, tokens[:, :widest].copy(), stands_for[:, :widest].copy()
