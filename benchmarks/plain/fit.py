"""RegMix's LightGBM and Olmix's log-linear law, one model for each loss, and the pooled law written out plainly.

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


def fit_log_linear(shares: np.ndarray, losses: np.ndarray, starts: int = 1) -> np.ndarray:
    """Olmix's law, loss = exp(a) + exp(t·x). Returns a and t for each loss, [losses, 1 + domains].

    As in Olmix, L-BFGS lowers the Huber loss (δ = 0.02) for up to 2,000 steps, from t in [0, 0.1] and one of ten values
    of a from −2 to 1.5. Olmix tries 300 such starts; this tries the `starts` of ten that begin with the least loss.
    """
    from scipy.optimize import minimize

    def huber(parameters, loss):
        floor, rest = np.exp(min(parameters[0], 50)), np.exp(np.minimum(shares @ parameters[1:], 50))
        errors = floor + rest - loss
        slopes = errors.clip(-0.02, 0.02)
        return slopes @ (errors - slopes / 2), np.append(floor * slopes.sum(), (slopes * rest) @ shares)

    random, laws = np.random.default_rng(42), []
    options = {"maxiter": 2000, "ftol": 1e-9, "gtol": 1e-7}  # the tolerances of PyTorch's L-BFGS, which Olmix uses
    for loss in losses.T:
        firsts = [np.append(a, random.uniform(0, 0.1, shares.shape[1])) for a in np.linspace(-2, 1.5, 10)]
        firsts = [firsts[at] for at in np.argsort([huber(first, loss)[0] for first in firsts])[:starts]]
        fits = [minimize(huber, first, (loss,), "L-BFGS-B", jac=True, options=options) for first in firsts]
        laws.append(min(fits, key=lambda fit: fit.fun).x)
    return np.array(laws)


def predict_log_linear(laws: np.ndarray, shares: np.ndarray) -> np.ndarray:
    return np.exp(laws[:, 0]) + np.exp(np.minimum(shares @ laws[:, 1:].T, 50))


def pooled_law(offset, slope, floor, weight, power, shares) -> float:
    """One loss of one mixture, term by term."""
    return offset - slope * np.log(sum(w * (x + floor) ** p for w, p, x in zip(weight, power, shares, strict=True)))


if __name__ == "__main__":
    mixtures, losses, candidates, output = sys.argv[1:]
    np.savetxt(output, predict_trees(fit_trees(read(mixtures), read(losses)), read(candidates)), delimiter=",")
