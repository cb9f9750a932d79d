"""Attention within prefix trees, and Hugging Face's layout of RoPE, on one CPU core in float32."""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from quadmix.proxy.simd import (
    LANES,
    STEP,
    Singles,
    add,
    exp2,
    fma,
    load,
    maximum,
    multiply,
    products,
    splat,
    store,
    subtract,
)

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
                    found = products(keys, (start + k) * width, width, 1, queries, 0, LANES, width)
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
                    found = products(values, start * width + channel, 1, width, scores, 0, LANES, count)
                    for i in range(STEP):
                        store(sums, (channel + i) * LANES, fma(load(sums, (channel + i) * LANES), kept, found[i]))
                start += count
            store(totals, 0, total)
            for lane in range(LANES):
                target, inverse = out[node[lane], head[lane]], np.float32(1) / totals[lane]
                for channel in range(width):
                    target[channel] = sums[channel, lane] * inverse


@njit(cache=True, nogil=True)
def rotate(heads: Singles, cos: Singles, sin: Singles) -> None:
    """RoPE, in place, on [nodes, heads, width]. A channel turns with the one half a width on."""
    half = heads.shape[2] // 2
    for node in range(len(heads)):
        for head in heads[node]:
            low, high, c, s = head[:half], head[half:], cos[node], sin[node]
            for k in range(half):
                low[k], high[k] = low[k] * c[k] - high[k] * s[k], high[k] * c[k] + low[k] * s[k]
