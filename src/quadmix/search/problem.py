"""What a search method is given, and what it gives back."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any, Protocol, TypeVar, cast

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import block_diag

from quadmix.base.arrays import Floats
from quadmix.config import defaults
from quadmix.recipe.recipe import Recipe
from quadmix.search.objective import Objective
from quadmix.search.smoothing import Smoother
from quadmix.search.space import Candidate, Space
from quadmix.search.unigram import SelectionStats, UnigramModel
from quadmix.valset.valset import ValSet

Job = TypeVar("Job")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Problem:
    space: Space
    unigram: UnigramModel
    valset: ValSet  # without the held-out part
    objective: Objective
    max_regression: float = (
        defaults.MAX_REGRESSION
    )  # nats above a random selection, for general text and for each category
    general: Floats | None = None  # [items of general text], their weights; `unigram` has them after the target's
    threads: int = 1  # no result depends on it

    @cached_property
    def task_weights(self) -> Floats:
        return self.objective.task_weights(self.valset)

    @cached_property
    def smoother(self) -> Smoother:
        return Smoother(self.unigram.documents)

    @cached_property
    def categories(self) -> list[str]:
        """Those that have weight in the objective."""
        return list(dict.fromkeys(np.array(self.valset.categories)[self.task_weights > 0].tolist()))

    @cached_property
    def loss_weights(self) -> Floats:
        """The objective, each category and general text, as means of the tasks' losses and general text's."""
        members = np.array(self.categories)[:, None] == np.array(self.valset.categories)
        rows = np.vstack([self.task_weights, members * self.task_weights])
        return block_diag(rows / rows.sum(1, keepdims=True), np.eye(int(self.general is not None)))

    @cached_property
    def at_random(self) -> SelectionStats:
        return self.select(self.space.natural())[0]

    def select(self, candidate: Candidate) -> tuple[SelectionStats, Floats]:
        return self.unigram.select(candidate.weights, self.space.curves(candidate))

    def map(
        self, work: Callable[[Job], Result], jobs: Sequence[Job], advance: Callable[[float], None] = lambda _: None
    ) -> list[Result]:
        """In threads, which share the sample. The kernels release the GIL."""
        results = []
        with ThreadPoolExecutor(self.threads) as pool:
            for result in pool.map(work, jobs):
                results.append(result)
                advance(1)
        return results


@dataclass(frozen=True)
class Measured:
    recipes: list[Recipe]
    losses: Floats  # [recipes, tasks]
    general: Floats | None = None  # [recipes], the loss on general text


@dataclass(frozen=True)
class Recommendation:
    recipe: Recipe
    predicted: Floats  # [recipes], each one's objective from a fit that did not see it; NaN with too few
    notes: dict[str, Any]  # for the search's record
    over_bound: tuple[int, ...] = ()  # the measured recipes that break --max-regression


class Method(Protocol):
    """A module with a constant and three functions. They keep no state, so a search can resume after any proxy."""

    KEEPS_SHARE_LIMITS: bool  # and --max-regression: its recipes come from `Space.recipe`. Otherwise both are refused

    def rounds(self, proxies: int) -> list[int]:
        """How many recipes each round measures."""

    def propose(self, problem: Problem, measured: Measured, count: int, random: np.random.Generator) -> list[Recipe]:
        """The next round's recipes."""

    def recommend(self, problem: Problem, measured: Measured, random: np.random.Generator) -> Recommendation: ...


def find_method(name: str) -> Method:
    """A new method is a module in this package, and its name in `config.options.METHODS`."""
    return cast("Method", import_module(f"quadmix.search.{name}"))


def folds(runs: int) -> list[tuple[NDArray[np.intp], NDArray[np.intp]]]:
    """(fitted, predicted) runs for cross-validation. None with fewer than three runs."""
    count = min(runs, 8) if runs >= 3 else 0
    fold = np.arange(runs) % max(count, 1)
    return [(np.flatnonzero(fold != number), np.flatnonzero(fold == number)) for number in range(count)]
