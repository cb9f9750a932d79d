"""`fit --propose` replayed on real runs: how many it needs, choosing among those measured, beside random choice.

The rule was fixed before the first outcome. Each of 20 seeds takes a random three quarters of a table as its pool. The
objective is the mean of all losses. Proposals open with 8 runs and go on in rounds of 4, up to 64. The level of regret
is that of the pool's best 1%: the count ends with the round that trains one of those k runs. Random choice, one run at
a time, needs (pool + 1) / (k + 1) on average.

A harder test gives random choice the fit too, and asks whether 16 proposed runs teach as much as 32 random ones. The
regret there is that of the law's pick: among the pool as measured, and among all mixtures as the whole table's law has
it.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.fit import TABLES, real_runs
from benchmarks.harness import Row
from quadmix.mixtures.law import PooledLaw, fit_law
from quadmix.mixtures.optimum import best_mixture
from quadmix.mixtures.posterior import draw_posterior
from quadmix.mixtures.proposals import choose_next, choose_opening
from quadmix.mixtures.tables import Runs
from quadmix.search.limits import ShareLimits

SEEDS, OPENING, ROUND, MOST, FEW = 20, 8, 4, 64, 16


def replay(shares: np.ndarray, losses: np.ndarray) -> Iterator[list[int]]:
    """The runs that have been trained after each round."""
    weights, nothing = np.full(losses.shape[1], 1 / losses.shape[1]), shares[:0]
    trained = choose_opening(shares, nothing, OPENING)
    while len(trained) <= MOST:
        yield trained
        seen, rest = (shares[trained], losses[trained]), np.delete(np.arange(len(shares)), trained)
        posterior = draw_posterior(fit_law(*seen), *seen, weights)
        trained = trained + rest[choose_next(posterior, shares[rest], shares[trained], nothing, ROUND)].tolist()


def measure(data: Path, scratch: Path) -> list[Row]:
    rows = []
    for table in TABLES:
        runs = real_runs(data, table)
        judge = fit_law(runs.shares, runs.losses)
        rows += summarise(table, runs, [one_seed(runs, judge, seed) for seed in range(SEEDS)])
    return rows


def _sizes(runs: Runs) -> tuple[int, int]:
    """Of the pool, and of its best 1%."""
    size = len(runs.ids) * 3 // 4
    return size, -(-size // 100)


def one_seed(runs: Runs, judge: PooledLaw, seed: int) -> tuple[float, list[tuple[float, float]]]:
    """The runs needed; and both regrets after FEW proposed runs, FEW random ones and twice as many."""
    weights, limits = np.full(len(runs.tasks), 1 / len(runs.tasks)), ShareLimits.parse(None, None, runs.domains)
    size, top = _sizes(runs)
    pool = np.random.default_rng(seed).permutation(len(runs.ids))[:size]
    shares, losses = runs.shares[pool], runs.losses[pool]
    measured, count = losses @ weights, np.inf
    for trained in replay(shares, losses):
        if set(np.argsort(measured)[:top]) & set(trained):
            count = min(count, len(trained))
        if len(trained) >= max(count, FEW):
            break

    def regrets(rows: list[int] | slice) -> tuple[float, float]:
        law = fit_law(shares[rows], losses[rows])
        picked, least = (judge.objective(best_mixture(each, weights, limits), weights)[0] for each in (law, judge))
        return measured[(law.predict(shares) @ weights).argmin()] - measured.min(), picked - least

    return count, [regrets(rows) for rows in (trained[:FEW], slice(FEW), slice(2 * FEW))]


def summarise(table: str, runs: Runs, outcomes: list[tuple[float, list[tuple[float, float]]]]) -> Iterator[Row]:
    (size, top), (needed, taught) = _sizes(runs), zip(*outcomes, strict=True)
    chance = (size + 1) / (top + 1)
    counts = np.where(np.isinf(needed), MOST + (size - MOST + 1) / (top + 1), needed)  # it goes on at random
    note = f"median {np.median(counts):.0f}, most {counts.max():.0f}; {np.isinf(needed).sum()} seeds need over {MOST}"
    yield Row(f"Runs to train one of the best 1%, {table}", counts.mean(), "runs", chance, note)
    means, errors = np.mean(taught, axis=0).T, np.std(taught, axis=0, ddof=1).T / len(taught) ** 0.5
    for among, (ours, same, twice), error in zip(("the pool", "all mixtures"), means, errors, strict=True):
        note = f"the baseline has {2 * FEW} random runs; {FEW} give {same:.4f}; standard errors {error.round(4)}"
        yield Row(f"Regret among {among} after {FEW} runs, {table}", ours, "loss", twice, note)
