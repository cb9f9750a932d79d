"""Causal attention with RoPE, and its gradient, on one CPU core. Products are in float32 or bf16, and sums in float32.

Each of `LANES` neighbouring queries is a lane of a vector, so softmax needs no sums across lanes. The attention weights
are kept for the backward pass: context / 2 values per token and head. Context and head width are multiples of `LANES`.
"""

import numpy as np
from numba import njit

from quadmix.proxy.simd import (
    LANES,
    STEP,
    Singles,
    Values,
    add,
    divide,
    exp2,
    load,
    maximum,
    multiply,
    products,
    splat,
    store,
    store_rows,
    subtract,
)

_CHUNK = 64  # keys whose weights and values stay in the first-level cache
_FUTURE = np.tril(np.full((LANES, LANES), -1e30, np.float32), -1)  # [keys, queries]


def attend(projected: Singles, rope: Singles, bf16: bool) -> tuple[Values, ...]:
    """From [rows, context, 3, heads, width] (query, key, value) to [rows, context, heads, width].

    `rope` is [context, width], each pair's cosine and sine. The output comes first; `attend_backward` needs all.
    """
    rows, context, _, heads, width = projected.shape
    kind = np.uint16 if bf16 else np.float32
    out, packed, inverses = (
        np.empty((rows, *shape), np.float32)
        for shape in ((context, heads, width), (heads, 3, context, width), (heads, context))
    )
    weights = np.empty((rows, heads, context * (context + LANES) // 2), kind)
    sums = _scratch(np.float32, context * LANES, width * _CHUNK)
    factors = _scratch(kind, context * width, (context + _CHUNK) * width, width * LANES, _CHUNK * LANES)
    arrays = [projected, rope, _FUTURE, out, packed, weights, inverses, *sums, *factors]
    _forward(*arrays)
    return out, packed, weights, inverses


def attend_backward(gradient: Singles, rope: Singles, *saved: Values) -> Singles:
    """The gradient for `projected`, from that for the output."""
    rows, context, heads, width = gradient.shape
    result = np.empty((rows, context, 3, heads, width), np.float32)
    for_own, *sums = _scratch(np.float32, 3 * context * width, LANES * width, width * _CHUNK, LANES)
    sizes = context * width, (context + _CHUNK) * width, *[width * LANES] * 3, *[_CHUNK * LANES] * 2
    arrays = [gradient, rope, *saved, result, for_own.reshape(3, context, width), *sums]
    _backward(*arrays, *_scratch(saved[2].dtype.type, *sizes))
    return result


def _scratch(kind: type, *sizes: int) -> list[Values]:
    """Flat arrays of zeros. Each starts on a cache line, since a vector across two lines costs two loads."""
    arrays: list[Values] = [np.zeros(size + 32, kind) for size in sizes]
    return [each[-each.ctypes.data % 64 // each.itemsize :][: len(each) - 32] for each in arrays]


@njit(cache=True, nogil=True, error_model="numpy")
def _forward(
    projected: Singles,
    rope: Singles,
    future: Singles,
    out: Singles,
    packed: Singles,  # [rows, heads, 3, context, width], rotated; the query is scaled so that scores are in bits
    weights: Values,  # [rows, heads, each block of queries' [keys, LANES]], not yet divided by their totals
    inverses: Singles,  # [rows, heads, context], of those totals
    scores: Singles,  # this and the rest are scratch space
    sums: Singles,
    keys: Values,
    values: Values,
    queries: Values,
    chunk: Values,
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
            _copy(own[1], keys, 0, context * width)
            _transpose_chunks(own[2], sums, values)
            for first in range(0, context, LANES):
                seen, top, total = first + LANES, splat(-1e30), splat(0)
                _transpose(own[0, first:seen], sums, LANES)
                _as_factor(sums, width, LANES, queries)
                for k in range(0, seen, STEP):
                    found = products(keys, k * width, width, 1, queries, 0, LANES, width)
                    for i in range(STEP):
                        score = found[i] if k < first else add(found[i], load(future, (k + i - first) * LANES))
                        store(scores, (k + i) * LANES, score)
                        top = maximum(top, score)
                for channel in range(width):
                    store(sums, channel * LANES, splat(0))
                for start in range(0, seen, _CHUNK):
                    count = min(_CHUNK, seen - start)
                    for k in range(0, count, 2):
                        even = exp2(subtract(load(scores, (start + k) * LANES), top))
                        odd = exp2(subtract(load(scores, (start + k + 1) * LANES), top))
                        _store_both(kept, at, chunk, k, even, odd)
                        total = add(total, add(even, odd))
                    for channel in range(0, width, STEP):
                        found = products(values, start * width + channel * _CHUNK, _CHUNK, 1, chunk, 0, LANES, count)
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
    weights: Values,
    inverses: Singles,
    result: Singles,
    for_own: Singles,  # this and the rest are scratch space, and start at zero
    scaled: Singles,
    sums: Singles,
    means: Singles,
    values: Values,
    keys: Values,
    queries: Values,
    upstream: Values,
    across: Values,
    for_scores: Values,
    chunk: Values,
) -> None:
    rows, context, heads, width = out.shape
    scales = np.float32(1 / np.sqrt(width)), np.float32(np.log(2)), np.float32(1)
    size, block = context * width, scaled.reshape(LANES, width)
    for row in range(rows):
        for head in range(heads):
            own, kept, at = packed[row, head], weights[row, head], 0
            _copy(own[2], values, 0, size)
            _transpose_chunks(own[1], sums, keys)
            for first in range(0, context, LANES):
                for lane in range(LANES):
                    query, mean = np.uintp(first + lane), np.float32(0)
                    inverse = inverses[row, head, query]
                    for channel in range(width):
                        block[lane, channel] = gradient[row, query, head, channel] * inverse
                        mean += block[lane, channel] * out[row, query, head, channel]
                    means[lane] = mean
                _transpose(block, sums, LANES)
                _as_factor(sums, width, LANES, across)
                _as_factor(block, LANES, width, upstream)
                _as_factor(own[0, first:], LANES, width, queries)
                for channel in range(width):
                    store(sums, channel * LANES, splat(0))
                for start in range(0, first + LANES, _CHUNK):
                    count = min(_CHUNK, first + LANES - start)
                    for k in range(0, count, STEP):
                        found = products(values, (start + k) * width, width, 1, across, 0, LANES, width)
                        for i in range(0, STEP, 2):
                            even = multiply(load(kept, at + (k + i) * LANES), subtract(found[i], load(means, 0)))
                            odd = multiply(load(kept, at + (k + i + 1) * LANES), subtract(found[i + 1], load(means, 0)))
                            _store_both(for_scores, 0, chunk, k + i, even, odd)
                    for channel in range(0, width, STEP):
                        found = products(keys, start * width + channel * _CHUNK, _CHUNK, 1, chunk, 0, LANES, count)
                        _accumulate(sums, channel * LANES, LANES, found)
                    for k in range(0, count, STEP):  # here the lanes are channels
                        for channel in range(0, width, LANES):
                            place = (start + k) * width + channel
                            found = products(kept, at + k * LANES, LANES, 1, upstream, channel * LANES, LANES, LANES)
                            _accumulate(for_own, 2 * size + place, width, found)
                            found = products(for_scores, k * LANES, LANES, 1, queries, channel * LANES, LANES, LANES)
                            _accumulate(for_own, size + place, width, found)
                    at += count * LANES
                for lane in range(LANES):
                    for channel in range(width):
                        for_own[0, np.uintp(first + lane), channel] = sums[np.uintp(channel * LANES + lane)]
            for position in range(context):
                for part in range(3):
                    source, target = for_own[part, position], result[row, position, part, head]
                    _rotate(source, rope[position], part < 2, -1, scales[part], target)
            for index in range(size, 3 * size, LANES):
                store(for_own, index, splat(0))


@njit(forceinline=True)
def _copy(source: Singles, target: Values, at: int, size: int) -> None:
    for index in range(0, size, LANES):
        store(target, at + index, load(source, index))


@njit(forceinline=True)
def _transpose(source: Singles, target: Singles, step: int) -> None:
    """Each column of `source` becomes a row of the flat `target`, whose rows are `step` apart."""
    for row in range(source.shape[0]):
        for column in range(source.shape[1]):
            target[np.uintp(column * step + row)] = source[row, column]


@njit(forceinline=True)
def _transpose_chunks(source: Singles, scratch: Singles, target: Values) -> None:
    """From [context, width] to [chunks, width, _CHUNK]."""
    context, width = source.shape
    for start in range(0, context, _CHUNK):
        _transpose(source[start : start + _CHUNK], scratch, _CHUNK)
        _copy(scratch, target, start * width, width * _CHUNK)


@njit(forceinline=True)
def _as_factor(source: Singles, depth: int, width: int, target: Values) -> None:
    """From [depth, width] to right factors of `products`, [width / LANES, depth, LANES]."""
    for column in range(0, width, LANES):
        for k in range(0, depth, 2):
            at = k * width + column
            store_rows(target, column * depth + k * LANES, load(source, at), load(source, at + width))


@njit(forceinline=True)
def _store_both(left: Values, at: int, right: Values, row: int, even: object, odd: object) -> None:
    """Store two rows for use as a left factor of `products`, and as a right one."""
    store(left, at + row * LANES, even)
    store(left, at + (row + 1) * LANES, odd)
    store_rows(right, row * LANES, even, odd)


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
