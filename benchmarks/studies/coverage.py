"""How often the verdict's interval covers the truth, and how often it claims a false win, on simulated losses."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.harness import Row
from quadmix.search.verdict import FEW_PASSAGES, decide, estimate_gain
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


def false_claims(shape: Shape, noise: Noise, baselines: int, simulations: int) -> dict[str, float]:
    """With all arms equally good, how often the headline's interval is above zero, or misses it, or claims a win."""
    task, passage, weights = shape.items()
    names = ["recommended", "best_measured", "random", *(f"top_{n}" for n in range(baselines - 1))]
    sample, random, found = PassageSample(task, passage, weights), _random(), []
    for _ in range(simulations):
        verdict = decide(dict(zip(names, null_losses(shape, noise, len(names), random), strict=True)), weights, sample)
        gain = verdict["comparisons"][verdict["against"]]
        found.append((verdict["beats_baselines"], gain["low"] > 0, gain["low"] > 0 or gain["high"] < 0))
    return dict(zip(("beats every baseline", "is ahead", "misses zero"), np.mean(found, axis=0).tolist(), strict=True))


def measure(data: Path, scratch: Path) -> list[Row]:
    rows = []
    for name, shape in SHAPES.items():
        shares = {kind: coverage(shape, noise, _SIMULATIONS) for kind, noise in NOISES.items()}
        note = "the lowest of: " + ", ".join(f"{kind} {share:.1%}" for kind, share in shares.items())
        if round(PassageSample(*shape.items()).freedom) + 1 < FEW_PASSAGES:
            note += "; a run says that this target is too small"
        rows.append(Row(f"Coverage, {name}", 100 * min(shares.values()), "%", None, note))
    for baselines in (1, 10):
        for claim, share in false_claims(SHAPES["CORE-like"], NOISES["mixed"], baselines, _SIMULATIONS).items():
            rows.append(Row(f"{baselines + 2} equal arms: the headline {claim}", 100 * share, "%"))
    return rows


def _random() -> np.random.Generator:
    return np.random.default_rng(0)
