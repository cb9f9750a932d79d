"""AdamW on a CPU for the embedding and the head, which hold nearly all of a small model's weights.

Their gradient is a few rows, plus one outer product for the head, and is never built as a dense matrix. The head is
updated in one pass over memory. A row of an embedding is left alone until it is next read, and then takes the steps
that it missed in closed form. The result is dense AdamW's, to first order in its epsilon.
"""

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray
from torch import Tensor

from quadmix.proxy.simd import Singles

BETA1, BETA2, EPSILON = 0.9, 0.95, 1e-8
_KEPT_PRODUCTS = 32  # more are added to the dense buffer, in one matmul


class Table:
    """A weight [vocabulary, width] with AdamW's state. Its gradient is added by the calls that a tensor takes."""

    def __init__(self, weight: Tensor, mean: Tensor, square: Tensor, step: Tensor, lazy: bool) -> None:
        """Rows of a `lazy` table must catch up before they are read."""
        self._state, self._step, self._lazy = (weight.detach().numpy(), mean.numpy(), square.numpy()), step, lazy
        rows, width = weight.shape
        self._gradient = np.zeros(
            (rows + 1, width), np.float32
        )  # the last row stays zero, and stands for untouched ones
        self._touched = np.zeros(rows, bool)
        self._products: list[tuple[Tensor, Tensor]] = []
        self._no_product = np.zeros(rows, np.float32), np.zeros(width, np.float32)
        self._taken = np.zeros(rows, np.int64)  # how many steps each row has had
        # For a row that has had that many, the missed steps' weight decay, Σ step size, and Σ step size × epsilon.
        self._missed = np.array([[1.0], [0.0], [0.0]])

    def index_add_(self, dimension: int, tokens: Tensor, rows: Tensor) -> None:
        _add_rows(self._gradient, self._touched, tokens.numpy(), rows.contiguous().numpy())

    def addmm_(self, left: Tensor, right: Tensor) -> None:
        self._products += zip(left.T, right, strict=True)
        if len(self._products) >= _KEPT_PRODUCTS:
            self._add_products()

    def squared_norm(self) -> float:
        column, row = self._product()
        along = float(np.square(column).sum()) * float(np.square(row).sum())
        return max(along + _excess_squares(self._gradient, self._touched, column, row), 0.0)

    def step(self, learning_rate: float, weight_decay: float, divisor: float) -> None:
        """Apply the gradient over `divisor`, and clear it."""
        count, shrink = float(self._step.add_(1)), 1 - learning_rate * weight_decay
        root = (1 - BETA2**count) ** 0.5
        size, epsilon = learning_rate * root / (1 - BETA1**count), EPSILON * root
        if self._lazy:
            age = np.arange(self._missed.shape[1], 0, -1)
            self._missed *= shrink
            self._missed[1] += size * (BETA1 / BETA2**0.5) ** age
            self._missed[2] += size * epsilon * (BETA1 / BETA2) ** age
            self._missed = np.column_stack([self._missed, [1, 0, 0]])
            self._taken[self._touched] += 1
        factors = np.array([1 / divisor, shrink, size, epsilon], np.float32)
        _update(*self._state, self._gradient, self._touched, self._lazy, *self._product(), factors)
        self._products.clear()

    def catch_up(self, tokens: Tensor) -> None:
        if self._lazy:
            _catch_up(*self._state, tokens.flatten().numpy(), self._taken, self._missed)

    def _product(self) -> tuple[Singles, Singles]:
        """The column and the row of the one outer product that is not in the dense buffer."""
        if len(self._products) > 1:
            self._add_products()
        return (self._products[0][0].numpy(), self._products[0][1].numpy()) if self._products else self._no_product

    def _add_products(self) -> None:
        columns, rows = map(torch.stack, zip(*self._products, strict=True))
        torch.from_numpy(self._gradient[:-1]).addmm_(columns.T, rows)
        self._touched[:] = True
        self._products.clear()


@njit(cache=True, nogil=True)
def _add_rows(gradient: Singles, touched: NDArray[np.bool_], tokens: NDArray[np.int64], rows: Singles) -> None:
    for position, token in enumerate(tokens):
        touched[token] = True
        for k in range(rows.shape[1]):
            gradient[np.uintp(token), k] += rows[np.uintp(position), k]


@njit(cache=True, nogil=True, fastmath={"reassoc", "contract"})
def _excess_squares(gradient: Singles, touched: NDArray[np.bool_], column: Singles, row: Singles) -> float:
    """What the touched rows add to the squared norm of the outer product."""
    total = 0.0
    for token in range(len(touched)):
        if touched[token]:
            squares, twice = np.float32(0), np.float32(2) * column[token]
            for k in range(len(row)):
                squares += gradient[token, k] * (gradient[token, k] + twice * row[k])
            total += float(squares)
    return total


@njit(cache=True, nogil=True, fastmath={"contract"}, error_model="numpy")
def _update(
    weight: Singles,
    mean: Singles,
    square: Singles,
    gradient: Singles,
    touched: NDArray[np.bool_],
    lazy: bool,
    column: Singles,
    row: Singles,
    factors: Singles,
) -> None:
    clip, shrink, size, epsilon = factors
    for token in range(len(weight)):
        if lazy and not touched[token]:
            continue
        source, share = np.uintp(token if touched[token] else len(weight)), column[token]
        for k in range(len(row)):
            g = (gradient[source, k] + share * row[k]) * clip
            m = np.float32(BETA1) * mean[token, k] + np.float32(1 - BETA1) * g
            v = np.float32(BETA2) * square[token, k] + np.float32(1 - BETA2) * g * g
            mean[token, k], square[token, k] = m, v
            weight[token, k] = weight[token, k] * shrink - size * m / (np.sqrt(v) + epsilon)
        if touched[token]:
            touched[token] = False
            for k in range(len(row)):
                gradient[token, k] = 0


@njit(cache=True, nogil=True, fastmath={"contract"}, error_model="numpy")
def _catch_up(
    weight: Singles,
    mean: Singles,
    square: Singles,
    tokens: NDArray[np.int64],
    taken: NDArray[np.int64],
    missed: NDArray[np.float64],
) -> None:
    """With no gradient, the mean and the root of the square fall geometrically, and so does their ratio."""
    now = missed.shape[1] - 1
    for signed in tokens:
        token = np.uintp(signed)
        since = taken[token]
        if since < now:
            shrink, size = np.float32(missed[0, since]), np.float32(missed[1, since])
            epsilon = np.float32(missed[2, since] / missed[1, since] if size else EPSILON)
            of_mean, of_square = np.float32(BETA1 ** (now - since)), np.float32(BETA2 ** (now - since))
            for k in range(weight.shape[1]):
                m, v = mean[token, k], square[token, k]
                weight[token, k] = weight[token, k] * shrink - size * m / (np.sqrt(v) + epsilon)
                mean[token, k], square[token, k] = m * of_mean, v * of_square
            taken[token] = now
