"""RMSNorm, SwiGLU and the softmax loss with their gradients, each fused on one CPU core, with float32 arithmetic."""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from quadmix.proxy.simd import (
    LANES,
    STEP,
    Singles,
    Values,
    add,
    divide,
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


@njit(cache=True, nogil=True, error_model="numpy")
def gated(gate: Values, up: Values) -> Values:
    """silu(gate) × up, for at least LANES values."""
    out, one, to_bits = np.empty_like(gate), splat(1), splat(-np.log2(np.e))
    for start in range(0, gate.size, LANES):
        at = min(start, gate.size - LANES)  # a last, short vector overlaps the one before
        x = load(gate, at)
        store(out, at, divide(multiply(x, load(up, at)), add(exp2(multiply(x, to_bits)), one)))
    return out


@njit(cache=True, nogil=True, fastmath={"reassoc", "contract"}, error_model="numpy")
def rms_norm(rows: Singles, weight: Singles, epsilon: float) -> Singles:
    out = np.empty_like(rows)
    for row in range(len(rows)):
        squares = np.float32(0)
        for k in range(len(weight)):
            squares += rows[row, k] * rows[row, k]
        scale = np.float32(1 / np.sqrt(squares / len(weight) + epsilon))
        for k in range(len(weight)):
            out[row, k] = rows[row, k] * scale * weight[k]
    return out


@njit(cache=True, nogil=True, error_model="numpy")
def gated_backward(gradient: Values, gate: Values, up: Values) -> tuple[Values, Values]:
    """The gradients for `gate` and `up`."""
    for_gate, for_up, one, to_bits = np.empty_like(gate), np.empty_like(gate), splat(1), splat(-np.log2(np.e))
    for start in range(0, gate.size, LANES):
        at = min(start, gate.size - LANES)
        x = load(gate, at)
        sigmoid = divide(one, add(exp2(multiply(x, to_bits)), one))
        passed = multiply(load(gradient, at), sigmoid)
        store(for_up, at, multiply(passed, x))
        store(for_gate, at, multiply(multiply(passed, load(up, at)), fma(x, subtract(one, sigmoid), one)))
    return for_gate, for_up


@njit(cache=True, nogil=True, fastmath={"reassoc", "contract"}, error_model="numpy")
def rms_norm_backward(gradient: Singles, rows: Singles, weight: Singles, epsilon: float) -> tuple[Singles, Singles]:
    """The gradients for `rows` and `weight`."""
    for_rows, for_weight = np.empty_like(rows), np.zeros_like(weight)
    for row in range(len(rows)):
        squares = along = np.float32(0)
        for k in range(len(weight)):
            squares += rows[row, k] * rows[row, k]
            along += rows[row, k] * gradient[row, k] * weight[k]
        scale = np.float32(1 / np.sqrt(squares / len(weight) + epsilon))
        along *= scale * scale / np.float32(len(weight))
        for k in range(len(weight)):
            for_rows[row, k] = (gradient[row, k] * weight[k] - rows[row, k] * along) * scale
            for_weight[k] += gradient[row, k] * rows[row, k] * scale
    return for_rows, for_weight


@njit(cache=True, nogil=True, error_model="numpy")
def softmax_errors(logits: Values, bias: Values, targets: NDArray[np.int64]) -> float:
    """The summed cross-entropy of `logits` + `bias`. `logits` [rows, a multiple of LANES] become its gradient."""
    lanes, to_bits, loss = np.empty(LANES, np.float32), splat(np.log2(np.e)), 0.0
    for row in range(len(logits)):
        first, tops, totals = row * len(bias), splat(-np.inf), splat(0)
        for k in range(0, len(bias), LANES):
            tops = maximum(tops, add(load(logits, first + k), load(bias, k)))
        wanted, place = divmod(targets[row], LANES)
        store(lanes, 0, add(load(logits, first + wanted * LANES), load(bias, wanted * LANES)))
        right = lanes[place]
        store(lanes, 0, tops)
        top, total = lanes[0], np.float32(0)
        for lane in range(LANES):
            top = max(top, lanes[lane])
        for k in range(0, len(bias), LANES):
            power = exp2(multiply(subtract(add(load(logits, first + k), load(bias, k)), splat(top)), to_bits))
            store(logits, first + k, power)
            totals = add(totals, power)
        store(lanes, 0, totals)
        for lane in range(LANES):
            total += lanes[lane]
        for k in range(0, len(bias), LANES):
            store(logits, first + k, multiply(load(logits, first + k), splat(1 / total)))
        store(lanes, 0, load(logits, first + wanted * LANES))
        lanes[place] = np.exp(right - top) / total - 1
        store(logits, first + wanted * LANES, load(lanes, 0))
        loss += np.log(total) + (top - right)
    return loss


@njit(cache=True, nogil=True, error_model="numpy")
def add_powers(totals: Singles, hidden: Singles, weight: Singles, bias: Singles) -> None:
    """Add to each row's total the sum of 2^logit over the classes, without storing a logit.

    `hidden` is [rows / LANES, width, LANES], and `weight` is [a multiple of STEP, width].
    """
    width, flat = hidden.shape[1], weight.reshape(-1)
    for block in range(len(hidden)):
        total = splat(0)
        for first in range(0, len(bias), STEP):
            logits = products(flat, first * width, width, 1, hidden, block * width * LANES, LANES, width)
            for i in range(STEP):
                total = add(total, exp2(add(logits[i], splat(bias[np.uintp(first + i)]))))
        store(totals, block * LANES, add(load(totals, block * LANES), total))
