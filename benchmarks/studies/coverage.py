"""How often the verdict's intervals cover the truth, and how often it claims a false win, on simulated losses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.harness import Row
from quadmix.search.ladder import crossings, curve_seeds, gains_over_random, needs_measuring
from quadmix.search.verdict import (
    FEW_PASSAGES,
    RANDOM,
    RECOMMENDED,
    SEARCHED,
    ArmLosses,
    choose,
    decide,
    early_looks,
    estimate_gain,
)
from quadmix.valset.variance import PassageSample

_SIMULATIONS = 1000
TAILS: dict[str, Callable] = {
    "normal": lambda random, size: random.normal(size=size),
    "heavy": lambda random, size: random.standard_t(3, size) / 3**0.5,
    "skewed": lambda random, size: random.exponential(size=size) - 1,
}


@dataclass(frozen=True)
class Shape:
    """Held-out items. Each task is given as the sizes of its passages, and tasks count equally unless weighted."""

    tasks: list[list[int]]
    task_weights: list[float] | None = None
    tails: str = "normal"
    shared: bool = False  # whether all tasks ask about the same passages
    spreads: list[float] | None = None  # of each task's items

    def items(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each item's task, passage and weight."""
        sizes = np.array([sum(task) for task in self.tasks])
        task, passages = np.repeat(np.arange(len(sizes)), sizes), np.concatenate(self.tasks)
        names = np.concatenate([np.arange(len(each)) for each in self.tasks]) if self.shared else range(len(passages))
        weights = (np.array(self.task_weights or np.ones(len(sizes))) / sizes)[task]
        return task, np.repeat(names, passages), weights / weights.sum()


@dataclass(frozen=True)
class Noise:
    """Standard deviations. That of seeds is in units of the standard error that independent passages would give."""

    seeds: int
    seed: float
    passage: float
    item: float
    interaction: float


_CORE = [[1] * 20] * 17 + [[1] * 6, [1] * 12, [4, 3, 3, 2, 2, 2, 1, 1, 1, 1], [8, 5, 4, 3]]
SHAPES = {
    "five tasks of one passage": Shape([[8]] * 5),
    "five tasks of two passages": Shape([[8, 8]] * 5),
    "all weight on a four-item task": Shape([[1] * 4, [1] * 100], [1, 0]),
    "most weight on a one-passage task": Shape([[5], [1] * 100], [4, 1]),
    "CORE-like": Shape(_CORE),
    "CORE-like, heavy tails": Shape(_CORE, tails="heavy"),
    "CORE-like, skewed": Shape(_CORE, tails="skewed"),
    "CORE-like, four items a task": Shape([[1] * 4] * 21),
    "one task of 30 items, skewed": Shape([[1] * 30], tails="skewed"),
    "a four-item task, skewed": Shape([[1] * 4], tails="skewed"),
    "five tasks of two passages, heavy tails": Shape([[8, 8]] * 5, tails="heavy"),
    "unequal passages": Shape([[40, 10, 3, 1, 1, 1, 1, 1], [20, 2, 1, 1]]),
    "three passages shared by five tasks": Shape([[2, 2, 2]] * 5, shared=True),
    "one small, noisy task": Shape([[1] * 3] + [[1] * 20] * 4, spreads=[3, 1, 1, 1, 1]),
}
NOISES = {
    "passages": Noise(5, 0.0, 1.0, 0.2, 0.1),
    "items": Noise(5, 0.0, 0.0, 1.0, 0.1),
    "mixed": Noise(5, 2.0, 0.7, 0.7, 0.7),
    "three seeds": Noise(3, 4.0, 0.7, 0.7, 0.1),
    "interaction": Noise(3, 0.0, 0.0, 0.1, 1.0),
}
SIX_SEEDS = Noise(6, 3.0, 0.7, 0.7, 0.7)  # as in a quick run, seeds and items give about the same variance
# The baselines' true gaps, and how much noisier the last one is. In all but the last, a claim of a win is false.
CONTESTS = {
    "3 equal arms": ([0], 1),
    "12 equal arms": ([0] * 10, 1),
    "One of six baselines is equal": ([8, 8, 8, 8, 8, 0], 1),
    "One of six is equal, with three times the noise": ([8, 8, 8, 8, 8, 0], 3),
    "Six baselines are behind": ([8, 5, 8, 12, 20, 6], 1),
}
_OUTCOMES = ("claims a win", "the headline's interval misses", "the last baseline's interval misses", "proxies trained")
_EXPONENT = 0.3


def null_losses(shape: Shape, noise: Noise, count: int, random: np.random.Generator) -> np.ndarray:
    """[count, seeds, items]. Tasks differ by fixed amounts, and the true weighted mean is zero."""
    task, passage, weights = shape.items()
    draw, spread = TAILS[shape.tails], np.array(shape.spreads or np.ones(len(shape.tasks)))[task]
    offsets = 0.2 * np.cos(task)
    by_passage = noise.passage * draw(random, (count, 1, passage.max() + 1))[..., passage]
    by_item = noise.item * draw(random, (count, 1, len(task)))
    both = noise.interaction * draw(random, (count, noise.seeds, len(task)))
    unit = np.linalg.norm(np.bincount(passage, weights * spread))
    by_seed = noise.seed * unit * random.normal(size=(count, noise.seeds, 1))
    return offsets - offsets @ weights + spread * (by_passage + by_item + both) + by_seed


