"""Spherical k-means on sparse rows of unit length."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

_DIRECTIONS = 32  # or twice the clusters
_STARTS = 8
_ROUNDS, _SPARSE_ROUNDS = 20, 4

Matrix = NDArray[np.float32]


def find_centres(rows: csr_array, clusters: int, seed: int) -> Matrix:
    """[clusters or fewer, columns]. Sparse rows stall k-means early, so it starts from their truncated SVD."""
    rng = np.random.default_rng(seed)
    points = _unit(_project(rows, max(_DIRECTIONS, 2 * clusters), rng))
    starts = [_lloyd(points, _kmeans_plus_plus(points, clusters, rng), _ROUNDS) for _ in range(_STARTS)]
    best = max(starts, key=lambda centres: (points @ centres.T).max(axis=1).sum())
    return _lloyd(rows, _means(rows, (points @ best.T).argmax(axis=1)), _SPARSE_ROUNDS)


def sums_by(labels: NDArray[np.intp], rows: Any) -> Matrix:
    """[labels that occur, columns]."""
    return (rows.T @ (labels[:, None] == np.unique(labels)).astype(np.float32)).T


def _project(rows: csr_array, count: int, rng: np.random.Generator) -> Matrix:
    """The rows' coordinates along about `count` top singular vectors, by randomised subspace iteration."""
    points = rows @ rng.standard_normal((rows.shape[1], count), np.float32)
    for _ in range(3):
        points = rows @ _orthonormal(rows.T @ points)
    return points


def _orthonormal(columns: Matrix) -> Matrix:
    """A basis of the columns' span. For so tall a matrix this is many times faster than QR."""
    sizes, directions = np.linalg.eigh(columns.T.astype(np.float64) @ columns)
    kept = sizes > 1e-9 * sizes[-1]
    return columns @ (directions[:, kept] / np.sqrt(sizes[kept])).astype(np.float32)


def _kmeans_plus_plus(points: Matrix, count: int, rng: np.random.Generator) -> Matrix:
    chosen: list[int] = []
    distance = np.ones(len(points))
    while len(chosen) < count and distance.max() > 1e-4:
        chosen.append(rng.choice(len(points), p=distance / distance.sum()))
        distance = np.clip(1 - points @ points[chosen[-1]], 0, distance)
    return points[chosen]


def _lloyd(rows: Any, centres: Matrix, rounds: int) -> Matrix:
    previous = np.empty(0, np.intp)
    for _ in range(rounds):
        if np.array_equal(labels := (rows @ centres.T).argmax(axis=1), previous):
            break
        centres, previous = _means(rows, labels), labels
    return centres


def _means(rows: Any, labels: NDArray[np.intp]) -> Matrix:
    return _unit(sums_by(labels, rows))


def _unit(rows: Matrix) -> Matrix:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
