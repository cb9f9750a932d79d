"""A planned run's two stages, the search and the verdict, as rounds of proxies."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from quadmix.base.progress import log
from quadmix.config.commands import RunConfig
from quadmix.corpus.index import CorpusIndex
from quadmix.corpus.pool import Pool, build_pool
from quadmix.execution import Executor
from quadmix.experiment.folder import VERSION, RunFolder
from quadmix.experiment.plan import Plan, Proxy, Window
from quadmix.experiment.target import Target
from quadmix.experiment.trials import Trial, are_sound, run_trials, too_many_diverged
from quadmix.io.storage import fingerprint, read_json
from quadmix.recipe.recipe import Recipe
from quadmix.search.agreement import agreement
from quadmix.search.baselines import baselines
from quadmix.search.counts import CountModel
from quadmix.search.noise import signal_and_noise
from quadmix.search.objective import task_losses
from quadmix.search.problem import Measured, Problem, find_method
from quadmix.search.space import Space
from quadmix.search.verdict import BEST_MEASURED, RECOMMENDED, check_held_out, judge
from quadmix.selection.in_memory import Documents

_SCREEN_TOKENS = 200_000_000  # of the pool, for the count model
_SEED_ATTEMPTS = 4  # at each of the verdict's seeds


@dataclass(frozen=True)
class Lab:
    settings: RunConfig
    plan: Plan
    space: Space
    target: Target
    index: CorpusIndex
    folder: RunFolder
    executor: Executor
    device: str

    def __post_init__(self) -> None:
        check_held_out(self.target.held_out, self.target.objective.document_weights(self.target.held_out))

    def search(self, earlier: dict[str, Any] | None = None) -> tuple[dict[str, Recipe], dict[str, Any]]:
        """The recommended and the best measured recipe, and a record of the search.

        Given the record of an `earlier` search, its proxies are scored again and no new recipe is tried.
        """
        method = find_method(self.settings.method)
        if earlier:
            trials, repeats = ([self._saved_trial(key) for key in earlier[name]] for name in ("proxies", "repeats"))
        else:
            trials, sizes = [], method.rounds(self.plan.proxies)
            for number, count in enumerate(sizes, 1):
                proposed = [self._search_trial(recipe, 0) for recipe in self._propose(trials, count)]
                # A recipe that comes up twice is one measurement, and must not vouch for itself in cross-validation.
                trials = list({trial.folder: trial for trial in trials + proposed}.values())
                repeated = enumerate(trials[: self.plan.repeats], 1)
                repeats = [self._search_trial(trial.recipe, turn) for turn, trial in repeated]
                run_trials(trials + repeats, self.executor, f"Proxies, round {number} of {len(sizes)}")
        by_strategy = run_trials(trials + repeats, self.executor, "Scoring the saved proxies")
        sound, measured = are_sound(by_strategy), trials + repeats
        diverged = [
            *(earlier["diverged"] if earlier else ()),
            *(measured[i].folder.name for i in np.flatnonzero(~sound)),
        ]
        first, again = _usable(sound, len(trials))
        trials, repeats = [measured[i] for i in first], [measured[i] for i in again]
        by_strategy = [runs[first + again] for runs in by_strategy]

        def recommend() -> dict[str, Any]:
            log.info("Fitting %d proxies and choosing a recipe.", len(trials))
            with threadpool_limits(1, "blas"):  # on small matrices, threads cost more than they give
                found = method.recommend(self._problem, self._measured(trials), self._random(trials))
            return {"recipe": found.recipe.to_json(), "predicted": found.predicted, "notes": found.notes}

        found = self.folder.cached_step(self._step_key("recommend", trials), recommend)
        objective = self.target.objective
        losses = by_strategy[0][: len(trials)] @ objective.document_weights(self.target.search)
        predicted = np.array(found["predicted"], dtype=np.float64)
        record = {
            "method": self.settings.method,
            "proxies": {
                trial.folder.name: {"loss": loss, "predicted": prediction}
                for trial, loss, prediction in zip(trials, losses.tolist(), found["predicted"], strict=True)
            },
            "repeats": [trial.folder.name for trial in repeats],
            "diverged": diverged,
            "cross_validation": agreement(predicted, losses),
            **found["notes"],
            "signal_and_noise": {
                name: signal_and_noise(valset, objective, *np.split(runs, [len(trials)]))
                for (name, valset), runs in zip(self.target.strategies.items(), by_strategy, strict=True)
            },
        }
        contenders = {RECOMMENDED: Recipe.from_json(found["recipe"])}
        # The saved recipes kept to the limits of their own run, which may not be today's.
        recheck = earlier and (self.settings.min_share or self.settings.max_share)
        if allowed := [i for i, trial in enumerate(trials) if not recheck or self.space.allows(trial.recipe)]:
            contenders[BEST_MEASURED] = trials[min(allowed, key=losses.__getitem__)].recipe
        return contenders, record

    def verdict(self, contenders: dict[str, Recipe]) -> tuple[Recipe, dict[str, Any]]:
        """The recipe to write, and the verdict behind it."""
        pool, held_out = self.pool("verdict", self.plan.verdict_span), self.target.held_out
        arms = contenders | baselines(self.space, Documents.from_table(pool.table, self.settings.seed))
        valsets = [self.folder.keep_valset(held_out)]
        # A diverged proxy costs every arm that seed, so that the arms are still compared on the same ones.
        proxy, windows = self.plan.verdict_proxy, self.plan.verdict_windows
        turns, diverged = 100 + np.arange(len(windows)), Counter[str]()
        for _ in range(_SEED_ATTEMPTS):
            seeds = zip(turns.tolist(), windows, strict=True)
            trials = [self.trial(arm, turn, proxy, pool, at, valsets) for turn, at in seeds for arm in arms.values()]
            (losses,) = run_trials(trials, self.executor, "Verdict")
            if not (failed := ~are_sound([losses]).reshape(len(windows), len(arms))).any():
                break
            diverged.update(list(arms)[place] for place in np.nonzero(failed)[1])
            turns += len(windows) * failed.any(1)
        else:
            raise too_many_diverged()
        losses = losses.reshape(-1, len(arms), len(held_out)).swapaxes(0, 1)
        weights = self.target.objective.document_weights(held_out)
        verdict = judge(dict(zip(arms, losses, strict=True)), held_out, weights)
        for place, arm in enumerate(verdict["arms"].values()):
            arm["proxies"] = [trial.folder.name for trial in trials[place :: len(arms)]]
        verdict |= {"documents": len(held_out), "unseen_share": self.plan.unseen_share, "diverged": dict(diverged)}
        return arms[verdict["chosen"]], verdict

    def _propose(self, trials: list[Trial], count: int) -> list[Recipe]:
        def propose() -> list[dict[str, Any]]:
            log.info("Choosing %d recipes to measure.", count)
            method = find_method(self.settings.method)
            with threadpool_limits(1, "blas"):
                recipes = method.propose(self._problem, self._measured(trials), count, self._random(trials))
            return [recipe.to_json() for recipe in recipes]

        return [Recipe.from_json(recipe) for recipe in self.folder.cached_step(self._step_key(count, trials), propose)]

    def _measured(self, trials: list[Trial]) -> Measured:
        if not trials:
            return Measured([], task_losses(self.target.search, np.empty(0)))
        losses = run_trials(trials, self.executor, "Proxies")
        sound = np.flatnonzero(are_sound(losses))
        return Measured([trials[i].recipe for i in sound], task_losses(self.target.search, losses[0][sound]))

    def _random(self, trials: list[Trial]) -> np.random.Generator:
        return np.random.default_rng([self.settings.seed, len(trials)])

    def _step_key(self, step: str | int, trials: list[Trial]) -> str:
        settings, plan, target = self.settings, self.plan, self.target
        sizes = (plan.tokens, plan.search_proxy, plan.search_window, settings.method, settings.seed)
        aims = (self.space.limits, self.space.max_repeats, target.objective, target.search.fingerprint())
        return fingerprint(VERSION, step, self.index.fingerprint, sizes, aims, [trial.folder.name for trial in trials])

    @cached_property
    def _problem(self) -> Problem:
        pool, proxy = self._search_pool, self.plan.search_proxy
        sample = pool.draw < _SCREEN_TOKENS / self.index.domain_tokens.sum()
        documents = Documents.from_table(pool.table, self._seed(0)).take(sample)
        counts = CountModel(
            documents,
            pool.tokens,
            pool.offsets[:-1][sample],
            self.target.search,
            supply=self.space.supply,
            tokens=proxy.tokens,
            vocabulary=proxy.shape.vocabulary,
            max_repeats=self.space.max_repeats,
        )
        # Nothing can be learnt about a domain that the sample misses, so it keeps its share of the corpus.
        limits, missed = self.space.limits, documents.domain_tokens == 0
        natural = limits.project(self.space.natural_shares)
        limits = replace(limits, low=np.where(missed, natural, limits.low), high=np.where(missed, natural, limits.high))
        return Problem(replace(self.space, limits=limits), counts, self.target.search, self.target.objective)

    @cached_property
    def _search_pool(self) -> Pool:
        return self.pool("search", self.plan.search_window)

    @cached_property
    def _search_valsets(self) -> list[Path]:
        return [self.folder.keep_valset(valset) for valset in self.target.strategies.values()]

    def pool(self, name: str, window: Window) -> Pool:
        folder = self.folder.path / "pools" / name
        return build_pool(self.index, folder, self.executor, start=window[0], stop=window[1], seed=self.settings.seed)

    def _search_trial(self, recipe: Recipe, turn: int) -> Trial:
        plan, valsets = self.plan, self._search_valsets
        return self.trial(recipe, turn, plan.search_proxy, self._search_pool, plan.search_window, valsets)

    def _saved_trial(self, key: str) -> Trial:
        stored = read_json(self.folder.proxy(key) / "trial.json")
        recipe = Recipe.from_json(stored["recipe"] | {"other_domains": "drop"})
        recipe = recipe.match(self.space.domains, self.space.criteria)
        return replace(self._search_trial(recipe, 0), folder=self.folder.proxy(key), seed=stored["seed"])

    def _seed(self, turn: int) -> int:
        """Turn 0 is the search, the next ones its repeats, and those from 100 the verdict."""
        return int(np.random.SeedSequence([self.settings.seed, turn]).generate_state(1)[0])

    def trial(
        self, recipe: Recipe, turn: int, proxy: Proxy, pool: Pool, window: Window, valsets: Sequence[Path]
    ) -> Trial:
        seed, index = self._seed(turn), self.index
        key = fingerprint(VERSION, index.fingerprint, self.plan.tokens, window, proxy, recipe.to_json(), seed)
        return Trial(
            folder=self.folder.proxy(key),
            recipe=recipe,
            seed=seed,
            proxy=proxy,
            pool=pool.folder,
            window=window,
            selected_share=self.plan.tokens / int(index.domain_tokens.sum()),
            tokenizer=index.tokenizer,
            valsets=tuple(valsets),
            device=self.device,
        )


def _usable(sound: NDArray[np.bool_], recipes: int) -> tuple[list[int], list[int]]:
    """`sound` covers the recipes' proxies, then repeats of the first few. Returns the places to keep among each.

    Recipes whose two proxies are both sound come first, so that repeat i is still of recipe i.
    """
    paired = [i for i in range(len(sound) - recipes) if sound[i] and sound[recipes + i]]
    first = paired + [i for i in range(recipes) if sound[i] and i not in paired]
    if not paired or len(first) < min(2, recipes):
        raise too_many_diverged()
    return first, [recipes + i for i in paired]
