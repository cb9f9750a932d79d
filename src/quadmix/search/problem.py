"""What a search method is given, and what it gives back."""

from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Protocol, cast

import numpy as np
from numpy.typing import NDArray

from quadmix.base.arrays import Floats
from quadmix.recipe.recipe import Recipe
from quadmix.search.objective import Objective
from quadmix.search.space import Space
from quadmix.search.unigram import UnigramModel
from quadmix.valset.valset import ValSet


@dataclass(frozen=True)
class Problem:
    space: Space
    unigram: UnigramModel
    valset: ValSet  # without the held-out part
    objective: Objective

    @cached_property
    def task_weights(self) -> Floats:
        return self.objective.task_weights(self.valset)


@dataclass(frozen=True)
class Measured:
    recipes: list[Recipe]
    losses: Floats  # [recipes, tasks]


@dataclass(frozen=True)
class Recommendation:
    recipe: Recipe
    predicted: Floats  # [recipes], each one's objective from a fit that did not see it; NaN with too few
    notes: dict[str, float]


class Method(Protocol):
    """A module with a constant and three functions. They keep no state, so a search can resume after any proxy."""

    KEEPS_SHARE_LIMITS: bool  # true if every recipe comes from `Space.recipe`; otherwise share limits are refused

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
