"""What the studies share: the real corpus as a run sees it, and proxies trained on given recipes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from quadmix.config.commands import RunConfig
from quadmix.corpus.spec import describe_corpus
from quadmix.execution import open_executor
from quadmix.experiment.folder import RunFolder
from quadmix.experiment.lab import Lab
from quadmix.experiment.pipeline import prepare
from quadmix.experiment.plan import Proxy
from quadmix.experiment.trials import run_trials
from quadmix.recipe.recipe import Recipe
from quadmix.valset.valset import ValSet

COLUMNS = {"domain": "source", "quality": ["stopword_share", "compression_ratio", "mean_word_length", "dialogue_share"]}


def quick_options(data: Path) -> dict[str, object]:
    return {"eval_bundle": data / "eval_bundle", "tokens": "1.2M", "quick": True}


@contextmanager
def open_lab(data: Path, folder: Path, **changes: object) -> Iterator[Lab]:
    with open_executor() as executor:
        settings = RunConfig(**quick_options(data) | changes)
        yield prepare(describe_corpus(data / "corpus", **COLUMNS), settings, RunFolder(folder), executor, "cpu").lab


def train_each(lab: Lab, recipes: Sequence[Recipe], proxy: Proxy, turns: Sequence[int], valset: ValSet) -> np.ndarray:
    """Document losses [recipes, seeds, documents] of proxies trained on selections from the whole corpus."""
    lab.folder.write("run.json", {})
    pool, valsets = lab.pool("whole", (0.0, 1.0)), [lab.folder.keep_valset(valset)]
    trials = [lab.trial(recipe, turn, proxy, pool, (0.0, 1.0), valsets) for recipe in recipes for turn in turns]
    return run_trials(trials, lab.executor, "Proxies")[0].reshape(len(recipes), len(turns), -1)


def varied_recipes(lab: Lab, count: int) -> list[Recipe]:
    """Random mixtures, weights and degrees of filtering."""
    space, random = lab.space, np.random.default_rng(0)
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


def with_training(proxy: Proxy, **changes: object) -> Proxy:
    return replace(proxy, training=replace(proxy.training, **changes))
