"""The method of Liu et al. 2025: random recipes, LightGBM on their raw parameters, and the mean of the best draws."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from quadmix.base.arrays import Floats
from quadmix.base.messages import reason
from quadmix.errors import QuadmixError
from quadmix.recipe.recipe import Recipe
from quadmix.search.problem import Measured, Problem, Recommendation, folds
from quadmix.search.space import Space

KEEPS_SHARE_LIMITS = False

_CURVE_RANGES = np.array([1000.0, 0.1, 1.0, 0.001])  # λ, ω, η, ε
_DRAWS, _DRAWS_AT_ONCE, _AVERAGED = 100_000, 5000, 10


def draw_parameters(count: int, domains: int, criteria: int, random: np.random.Generator) -> Floats:
    """[count, domains, criteria + 4]: α, then λ, ω, η and ε."""
    uniform = random.random((count, domains + 1, criteria + 4))  # one block, so a larger count extends a smaller
    weights = uniform[:, :1, :criteria] * uniform[:, 1:, :criteria]
    return np.concatenate([weights / weights.sum(2, keepdims=True), uniform[:, 1:, criteria:] * _CURVE_RANGES], axis=2)


def rounds(proxies: int) -> list[int]:
    return [proxies]


def propose(problem: Problem, measured: Measured, count: int, random: np.random.Generator) -> list[Recipe]:
    _lightgbm()  # it must fail before the proxies are trained, if at all
    space = problem.space
    return [_recipe(space, row) for row in draw_parameters(count, len(space.domains), len(space.criteria), random)]


def recommend(problem: Problem, measured: Measured, random: np.random.Generator) -> Recommendation:
    space, losses = problem.space, measured.losses @ problem.task_weights
    parameters = np.array([np.hstack([recipe.weights, recipe.curves.T]) for recipe in measured.recipes])
    predicted = np.full(len(losses), np.nan)
    for fitted, unseen in folds(len(losses)):
        predicted[unseen] = _fit(parameters[fitted], losses[fitted])(parameters[unseen])

    predict, best = _fit(parameters, losses), parameters[:0]
    for _ in range(_DRAWS // _DRAWS_AT_ONCE):
        draws = np.concatenate([best, draw_parameters(_DRAWS_AT_ONCE, len(space.domains), len(space.criteria), random)])
        best = draws[np.argsort(predict(draws), kind="stable")[:_AVERAGED]]
    return Recommendation(_recipe(space, best.mean(0)), predicted, {})


def _recipe(space: Space, parameters: Floats) -> Recipe:
    steepness, threshold, boost, floor = parameters[:, -4:].T
    weights = parameters[:, :-4]
    return Recipe(space.domains, space.criteria, weights, steepness, threshold, boost, floor, space.max_repeats)


def _fit(parameters: Floats, losses: Floats) -> Callable[[Floats], Floats]:
    lightgbm = _lightgbm()
    settings = {
        "objective": "regression",
        "learning_rate": 0.03,
        "min_data_in_leaf": int(np.clip(len(losses) // 10, 1, 20)),  # the default, 20, cannot split under 40 runs
        "min_data_in_bin": 1,
        "deterministic": True,
        "force_col_wise": True,
        "num_threads": 1,
        "verbosity": -1,
    }
    model = lightgbm.train(settings, lightgbm.Dataset(parameters.reshape(len(losses), -1), losses), 300)
    threads = 1 if sys.platform == "darwin" else 0  # there, several crash once PyTorch has loaded its own OpenMP
    return lambda rows: np.asarray(model.predict(rows.reshape(len(rows), -1), num_threads=threads))


def _lightgbm() -> Any:
    try:
        import lightgbm
    except (ImportError, OSError) as error:
        raise QuadmixError(
            f"--method paper needs LightGBM, which cannot be loaded ({reason(error)}). It needs OpenMP: "
            "`brew install libomp` on macOS, or the package libgomp1 on Debian."
        ) from error
    return lightgbm
