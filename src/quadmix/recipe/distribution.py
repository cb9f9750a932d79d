"""Cumulative distributions of more keys than fit in memory, from histograms that merge.

Each pass over the data fills one level of cells. A cell that is too heavy, and holds more than one distinct key, is
cut up for the next pass. So a tied value ends up alone in a cell and is exact, and any other key is interpolated
within a light one. Tallies are integers, so how the data is divided among workers changes nothing.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from numba import njit
from numpy.typing import NDArray

# A node maps a key to base + (key − low)·|slope|: a child's index where the slope is negative, else the result.
_NODE = np.dtype([("low", np.int64), ("slope", np.float64), ("base", np.float64)])
_WEIGHT, _LOW, _HIGH = range(3)
_FEWEST_CHILDREN, _MOST_CHILDREN = 16, 2**18
_BLOCK = 1024  # keys that descend together


@dataclass(frozen=True)
class Precision:
    key_bits: int
    first_cells: int  # per group
    limit: float  # the largest share of its group that a cell of several keys may hold
    aim: float  # the share that new cells are cut to
    relative: float  # near the start, both shrink in step with the share before the cell, from this share down
    own: float  # how much of its own weight a key's value counts: ½ gives mid-ranks, 1 includes it


@dataclass(frozen=True)
class Distribution:
    """Maps a key to the share of its group's weight that lies at lower keys. Node g is group g's root."""

    nodes: NDArray[np.void]
    depth: int  # the levels of nodes that have children, below the roots
    open_cells: int  # the cells that the next pass fills; they follow `nodes`

    def shares(self, keys: NDArray[np.int64], group: NDArray[np.int32]) -> NDArray[np.float64]:
        return _look_up(self.nodes, self.depth, keys, group)

    def tally(self, batches: Iterable[tuple[NDArray[np.int64], NDArray[np.int32], NDArray[np.int32]]]) -> NDArray:
        """The (weight, lowest key, highest key) of each open cell, over batches of (keys, group, weight)."""
        cells = np.zeros((self.open_cells, 3), np.int64)
        cells[:, _LOW] = np.iinfo(np.int64).max
        for keys, group, weight in batches:
            _tally(self.nodes, self.depth, keys, group, weight, cells)
        return cells


def summarise(
    run_pass: Callable[[Distribution], Iterable[NDArray[np.int64]]],
    totals: NDArray[np.int64],
    mean_weight: float,
    precision: Precision,
) -> tuple[Distribution, NDArray[np.int64]]:
    """`run_pass` gives tallies that together cover the data once. `totals` is each group's weight.

    Also returns the running weight, through all groups in turn, at the end of every occupied cell.
    """
    groups, width = len(totals), precision.first_cells
    nodes = np.zeros(groups, _NODE)
    nodes["slope"], nodes["base"] = -width / 2.0**precision.key_bits * (1 - 1e-9), groups + width * np.arange(groups)
    starts = np.cumsum(totals) - totals
    families = np.stack([np.arange(groups), starts, np.full(groups, width)], axis=1)
    settings = (precision.limit, precision.aim, precision.relative, precision.own, float(mean_weight))
    ends: list[NDArray[np.int64]] = []
    while len(families):
        tallies = iter(run_pass(Distribution(nodes, len(ends), int(families[:, 2].sum()))))
        cells = next(tallies)
        for other in tallies:
            cells = _merged(cells, other)
        nodes = np.concatenate([nodes, np.zeros(len(cells), _NODE)])
        families, closed = _close(nodes, cells, families, starts, totals, *settings)
        ends.append(closed)
    return Distribution(nodes, len(ends) - 1, 0), np.sort(np.concatenate(ends or [starts]))


@njit(cache=True, nogil=True)
def _descend(
    nodes: NDArray, depth: int, keys: NDArray, group: NDArray, at: NDArray[np.uint32], moving: NDArray[np.uint32]
) -> None:
    """Set `at` to each key's leaf, or to its open cell past the nodes.

    All keys go down one level at a time, without branches, so that their cache misses overlap.
    """
    for i in range(len(keys)):
        root = nodes[np.uint32(group[i])]
        at[i], moving[i] = np.int64(root.base) - np.int64(keys[i] * root.slope), i
    count = len(keys)
    for _ in range(depth):
        deeper = np.uint64(0)
        for j in range(count):
            i = moving[j]
            node = nodes[at[i]]
            inner = node.slope < 0
            child = np.int64(node.base) - np.int64((keys[i] - node.low) * node.slope)
            at[i] += inner * (child - at[i])
            moving[deeper] = i
            deeper += np.uint64(inner)
        count = int(deeper)


@njit(cache=True, nogil=True)
def _tally(nodes: NDArray, depth: int, keys: NDArray, group: NDArray, weight: NDArray, cells: NDArray) -> None:
    at, moving = np.empty(_BLOCK, np.uint32), np.empty(_BLOCK, np.uint32)
    for first in range(0, len(keys), _BLOCK):
        block, weights = keys[first : first + _BLOCK], weight[first : first + _BLOCK]
        _descend(nodes, depth, block, group[first : first + _BLOCK], at, moving)
        for i in range(len(block)):
            if at[i] >= len(nodes):
                cell = np.uint32(at[i] - len(nodes))
                cells[cell, _WEIGHT] += weights[i]
                cells[cell, _LOW] = min(cells[cell, _LOW], block[i])
                cells[cell, _HIGH] = max(cells[cell, _HIGH], block[i])


@njit(cache=True, nogil=True)
def _look_up(nodes: NDArray, depth: int, keys: NDArray, group: NDArray) -> NDArray[np.float64]:
    shares, at, moving = np.empty(len(keys)), np.empty(_BLOCK, np.uint32), np.empty(_BLOCK, np.uint32)
    for first in range(0, len(keys), _BLOCK):
        block, found = keys[first : first + _BLOCK], shares[first : first + _BLOCK]
        _descend(nodes, depth, block, group[first : first + _BLOCK], at, moving)
        for i in range(len(block)):
            leaf = nodes[at[i]]
            found[i] = leaf.base + (block[i] - leaf.low) * leaf.slope
    return shares


@njit(cache=True, nogil=True)
def _merged(cells: NDArray[np.int64], other: NDArray[np.int64]) -> NDArray[np.int64]:
    both = np.empty_like(cells)
    for at in range(len(cells)):
        both[at, _WEIGHT] = cells[at, _WEIGHT] + other[at, _WEIGHT]
        both[at, _LOW] = min(cells[at, _LOW], other[at, _LOW])
        both[at, _HIGH] = max(cells[at, _HIGH], other[at, _HIGH])
    return both


@njit(cache=True, nogil=True)
def _close(
    nodes: NDArray,
    cells: NDArray[np.int64],
    families: NDArray[np.int64],
    starts: NDArray[np.int64],
    totals: NDArray[np.int64],
    limit: float,
    aim: float,
    relative: float,
    own: float,
    mean_weight: float,
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Turn filled cells into the last nodes. A family is (group, running weight before it, cells).

    Returns the families of the cells that were cut up, and the running weight at the end of the others.
    """
    first, next_child = len(nodes) - len(cells), len(nodes)
    cut, ends = np.empty((len(cells), 3), np.int64), np.empty(len(cells), np.int64)
    at = cuts = closed = 0
    for family in range(len(families)):
        group, running = families[family, 0], families[family, 1]
        total = max(totals[group], 1)
        for _ in range(families[family, 2]):
            weight, low, span = cells[at, _WEIGHT], cells[at, _LOW], cells[at, _HIGH] - cells[at, _LOW]
            before, node = running - starts[group], nodes[first + at]
            scale = min(total, before / relative) if relative else total
            node.low = low
            if span > 0 and weight > limit * scale:
                wanted = weight / max(aim * scale, mean_weight / 2)
                children = int(min(max(wanted, _FEWEST_CHILDREN), _MOST_CHILDREN, span + 1.0))
                node.slope, node.base = -children / (span + 1.0) * (1 - 1e-9), next_child
                if children > span:  # a cell for each key
                    node.slope = -1.0
                cut[cuts] = group, running, children
                cuts, next_child = cuts + 1, next_child + children
            else:
                edge = min(mean_weight, weight / 2) if span > 0 else weight  # what the lowest key weighs
                node.slope, node.base = (weight - edge) / max(span, 1) / total, (before + own * edge) / total
                if weight:
                    ends[closed], closed = running + weight, closed + 1
            at, running = at + 1, running + weight
    return cut[:cuts].copy(), ends[:closed].copy()
