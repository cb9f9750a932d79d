"""The second stage: train proxies on rounds of proposed recipes, and recommend one. Most of a run's time goes here.

The methods in `quadmix.search` do the mathematics. Each of their answers is saved as a step, and read when resuming.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from quadmix.base.arrays import Floats
from quadmix.base.progress import log
from quadmix.config import defaults
from quadmix.errors import QuadmixError
from quadmix.experiment.folder import VERSION
from quadmix.experiment.general import is_reserved
from quadmix.experiment.prepare import PreparedRun
from quadmix.experiment.trials import RECORD, TOO_MANY_DIVERGED, Trial, have_diverged
from quadmix.io.storage import fingerprint, read_json
from quadmix.recipe.recipe import Recipe
from quadmix.search.agreement import agreement
from quadmix.search.objective import signal_and_noise, task_losses
from quadmix.search.problem import Measured, Problem, Recommendation, find_method
from quadmix.search.surrogate import Surrogate
from quadmix.search.unigram import UnigramModel
from quadmix.search.verdict import BEST_MEASURED, RECOMMENDED
from quadmix.selection.in_memory import Documents

_UNIGRAM_TOKENS, _UNIGRAM_DOCUMENTS = 200_000_000, 400_000  # of the pool at most, for the unigram model


@dataclass(frozen=True)
class Searched:
    recipes: dict[str, Recipe]  # the recommended one, and the best measured one that keeps to the limits
    record: dict[str, Any]  # `search` in the result
    allows: Callable[[Recipe], bool]  # whether the fit puts another recipe within --max-regression


class _Scored(NamedTuple):
    trials: list[Trial]
    repeats: list[Trial]  # repeat i is recipe i again, on a seed of its own
    losses: list[Floats]  # [trials + repeats, documents] for each loss strategy, and then for general text
    diverged: list[str]  # the keys of the proxies that are left out


def search(run: PreparedRun) -> Searched:
    steps, target, earlier = _Steps(run), run.target, run.earlier and run.earlier.result["search"]
    scored = _score(run, *(steps.saved_trials(earlier) if earlier else steps.train_rounds()))
    trials, found = scored.trials, steps.recommend(scored.trials)
    losses = scored.losses[0][: len(trials)] @ target.objective.document_weights(target.search)

    recipes = {RECOMMENDED: found.recipe}
    # The saved recipes kept to the limits of their own run, which may not be today's.
    recheck = earlier and (run.config.min_share or run.config.max_share)
    allowed = [i for i, trial in enumerate(trials) if not recheck or run.space.allows(trial.recipe)]
    if allowed := [i for i in allowed if i not in found.over_bound and not run.space.is_random(trials[i].recipe)]:
        recipes[BEST_MEASURED] = trials[min(allowed, key=losses.__getitem__)].recipe
    record = {
        "method": run.config.method,
        "proxies": {
            trial.folder.name: {"loss": loss, "predicted": prediction}
            for trial, loss, prediction in zip(trials, losses.tolist(), found.predicted.tolist(), strict=True)
        },
        "repeats": [trial.folder.name for trial in scored.repeats],
        "diverged": (earlier["diverged"] if earlier else []) + scored.diverged,
        "cross_validation": agreement(found.predicted, losses),
        "max_regression": None,
        **found.notes,
        "signal_and_noise": {
            name: signal_and_noise(valset, target.objective, *np.split(of_set, [len(trials)]))
            for (name, valset), of_set in zip(target.strategies.items(), scored.losses, strict=False)
        },
    }
    return Searched(recipes, record, partial(steps.allows, trials))


def _score(run: PreparedRun, trials: list[Trial], repeats: list[Trial]) -> _Scored:
    """The losses of the proxies that did not diverge. Recipes that keep their repeat move to the front."""
    both = trials + repeats
    losses = run.runner.run(both, "Scoring the saved proxies")
    diverged = have_diverged(losses)
    paired = [i for i in range(len(repeats)) if not diverged[i] and not diverged[len(trials) + i]]
    first = paired + [i for i in range(len(trials)) if not diverged[i] and i not in paired]
    if not paired or len(first) < min(2, len(trials)):
        raise QuadmixError(TOO_MANY_DIVERGED)
    kept = first + [len(trials) + i for i in paired]
    lost = [both[i].folder.name for i in np.flatnonzero(diverged)]
    return _Scored([trials[i] for i in first], [repeats[i] for i in paired], [of_set[kept] for of_set in losses], lost)


class _Steps:
    """The search method's calls and the trials that they lead to."""

    def __init__(self, run: PreparedRun) -> None:
        self._run, self._runner, self._method = run, run.runner, find_method(run.config.method)
        self._pool = run.runner.pool("search", run.plan.search_window)
        self._surrogate: Surrogate | None = None
        self._limit = defaults.MAX_REGRESSION if run.config.max_regression is None else run.config.max_regression
        sizes = run.target.scored_tokens, run.plan.search_proxy.shape.context
        self._general = run.runner.reserve.part(False, *sizes) if self._method.KEEPS_SHARE_LIMITS else None
        # The unigram model alone rates general text where proxies cannot: those of an older run may have trained on
        # it, and a short branch of a pretrained model forgets too little to show what a narrow dataset costs.
        bound = run.earlier and run.earlier.result["search"].get("max_regression")
        measured = not run.earlier or bool(bound and bound["general"] and bound["general"]["measured"])
        self._scores_general = measured and not run.base
        general = [self._general.valset] if self._general and self._scores_general else []
        self._valsets = list(map(run.runner.folder.keep_valset, [*run.target.strategies.values(), *general]))

    def train_rounds(self) -> tuple[list[Trial], list[Trial]]:
        """The trials of a new search, and the repeats of its first few recipes."""
        trials: list[Trial] = []
        sizes = self._method.rounds(self._run.plan.proxies)
        for number, count in enumerate(sizes, 1):
            proposed = [self._trial(recipe) for recipe in self._propose(trials, count)]
            # A recipe that comes up twice is one measurement, and must not vouch for itself in cross-validation.
            trials = list({trial.folder: trial for trial in trials + proposed}.values())
            repeats = [self._trial(trial.recipe, i) for i, trial in enumerate(trials[: self._run.plan.repeats], 1)]
            self._runner.run(trials + repeats, f"Proxies, round {number} of {len(sizes)}")
        return trials, repeats

    def saved_trials(self, record: dict[str, Any]) -> tuple[list[Trial], list[Trial]]:
        """The same, from the `record` of an earlier search."""

        def saved(key: str) -> Trial:
            folder, space = self._runner.folder.proxy(key), self._run.space
            stored = read_json(folder / RECORD)
            recipe = Recipe.from_json(stored["recipe"] | {"other_domains": "drop"}).match(space.domains, space.criteria)
            return replace(self._trial(recipe), folder=folder, seed=stored["seed"])

        return list(map(saved, record["proxies"])), list(map(saved, record["repeats"]))

    def recommend(self, trials: list[Trial]) -> Recommendation:
        def compute() -> dict[str, Any]:
            log.info("Fitting %d proxies and choosing a recipe.", len(trials))
            with threadpool_limits(1, "blas"):  # on small matrices, threads cost more than they give
                found = self._method.recommend(self._problem, self._measured(trials), self._random(trials))
            return vars(found) | {"recipe": found.recipe.to_json()}

        saved = self._runner.folder.cached_step(self._key("recommend", trials), compute)
        recipe, predicted = Recipe.from_json(saved["recipe"]), np.array(saved["predicted"], float)
        return Recommendation(recipe, predicted, saved["notes"], tuple(saved["over_bound"]))

    def allows(self, trials: list[Trial], recipe: Recipe) -> bool:
        """Whether a recipe that has no proxy in the search keeps to --max-regression."""

        def compute() -> bool:
            with threadpool_limits(1, "blas"):
                self._surrogate = self._surrogate or Surrogate(self._problem, self._measured(trials))
                return self._surrogate.allows(recipe)

        if not self._method.KEEPS_SHARE_LIMITS or self._run.space.is_random(recipe):
            return True
        return self._runner.folder.cached_step(self._key(fingerprint(recipe.to_json()), trials), compute)

    def _propose(self, trials: list[Trial], count: int) -> list[Recipe]:
        def compute() -> list[dict[str, Any]]:
            log.info("Choosing %d recipes to measure.", count)
            with threadpool_limits(1, "blas"):
                recipes = self._method.propose(self._problem, self._measured(trials), count, self._random(trials))
            return [recipe.to_json() for recipe in recipes]

        return list(map(Recipe.from_json, self._runner.folder.cached_step(self._key(count, trials), compute)))

    def _trial(self, recipe: Recipe, seed_index: int = 0) -> Trial:
        plan = self._run.plan
        return self._runner.trial(recipe, seed_index, plan.search_proxy, self._pool, plan.search_window, self._valsets)

    def _measured(self, trials: list[Trial]) -> Measured:
        losses = self._runner.run(trials, "Proxies") if trials else [np.empty((0, 0))]
        kept = np.flatnonzero(~have_diverged(losses))
        general = (
            losses[-1][kept] @ self._general.weights if trials and self._general and self._scores_general else None
        )
        return Measured(
            [trials[i].recipe for i in kept], task_losses(self._run.target.search, losses[0][kept]), general
        )

    def _random(self, trials: list[Trial]) -> np.random.Generator:
        return np.random.default_rng([self._runner.seed, len(trials)])

    def _key(self, step: str | int, trials: list[Trial]) -> str:
        config, plan, space, target = self._run.config, self._run.plan, self._run.space, self._run.target
        sizes = (plan.tokens, plan.search_proxy.key, plan.search_window, config.method, config.seed)
        aims = (space.limits, space.max_repeats, target.objective, target.search.fingerprint())
        bound = self._limit, self._general and self._general.valset.fingerprint(), self._scores_general
        measured = [trial.folder.name for trial in trials]
        return fingerprint(VERSION, step, self._runner.index.fingerprint, sizes, aims, bound, measured)

    @cached_property
    def _problem(self) -> Problem:
        """It counts the pool's tokens, which a resumed search with all its steps saved never needs."""
        pool, proxy, space, target = self._pool, self._run.plan.search_proxy, self._run.space, self._run.target
        index, general = self._runner.index, self._general
        share = min(_UNIGRAM_TOKENS / index.domain_tokens.sum(), _UNIGRAM_DOCUMENTS / index.domain_documents.sum())
        sample = (pool.draw < share) & ~is_reserved(pool.table.key, self._runner.reserve.keys)
        documents = Documents.from_pool(pool, self._runner.proxy_seed(0), sample)
        unigram = UnigramModel(
            documents,
            pool.tokens,
            pool.offsets[:-1][sample],
            [target.search, general.valset] if general else [target.search],
            supply=space.supply,
            tokens=proxy.tokens if self._run.base else self._run.plan.tokens,  # the user's model sees the whole budget
            vocabulary=proxy.shape.vocabulary,
            max_repeats=space.max_repeats,
        )
        # Nothing can be learnt about a domain that the sample misses, so it keeps its share of the corpus.
        limits, missed = space.limits, documents.domain_tokens == 0
        natural = limits.project(space.natural_shares)
        limits = replace(limits, low=np.where(missed, natural, limits.low), high=np.where(missed, natural, limits.high))
        aims = target.search, target.objective, self._limit, general.weights if general else None
        threads = min(self._runner.executor.workers, os.cpu_count() or 1)  # a cluster has more than this machine
        return Problem(replace(space, limits=limits), unigram, *aims, threads)
