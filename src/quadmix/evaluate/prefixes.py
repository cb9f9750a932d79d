"""A validation set laid out so that the text which documents start with in common is computed once.

Documents that share a long prefix form a tree with one node per distinct prefix. Nodes are numbered depth first, so a
node's descendants are the run that follows it, and "may attend to" is two comparisons.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numba import njit
from numpy.typing import NDArray

from quadmix.valset.valset import ValSet

_SIZE_TOLERANCE = 1.02  # trees in one batch differ in size by less than this factor
_MOST_SKIPPED = 4096  # nodes; a tree is computed at once, so skipping must not let it grow without bound


@dataclass(frozen=True)
class Forest:
    token: NDArray[np.int64]  # [nodes]
    depth: NDArray[np.int64]  # [nodes], the position in the document
    end: NDArray[np.int64]  # [nodes], one past the node's last descendant
    roots: NDArray[np.int64]  # [trees + 1], each tree's first node
    predictor: NDArray[np.int64]  # [scored tokens], the node whose output predicts each

    def predictions(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The scored tokens in the order of their predictors, and the offsets [trees + 1] that divide them by tree."""
        by_node = np.argsort(self.predictor, kind="stable")
        return by_node, np.searchsorted(self.predictor[by_node], self.roots)

    def batches(self, nodes: int) -> Iterator[NDArray[np.int64]]:
        """Groups of trees of like size and with a like number of predictors, of about `nodes` nodes each."""
        sizes = np.diff(self.roots)
        band = (np.log(sizes) / np.log(_SIZE_TOLERANCE)).astype(np.int64)
        order = np.lexsort((np.diff(np.searchsorted(np.unique(self.predictor), self.roots)), band))
        for trees in np.split(order, np.flatnonzero(np.diff(band[order])) + 1):
            yield from np.array_split(trees, min(len(trees), -(-int(sizes[trees].sum()) // nodes)))


def grow_forest(valset: ValSet, attention_cost: float, skips_after: int = _MOST_SKIPPED) -> Forest:
    """A document joins a tree only where that saves work, at the model's `Shape.attention_cost`.

    `skips_after` is for an attention that passes over at most so many keys of other branches.
    """
    scored = np.flatnonzero(valset.scored)
    starts = valset.offsets[:-1]
    stops = scored[np.searchsorted(scored, valset.offsets[1:]) - 1]  # a document's last scored token is never read
    tokens = valset.tokens.astype(np.uint32)
    spans = [tokens[start:stop].tobytes() for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]
    order = np.array(sorted(range(len(spans)), key=spans.__getitem__), dtype=np.int64)
    node_at, token, depth, end, roots = _grow(tokens, starts[order], stops[order], attention_cost, skips_after)
    return Forest(token, depth, end, roots, node_at[scored - 1])


@njit(cache=True, nogil=True)
def _grow(
    tokens: NDArray[np.uint32],
    starts: NDArray[np.int64],
    stops: NDArray[np.int64],
    attention_cost: float,
    skips_after: int,
) -> tuple[NDArray[np.int64], ...]:
    node_at = np.zeros(len(tokens), np.int64)
    token, depth, end = np.empty_like(node_at), np.empty_like(node_at), np.empty_like(node_at)
    roots = np.empty(len(starts) + 1, np.int64)
    nodes = trees = previous = previous_length = 0
    for document in range(len(starts)):
        start, length = starts[document], stops[document] - starts[document]
        shared = 0
        while shared < min(length, previous_length) and tokens[start + shared] == tokens[previous + shared]:
            shared += 1
        # Joining saves the shared nodes, but the new ones then pass over the tree's other branches, masked.
        others = nodes - roots[trees - 1] - shared
        masked = min(others, skips_after) if others < _MOST_SKIPPED else others
        if shared == 0 or shared < attention_cost * (length - shared) * masked:
            shared = 0
            roots[trees] = nodes
            trees += 1
        node_at[start : start + shared] = node_at[previous : previous + shared]
        for position in range(shared, length):
            node_at[start + position], token[nodes], depth[nodes] = nodes, tokens[start + position], position
            nodes += 1
        for position in range(length):
            end[node_at[start + position]] = nodes
        previous, previous_length = start, length
    roots[trees] = nodes
    return node_at, token[:nodes].copy(), depth[:nodes].copy(), end[:nodes].copy(), roots[: trees + 1]
