"""What the studies share: the real corpus as a run sees it, and proxies trained on given recipes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from quadmix.base.arrays import Floats
from quadmix.config.commands import RunConfig
from quadmix.corpus.describe import describe_corpus
from quadmix.execution import open_executor
from quadmix.experiment.folder import RunFolder
from quadmix.experiment.prepare import PreparedRun, prepare
from quadmix.experiment.trials import Engine
from quadmix.proxy.backend import ProxySpec
from quadmix.recipe.recipe import Recipe
from quadmix.search.verdict import SEARCHED, ArmLosses, choose, decide, describe_arms
from quadmix.valset.valset import ValSet
from quadmix.valset.variance import PassageSample

COLUMNS = {"domain": "source", "quality": ["stopword_share", "compression_ratio", "mean_word_length", "dialogue_share"]}


def quick_options(data: Path) -> dict[str, object]:
    return {"eval_bundle": data / "eval_bundle", "tokens": "1.2M", "quick": True}


@contextmanager
def open_run(data: Path, folder: Path, **changes: object) -> Iterator[PreparedRun]:
    with open_executor() as executor:
        settings = RunConfig(**quick_options(data) | changes)
        corpus = describe_corpus(data / "corpus", **COLUMNS)
        run = prepare(corpus, settings, RunFolder(folder), executor, Engine("cpu"))
        with run.runner.folder.claim({}):
            yield run


def train_each(
    run: PreparedRun, recipes: Sequence[Recipe], proxy: ProxySpec, seeds: Sequence[int], valset: ValSet
) -> np.ndarray:
    """Document losses [recipes, seeds, documents] of proxies trained on selections from the whole corpus."""
    pool, valsets = run.runner.pool("whole", (0.0, 1.0)), [run.runner.folder.keep_valset(valset)]
    trials = [run.runner.trial(recipe, seed, proxy, pool, (0.0, 1.0), valsets) for recipe in recipes for seed in seeds]
    return run.runner.run(trials, "Proxies")[0].reshape(len(recipes), len(seeds), -1)


def varied_recipes(run: PreparedRun, count: int) -> list[Recipe]:
    """Random mixtures, weights and degrees of filtering."""
    space, random = run.space, np.random.default_rng(0)
    domains, criteria = len(space.domains), len(space.criteria)
    return [
        space.recipe(
            space.plain(
                np.sqrt(space.natural_shares) * random.exponential(size=domains),
                random.dirichlet(np.ones(criteria), domains),
                random.random(),
            )
        )
        for _ in range(count)
    ]


def with_training(proxy: ProxySpec, **changes: object) -> ProxySpec:
    return replace(proxy, training=replace(proxy.training, **changes))


def one_rung_verdict(
    losses: dict[str, Floats], valset: ValSet, weights: Floats, named: Sequence[str] = SEARCHED
) -> dict[str, Any]:
    """The verdict of one proxy with no early stops. Each arm's `losses` is [seeds, documents]."""
    sample, named = PassageSample(valset.task, valset.passage, weights), [name for name in named if name in losses]
    arms = ArmLosses(losses, weights, sample, len(losses[named[0]]), named)
    return decide(arms, choose(arms, named[0])) | {"arms": describe_arms(arms, valset)}
