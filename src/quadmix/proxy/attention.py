"""Causal attention with RoPE, and its gradient, on one CPU core in float32.

Each of `LANES` neighbouring queries is a lane of a vector, so softmax needs no sums across lanes. The attention weights
are kept for the backward pass: 2 × context bytes per token and head. Context and head width are multiples of `LANES`.
"""

import numpy as np
from numba import njit

from quadmix.proxy.simd import (
    LANES,
    STEP,
    Singles,
    add,
    divide,
    exp2,
    load,
    maximum,
    multiply,
    products,
    splat,
    store,
    subtract,
)

_CHUNK = 64  # keys whose weights and values stay in the first-level cache
_FUTURE = np.tril(np.full((LANES, LANES), -1e30, np.float32), -1)  # [keys, queries]


def attend(projected: Singles, rope: Singles) -> tuple[Singles, ...]:
    """From [rows, context, 3, heads, width] (query, key, value) to [rows, context, heads, width].

    `rope` is [context, width], each pair's cosine and sine. The output comes first; `attend_backward` needs all.
    """
    rows, context, _, heads, width = projected.shape
    shapes = [(context, heads, width), (heads, 3, context, width), (heads, context * (context + LANES) // 2)]
    saved = tuple(np.empty((rows, *shape), np.float32) for shape in (*shapes, (heads, context)))
    scratch = np.empty((width, LANES), np.float32), np.empty(width * LANES, np.float32)
    arrays = [projected, rope, _FUTURE, *saved, *scratch]
    _forward(*arrays)
    return saved


def attend_backward(gradient: Singles, rope: Singles, *saved: Singles) -> Singles:
    """The gradient for `projected`, from that for the output."""
    rows, context, heads, width = gradient.shape
    result = np.empty((rows, context, 3, heads, width), np.float32)
    shapes = (3, context, width), (LANES, width), (width, LANES), (width, LANES), _CHUNK * LANES, LANES
    arrays = [gradient, rope, *saved, result, *(np.zeros(shape, np.float32) for shape in shapes)]
    _backward(*arrays)
    return result


@njit(cache=True, nogil=True, error_model="numpy")
def _forward(
    projected: Singles,
    rope: Singles,
    future: Singles,
    out: Singles,
    packed: Singles,  # [rows, heads, 3, context, width], rotated; the query is scaled so that scores are in bits
    weights: Singles,  # [rows, heads, each block of queries' [keys, LANES]], not yet divided by their totals
    inverses: Singles,  # [rows, heads, context], of those totals
    queries: Singles,
    sums: Singles,  # these two are scratch space
) -> None:
    rows, context, heads, width = out.shape
    to_bits = np.float32(np.log2(np.e) / np.sqrt(width))
    for row in range(rows):
        for head in range(heads):
            own, kept, at = packed[row, head], weights[row, head], 0
            for position in range(context):
                for part in range(3):
                    source, target = projected[row, position, part, head], own[part, position]
                    _rotate(source, rope[position], part < 2, 1, to_bits if part == 0 else np.float32(1), target)
            key, value = own[1].reshape(-1), own[2].reshape(-1)
            for first in range(0, context, LANES):
                seen, top, total = first + LANES, splat(-1e30), splat(0)
                for lane in range(LANES):
                    for channel in range(width):
                        queries[channel, lane] = own[0, np.uintp(first + lane), channel]
                for k in range(0, seen, STEP):
                    found = products(key, k * width, width, 1, queries, 0, LANES, width)
                    for i in range(STEP):
                        score = found[i] if k < first else add(found[i], load(future, (k + i - first) * LANES))
                        store(kept, at + (k + i) * LANES, score)
                        top = maximum(top, score)
                for channel in range(width):
                    store(sums, channel * LANES, splat(0))
                for start in range(0, seen, _CHUNK):
                    count = min(_CHUNK, seen - start)
                    for k in range(count):
                        weight = exp2(subtract(load(kept, at + k * LANES), top))
                        store(kept, at + k * LANES, weight)
                        total = add(total, weight)
                    for channel in range(0, width, STEP):
                        found = products(value, start * width + channel, 1, width, kept, at, LANES, count)
                        _accumulate(sums, channel * LANES, LANES, found)
                    at += count * LANES
                store(inverses, (row * heads + head) * context + first, divide(splat(1), total))
                for lane in range(LANES):
                    inverse, target = inverses[row, head, first + lane], out[row, first + lane, head]
                    for channel in range(width):
                        target[channel] = sums[np.uintp(channel * LANES + lane)] * inverse


@njit(cache=True, nogil=True, error_model="numpy")
def _backward(
    gradient: Singles,
    rope: Singles,
    out: Singles,
    packed: Singles,
    weights: Singles,
    inverses: Singles,
    result: Singles,
    for_own: Singles,  # this and the rest are scratch space, and start at zero
    upstream: Singles,
    across: Singles,
    for_queries: Singles,
    for_scores: Singles,
    means: Singles,
) -> None:
    rows, context, heads, width = out.shape
    scales = np.float32(1 / np.sqrt(width)), np.float32(np.log(2)), np.float32(1)
    size = context * width
    for row in range(rows):
        for head in range(heads):
            own, kept, at = packed[row, head].reshape(-1), weights[row, head], 0
            for first in range(0, context, LANES):
                for lane in range(LANES):
                    query, mean = np.uintp(first + lane), np.float32(0)
                    inverse = inverses[row, head, query]
                    for channel in range(width):
                        scaled = gradient[row, query, head, channel] * inverse
                        upstream[lane, channel] = across[channel, lane] = scaled
                        mean += scaled * out[row, query, head, channel]
                    means[lane] = mean
                for start in range(0, first + LANES, _CHUNK):
                    count = min(_CHUNK, first + LANES - start)
                    keys, values = size + start * width, 2 * size + start * width
                    for k in range(0, count, STEP):
                        found = products(own, values + k * width, width, 1, across, 0, LANES, width)
                        for i in range(STEP):
                            weight = load(kept, at + (k + i) * LANES)
                            store(for_scores, (k + i) * LANES, multiply(weight, subtract(found[i], load(means, 0))))
                    for channel in range(0, width, STEP):
                        found = products(own, keys + channel, 1, width, for_scores, 0, LANES, count)
                        _accumulate(for_queries, channel * LANES, LANES, found)
                    for k in range(0, count, STEP):  # here the lanes are channels
                        for channel in range(0, width, LANES):
                            found = products(kept, at + k * LANES, LANES, 1, upstream, channel, width, LANES)
                            _accumulate(for_own, values + k * width + channel, width, found)
                            found = products(
                                for_scores, k * LANES, LANES, 1, own, first * width + channel, width, LANES
                            )
                            _accumulate(for_own, keys + k * width + channel, width, found)
                    at += count * LANES
                for lane in range(LANES):
                    for channel in range(width):
                        for_own[0, np.uintp(first + lane), channel] = for_queries[channel, lane]
                for channel in range(width):
                    store(for_queries, channel * LANES, splat(0))
            for position in range(context):
                for part in range(3):
                    source, target = for_own[part, position], result[row, position, part, head]
                    _rotate(source, rope[position], part < 2, -1, scales[part], target)
            for index in range(size, 3 * size, LANES):
                store(for_own, index, splat(0))


@njit(forceinline=True)
def _rotate(source: Singles, rope: Singles, rotated: bool, sign: int, scale: np.float32, target: Singles) -> None:
    """Copy one head's channels, with each pair scaled and turned forwards or backwards if they are `rotated`."""
    if not rotated:
        for channel in range(0, len(source), LANES):
            store(target, channel, load(source, channel))
        return
    signed = np.float32(sign) * scale
    for pair in range(len(source) // 2):
        even, odd = np.uintp(2 * pair), np.uintp(2 * pair + 1)
        x, y, cos, sin = source[even], source[odd], rope[even] * scale, rope[odd] * signed
        target[even], target[odd] = x * cos - y * sin, x * sin + y * cos


@njit(forceinline=True)
def _accumulate(array: Singles, at: int, down: int, vectors: tuple[object, ...]) -> None:
    for i in range(STEP):
        store(array, at + i * down, add(load(array, at + i * down), vectors[i]))
