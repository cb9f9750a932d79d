"""RegMix's regression, one LightGBM model for each loss, and the pooled law written out plainly.

As a program: `python -m benchmarks.plain.fit MIXTURES LOSSES PREDICT OUTPUT`.
"""

import sys

import lightgbm
import numpy as np


def read(path) -> np.ndarray:
    """The numbers of a clean table, in the order of its ids."""
    table = np.loadtxt(path, delimiter=",", skiprows=1)
    return table[table[:, 0].argsort(), 1:]


def fit_trees(shares: np.ndarray, losses: np.ndarray) -> list[lightgbm.Booster]:
    # RegMix's 1,000 trees at a rate of 0.01. It has 512 runs; with 32, the default leaf of 20 would allow no split.
    settings = {
        "objective": "regression",
        "learning_rate": 0.01,
        "min_data_in_leaf": min(20, max(3, len(shares) // 16)),
        "num_threads": 1,
        "seed": 42,
        "verbosity": -1,
    }
    return [lightgbm.train(settings, lightgbm.Dataset(shares, loss), 1000) for loss in losses.T.copy()]


def predict_trees(trees: list[lightgbm.Booster], shares: np.ndarray) -> np.ndarray:
    return np.column_stack([tree.predict(shares, num_threads=1) for tree in trees])


def pooled_law(offset, slope, floor, weight, power, shares) -> float:
    """One loss of one mixture, term by term."""
    return offset - slope * np.log(sum(w * (x + floor) ** p for w, p, x in zip(weight, power, shares, strict=True)))


if __name__ == "__main__":
    mixtures, losses, candidates, output = sys.argv[1:]
    np.savetxt(output, predict_trees(fit_trees(read(mixtures), read(losses)), read(candidates)), delimiter=",")
