"""The parts of a transformer's forward pass that PyTorch does slowly on one CPU core, in float32."""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from quadmix.evaluate.simd import LANES, add, divide, exp2, fma, load, maximum, multiply, splat, store, subtract

Singles = NDArray[np.float32]

STEP = 4  # running sums in the inner loop
CHUNK = 128  # keys whose scores stay in the first-level cache
_HIDDEN = -1e30


@njit(cache=True, nogil=True, error_model="numpy")
def attend_trees(
    query: Singles,
    key: Singles,
    value: Singles,
    scale: float,
    asking: NDArray[np.int64],
    end: NDArray[np.int64],
    out: Singles,
) -> None:
    """Fill `out` at the `asking` nodes, which ascend. A node sees those up to itself whose `end` lies beyond it.

    `query` and `out` are [nodes, heads, width]. `key` and `value` are [key heads, nodes + STEP, width].
    Each query is a lane of a vector, so keys and values need no repacking and softmax needs no sums across lanes.
    """
    group, width = query.shape[1] // len(key), query.shape[2]
    # Scores are scaled only after their top is taken off. Some models' scores are huge, and would lose precision.
    rows, to_bits = len(asking) * group, splat(scale * np.log2(np.e))
    queries, sums = np.zeros((width, LANES), np.float32), np.empty((width, LANES), np.float32)
    scores, totals = np.zeros((CHUNK, LANES), np.float32), np.empty(LANES, np.float32)
    node, head = np.empty(LANES, np.int64), np.empty(LANES, np.int64)
    for shared in range(len(key)):
        keys, values = key[shared].ravel(), value[shared].ravel()
        for first in range(0, rows, LANES):
            for lane in range(LANES):  # spare lanes repeat the last query
                row = min(first + lane, rows - 1)
                node[lane], head[lane] = asking[row // group], shared * group + row % group
                source = query[node[lane], head[lane]]
                for channel in range(width):
                    queries[channel, lane] = source[channel]
            low, high = node[0], node[-1]
            top, total, start = splat(_HIDDEN / 2), splat(0), 0
            sums[:] = 0
            while start <= high:
                if end[start] <= low:  # no query here descends from this node
                    start = end[start]
                    continue
                count = min(CHUNK, high + 1 - start)
                for k in range(0, count, STEP):
                    found = _products(keys, (start + k) * width, width, 1, queries, width)
                    for i in range(STEP):
                        store(scores, (k + i) * LANES, found[i])
                new_top = top
                for k in range(count):
                    if start + k > low or end[start + k] <= high:
                        for lane in range(LANES):
                            if not start + k <= node[lane] < end[start + k]:
                                scores[k, lane] = _HIDDEN
                    new_top = maximum(new_top, load(scores, k * LANES))
                kept, top = exp2(multiply(subtract(top, new_top), to_bits)), new_top
                total = multiply(total, kept)
                for k in range(count):
                    weight = exp2(multiply(subtract(load(scores, k * LANES), top), to_bits))
                    store(scores, k * LANES, weight)
                    total = add(weight, total)
                for channel in range(0, width, STEP):
                    found = _products(values, start * width + channel, 1, width, scores, count)
                    for i in range(STEP):
                        store(sums, (channel + i) * LANES, fma(load(sums, (channel + i) * LANES), kept, found[i]))
                start += count
            store(totals, 0, total)
            for lane in range(LANES):
                target, inverse = out[node[lane], head[lane]], np.float32(1) / totals[lane]
                for channel in range(width):
                    target[channel] = sums[channel, lane] * inverse


@njit(cache=True, nogil=True, error_model="numpy")
def gated(gate: Singles, up: Singles) -> Singles:
    """silu(gate) × up, for at least LANES values."""
    out, one, to_bits = np.empty_like(gate), splat(1), splat(-np.log2(np.e))
    for start in range(0, gate.size, LANES):
        at = min(start, gate.size - LANES)  # a last, short vector overlaps the one before
        x = load(gate, at)
        store(out, at, divide(multiply(x, load(up, at)), add(exp2(multiply(x, to_bits)), one)))
    return out


@njit(cache=True, nogil=True, fastmath={"reassoc", "contract"})
def rms_norm(rows: Singles, weight: Singles, epsilon: float) -> Singles:
    out = np.empty_like(rows)
    for row in range(len(rows)):
        squares = np.float32(0)
        for k in range(len(weight)):
            squares += rows[row, k] * rows[row, k]
        scale = np.float32((squares / len(weight) + epsilon) ** -0.5)
        for k in range(len(weight)):
            out[row, k] = rows[row, k] * scale * weight[k]
    return out


@njit(cache=True, nogil=True)
def rotate(heads: Singles, cos: Singles, sin: Singles) -> None:
    """RoPE, in place, on [nodes, heads, width]. A channel turns with the one half a width on."""
    half = heads.shape[2] // 2
    for node in range(len(heads)):
        for head in heads[node]:
            low, high, c, s = head[:half], head[half:], cos[node], sin[node]
            for k in range(half):
                low[k], high[k] = low[k] * c[k] - high[k] * s[k], high[k] * c[k] + low[k] * s[k]


@njit(forceinline=True)
def _products(a: Singles, at: int, down: int, across: int, b: Singles, depth: int) -> tuple[object, ...]:
    """For each i < STEP, the sum over k < depth of a[at + i × down + k × across] × b[k]."""
    c0 = c1 = c2 = c3 = splat(0)
    for k in range(depth):
        lanes, index = load(b, k * LANES), at + k * across
        # Unsigned, so that Numba does not test for an index from the end.
        c0 = fma(splat(a[np.uintp(index)]), lanes, c0)
        c1 = fma(splat(a[np.uintp(index + down)]), lanes, c1)
        c2 = fma(splat(a[np.uintp(index + 2 * down)]), lanes, c2)
        c3 = fma(splat(a[np.uintp(index + 3 * down)]), lanes, c3)
    return c0, c1, c2, c3
