"""The next mixtures to train, chosen one by one from random candidates within the limits.

Each choice is scored by how much it would lower the variance of the differences between the mixtures that may be
best, given all the choices before it. The objective's covariance is held as a factor F [C, D], so a choice costs one
rank-one update. Shapes: C candidates, M domains, D draws of the posterior.
"""

import numpy as np

from quadmix.base.arrays import Floats
from quadmix.errors import QuadmixError
from quadmix.mixtures.posterior import DRAWS, Posterior
from quadmix.search.limits import ShareLimits

_CANDIDATES = 256  # around each centre, beyond the number to choose
_CONCENTRATION = (0.2, 5.0)  # per domain, of the Dirichlet: from a few domains to near its centre
_CONTENDERS = 4  # each draw's best mixtures; with one, a clear favourite would leave no difference to measure
_OPENING_NOISE = 0.1  # of a run, where a domain's effect has a standard deviation of 1
_DIGITS = 6  # mixtures that agree this far are the same


def opening_design(natural: Floats, limits: ShareLimits, pending: Floats, count: int, seed: int) -> Floats:
    """`count` mixtures that cover the limits, with the natural one first unless it is `pending`."""
    random = np.random.default_rng([seed, len(pending)])
    first = _new(natural[None], pending, 0)
    earlier, rest = np.vstack([pending, first]), count - len(first)
    candidates = _new(_around(natural, 0.5, limits, 2 * count, random), earlier, rest)
    return np.vstack([first, candidates[choose_opening(candidates, earlier, rest)]])


def next_design(
    posterior: Posterior,
    optima: Floats,
    natural: Floats,
    limits: ShareLimits,
    runs: tuple[Floats, Floats],
    count: int,
    seed: int,
) -> Floats:
    """`optima` are the best mixture and then its plausible rivals. `runs` are the trained mixtures and the pending."""
    random = np.random.default_rng([seed, *map(len, runs)])
    near, wide = _around(optima[0], 0.1, limits, count, random), _around(natural, 0.5, limits, count, random)
    candidates = _new(np.vstack([*map(limits.project, optima), near, wide]), np.vstack(runs), count)
    # A run outside the limits cannot be the answer, so it is neither a contender nor the one to beat.
    trained, pending = runs
    allowed = ((limits.low - 1e-3 <= trained) & (trained <= limits.high + 1e-3)).all(axis=1)
    return candidates[choose_next(posterior, candidates, trained[allowed], pending, count)]


def choose_opening(candidates: Floats, pending: Floats, count: int) -> list[int]:
    """With no losses yet, every candidate may be best, and the model is linear in √x with an unknown level."""
    roots = np.sqrt(np.vstack([candidates, pending]))
    factor = np.column_stack([roots, np.full(len(roots), 10.0)])
    differences = np.linalg.qr(factor - factor.mean(axis=0)).R
    design = _Design(factor, differences, _OPENING_NOISE, len(candidates))
    return [design.take(design.information()) for _ in range(count)]


def choose_next(posterior: Posterior, candidates: Floats, trained: Floats, pending: Floats, count: int) -> list[int]:
    """By turns, the candidate with the highest expected improvement, and the one that says most about the contenders.

    The first kind tests the law where it matters, which the second, trusting the law's form, would never do.
    """
    points = np.vstack([trained, candidates, pending])
    deviations = posterior.deviations(points)
    draws = posterior.mean(points)[:, None] + deviations
    contenders, wins = np.unique(np.argsort(draws, axis=0)[:_CONTENDERS], return_counts=True)
    factor = deviations / np.sqrt(DRAWS)
    differences = np.sqrt(wins)[:, None] * (factor[contenders] - np.average(factor[contenders], axis=0, weights=wins))
    design = _Design(factor[len(trained) :], differences, posterior.noise, len(candidates))

    own = np.arange(len(trained), len(trained) + len(candidates))
    to_beat = np.delete(draws, own, axis=0).min(axis=0) if len(points) > len(own) else draws.max(axis=0)
    draws, chosen = draws[own], list[int]()
    for turn in range(count):
        improvement = (to_beat - draws).clip(min=0).mean(axis=1)
        chosen.append(design.take(improvement if turn % 2 == 0 and improvement.any() else design.information()))
        to_beat = np.minimum(to_beat, draws[chosen[-1]])
    return chosen


class _Design:
    """The covariance that is left as runs are added. The rows of `factor` after the candidates' are added at once."""

    def __init__(self, factor: Floats, differences: Floats, noise: float, candidates: int) -> None:
        self._factor, self._variance = factor.copy(), noise**2 + 1e-30
        self._with_differences = factor @ differences.T
        self._free = np.arange(len(factor)) < candidates
        for row in range(candidates, len(factor)):
            self._add(row)

    def information(self) -> Floats:
        """How much each candidate would lower the differences' total variance."""
        return (self._with_differences**2).sum(axis=1) / ((self._factor**2).sum(axis=1) + self._variance)

    def take(self, scores: Floats) -> int:
        row = int(np.where(self._free[: len(scores)], scores, -np.inf).argmax())
        self._add(row)
        return row

    def _add(self, row: int) -> None:
        """Potter's square-root form of the Kalman update."""
        added = self._factor[row].copy()
        total, covariances = added @ added + self._variance, self._factor @ added
        self._with_differences -= np.outer(covariances / total, self._with_differences[row])
        self._factor -= np.outer(covariances / (total + np.sqrt(total * self._variance)), added)
        self._free[row] = False


def _around(centre: Floats, evenness: float, limits: ShareLimits, count: int, random: np.random.Generator) -> Floats:
    """Dirichlet mixtures, whose mean is moved towards equal shares by `evenness` so that small domains are tried."""
    low, high = np.log(_CONCENTRATION)
    concentration = np.exp(random.uniform(low, high, (_CANDIDATES + count, 1)))
    amounts = random.gamma(concentration * ((1 - evenness) * len(centre) * centre + evenness))
    return np.array([limits.project(row) for row in amounts])


def _new(candidates: Floats, earlier: Floats, needed: int) -> Floats:
    """Those that are not among `earlier`, each once."""
    first = np.unique(np.vstack([earlier, candidates]).round(_DIGITS), axis=0, return_index=True)[1] - len(earlier)
    if len(kept := np.sort(first[first >= 0])) < needed:
        raise QuadmixError(
            "The limits leave too few different mixtures to propose. Lower --propose or --tokens, or loosen "
            "--min-share, --max-share or --max-repeats."
        )
    return candidates[kept]
