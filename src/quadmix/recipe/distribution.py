"""Cumulative distributions of more keys than fit in memory, from histograms that merge.

Each pass over the data fills one level of cells. A cell that is too heavy, and holds more than one distinct key, is
cut up for the next pass. So a tied value ends up alone in a cell and is exact, and any other key is interpolated
within a light one. Tallies are integers, so how the data is divided among workers changes nothing.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

# A node maps a key to base + (key − low)·|slope|: a child's index where the slope is negative, else the result.
_NODE = np.dtype([("low", np.int64), ("slope", np.float64), ("base", np.float64)])
_WEIGHT, _LOW, _HIGH = range(3)
_FEWEST_CHILDREN, _MOST_CHILDREN = 8, 2**18
_BLOCK = 1024  # keys that descend together


@dataclass(frozen=True)
class Precision:
    key_bits: int
    first_bits: int  # the leading bits that choose a key's first cell
    limit: float  # the largest share of its group that a cell of several keys may hold
    aim: float  # the share that new cells are cut to
    relative: float  # near the start, both shrink in step with the share before the cell, from this share down
    own: float  # how much of its own weight a key's value counts: ½ gives mid-ranks, 1 includes it


class Distribution(NamedTuple):
    """Maps a key to the share of its group's weight that lies at lower keys."""

    nodes: NDArray[np.void]
    shift: int  # a key's first node is (group << bits) + (key >> shift)
    bits: int
    depth: int  # the levels of nodes that have children
    open_cells: int  # the cells that the next pass fills; they follow `nodes`

    def shares(self, keys: NDArray[np.int64], group: NDArray[np.int32]) -> NDArray[np.float64]:
        return _look_up(*self[:4], keys, group)

    def empty_tally(self) -> NDArray[np.int64]:
        """The (weight, lowest key, highest key) of each open cell."""
        cells = np.zeros((self.open_cells, 3), np.int64)
        cells[:, _LOW] = np.iinfo(np.int64).max
        return cells

    def add(
        self, tally: NDArray[np.int64], keys: NDArray[np.int64], group: NDArray[np.int32], weight: NDArray[np.int32]
    ) -> NDArray[np.bool_]:
        """Add keys to `tally`. Returns which fell in open cells: later passes need no others."""
        return _count(*self[:4], keys, group, weight, tally)


def summarise(
    run_pass: Callable[[Distribution], Iterable[NDArray[np.int64]]],
    totals: NDArray[np.int64],
    mean_weight: float,
    precision: Precision,
) -> tuple[Distribution, NDArray[np.int64]]:
    """`run_pass` gives tallies that together cover the data once. `totals` is each group's weight.

    Also returns the running weight, through all groups in turn, at the end of every occupied cell.
    """
    nodes, starts = np.zeros(0, _NODE), np.cumsum(totals) - totals
    first_level = precision.key_bits - precision.first_bits, precision.first_bits
    families = np.stack([np.arange(len(totals)), starts, np.full(len(totals), 1 << precision.first_bits)], axis=1)
    settings = (precision.limit, precision.aim, precision.relative, precision.own, float(mean_weight))
    ends: list[NDArray[np.int64]] = []
    while len(families) or not ends:
        cells = reduce(_merged, run_pass(Distribution(nodes, *first_level, len(ends), int(families[:, 2].sum()))))
        known, nodes = nodes, np.zeros(len(nodes) + len(cells), _NODE)
        nodes[: len(known)].view(np.int64)[:] = known.view(np.int64)  # many times faster than copying records
        families, closed = _close(nodes, cells, families, starts, totals, *settings)
        ends.append(closed)
    return Distribution(nodes, *first_level, len(ends) - 1, 0), np.sort(np.concatenate(ends))


@njit(cache=True, nogil=True)
def _descend(
    nodes: NDArray, shift: int, bits: int, depth: int, keys: NDArray, group: NDArray, at: NDArray, moving: NDArray
) -> None:
    """Set `at` to each key's leaf, or to its open cell past the nodes.

    All keys go down one level at a time, without branches, so that their cache misses overlap.
    """
    count = len(keys)
    for i in range(count):
        at[i], moving[i] = (group[i] << bits) + (keys[i] >> shift), i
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
def _count(
    nodes: NDArray, shift: int, bits: int, depth: int, keys: NDArray, group: NDArray, weight: NDArray, cells: NDArray
) -> NDArray[np.bool_]:
    counted, at, moving = np.empty(len(keys), np.bool_), np.empty(_BLOCK, np.uint32), np.empty(_BLOCK, np.uint32)
    for first in range(0, len(keys), _BLOCK):
        span = slice(first, first + _BLOCK)
        block, weights, is_open = keys[span], weight[span], counted[span]
        _descend(nodes, shift, bits, depth, block, group[span], at, moving)
        count = np.uint64(0)
        for i in range(len(block)):
            is_open[i], moving[count] = at[i] >= len(nodes), i
            count += np.uint64(is_open[i])
        for j in range(count):
            i = moving[j]
            cell = np.uint32(at[i] - len(nodes))
            cells[cell, _WEIGHT] += weights[i]
            cells[cell, _LOW] = min(cells[cell, _LOW], block[i])
            cells[cell, _HIGH] = max(cells[cell, _HIGH], block[i])
    return counted


@njit(cache=True, nogil=True)
def _look_up(nodes: NDArray, shift: int, bits: int, depth: int, keys: NDArray, group: NDArray) -> NDArray[np.float64]:
    shares, at, moving = np.empty(len(keys)), np.empty(_BLOCK, np.uint32), np.empty(_BLOCK, np.uint32)
    for first in range(0, len(keys), _BLOCK):
        span = slice(first, first + _BLOCK)
        block, found = keys[span], shares[span]
        _descend(nodes, shift, bits, depth, block, group[span], at, moving)
        for i in range(len(block)):
            leaf = nodes[at[i]]
            found[i] = leaf.base + (block[i] - leaf.low) * leaf.slope
    return shares


@njit(cache=True, nogil=True)
def _merged(cells: NDArray[np.int64], other: NDArray[np.int64]) -> NDArray[np.int64]:
    for at in range(len(cells)):
        cells[at, _WEIGHT] += other[at, _WEIGHT]
        cells[at, _LOW] = min(cells[at, _LOW], other[at, _LOW])
        cells[at, _HIGH] = max(cells[at, _HIGH], other[at, _HIGH])
    return cells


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