def coverage(shape: Shape, noise: Noise, simulations: int) -> float:
    task, passage, weights = shape.items()
    sample, losses = PassageSample(task, passage, weights), null_losses(shape, noise, simulations, _random())
    gains = (estimate_gain(each, weights, sample) for each in losses)
    return float(np.mean([gain.low <= 0 <= gain.high for gain in gains]))


def stopped_early(losses: dict[str, np.ndarray], weights: np.ndarray, sample: PassageSample) -> ArmLosses:
    """The arms as a run's first rung leaves them, from their losses on all seeds."""
    seeds, running, seen = len(losses[RANDOM]), list(losses), {}
    for count in [*early_looks(seeds), seeds]:
        seen = seen | {name: losses[name][:count] for name in running}
        arms = ArmLosses(seen, weights, sample, seeds, SEARCHED, losses.keys() - {RECOMMENDED, RANDOM})
        stopped = arms.to_stop(running) if count < seeds else []
        running = [name for name in running if name not in stopped]
    return arms


def verdicts(
    shape: Shape, noise: Noise, behind: Sequence[float], simulations: int, noisier: float = 1
) -> dict[str, float]:
    """Whole verdicts with early stops. Baselines, random first, are `behind` the search's two equal arms.

    Those gaps are in standard errors of a gain on all seeds. The last baseline's seeds are so many times `noisier`.
    """
    task, passage, weights = shape.items()
    names = [*SEARCHED, RANDOM, *(f"top_{n}" for n in range(len(behind) - 1))]
    sample, random, found = PassageSample(task, passage, weights), _random(), []
    unit = 2**0.5 * (null_losses(shape, noise, 400, random).mean(1) @ weights).std()
    truth = dict(zip(names, [0, 0, *(unit * gap for gap in behind)], strict=True))
    for _ in range(simulations):
        last = null_losses(shape, replace(noise, seed=noisier * noise.seed), 1, random)
        drawn = [*null_losses(shape, noise, len(names) - 1, random), *last]
        losses = {name: truth[name] + each for name, each in zip(names, drawn, strict=True)}
        arms = stopped_early(losses, weights, sample)
        verdict = decide(arms, chosen := choose(arms, RECOMMENDED))
        missed = {
            name: not gain["low"] <= truth[name] - truth[chosen] <= gain["high"]
            for name, gain in verdict["comparisons"].items()
        }
        trained = sum(map(len, arms.losses.values())) / (len(names) * noise.seeds)
        found.append((verdict["beats_baselines"], missed[verdict["against"]], missed.get(names[-1], False), trained))
    return dict(zip(_OUTCOMES, np.mean(found, axis=0).tolist(), strict=True))


def multiple_coverage(shape: Shape, noise: Noise, truth: float, simulations: int) -> float:
    """Of the token multiple's interval, where random data's loss is a power law in its tokens."""
    task, passage, weights = shape.items()
    sample, random, covered = PassageSample(task, passage, weights), _random(), 0
    # Twice the tokens gain five standard errors.
    scale = 5 * 2**0.5 * (null_losses(shape, noise, 400, random).mean(1) @ weights).std() / (1 - 2**-_EXPONENT)
    for _ in range(simulations):
        drawn = zip((truth, 1.0, 2.0, 0.5, 4.0), null_losses(shape, noise, 5, random), strict=True)
        own, control, *others = (scale * multiple**-_EXPONENT + each for multiple, each in drawn)
        arms = ArmLosses({RECOMMENDED: own, RANDOM: control}, weights, sample, noise.seeds, [RECOMMENDED])
        curve: dict[float, np.ndarray] = {}
        for multiple, losses in zip((2.0, 0.5, 4.0), others, strict=True):
            if needs_measuring(multiple, gains_over_random(arms, RECOMMENDED, curve)):
                curve[multiple] = losses[: curve_seeds(multiple)]
        gains = gains_over_random(arms, RECOMMENDED, curve)
        _, low, high = crossings(gains)
        covered += min(low, max(gains)) <= truth <= max(high, min(gains))
    return covered / simulations


def measure(data: Path, scratch: Path) -> list[Row]:
    rows = []
    for name, shape in SHAPES.items():
        shares = {kind: coverage(shape, noise, _SIMULATIONS) for kind, noise in NOISES.items()}
        note = "the lowest of: " + ", ".join(f"{kind} {share:.1%}" for kind, share in shares.items())
        if round(PassageSample(*shape.items()).freedom) + 1 < FEW_PASSAGES:
            note += "; a run says that this target is too small"
        rows.append(Row(f"Coverage, {name}", 100 * min(shares.values()), "%", None, note))
    for name, (behind, noisier) in CONTESTS.items():
        outcomes = verdicts(SHAPES["CORE-like"], SIX_SEEDS, behind, _SIMULATIONS, noisier)
        rows += [Row(f"{name}: {outcome}", 100 * share, "%") for outcome, share in outcomes.items()]
    for truth in (0.7, 1.0, 1.4, 2.0, 3.0):
        share = multiple_coverage(SHAPES["CORE-like"], SIX_SEEDS, truth, _SIMULATIONS)
        rows.append(Row(f"Coverage of a token multiple of {truth:g}", 100 * share, "%"))
    return rows


def _random() -> np.random.Generator:
    return np.random.default_rng(0)
