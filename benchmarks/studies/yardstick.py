"""How well proxies rank recipes as a larger model does, on `sources/` and `corpus/` together.

With `--keep`, the recipes and the larger models stay, so a new design of proxy is judged in minutes. Any other recipe
that is put in the folder's `recipes/` joins them; a name that starts with `close_` counts as close to the optimum.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

import quadmix
from benchmarks.harness import Row
from benchmarks.studies.judge import BUDGET, CORE_TOKENS, judge_losses, judged_target, train_judge
from quadmix.config.commands import RunConfig
from quadmix.corpus.describe import describe_corpus
from quadmix.execution import open_executor
from quadmix.experiment.folder import RunFolder
from quadmix.experiment.plan import Scale
from quadmix.experiment.prepare import PreparedRun, prepare
from quadmix.experiment.search import _Steps
from quadmix.experiment.shared_base import with_shared_base
from quadmix.experiment.target import load_target
from quadmix.experiment.trials import Engine
from quadmix.io.storage import write_json
from quadmix.recipe.recipe import Recipe, load_recipe
from quadmix.search.guided import _random_candidate
from quadmix.search.optimise import optimise
from quadmix.search.surrogate import Surrogate
from quadmix.search.verdict import baselines
from quadmix.selection.in_memory import Documents

# The first two cost the same over a search of 20 proxies.
DESIGNS = {
    "default": {},
    "220k-token branches of a 1.5M-token base": {"shared_base": "1.5M", "proxy_tokens": "220k"},
}
_JUDGED_TOKENS = {"CORE": CORE_TOKENS, "GPTeacher": 80_000}


def measure(data: Path, scratch: Path) -> list[Row]:
    core = {"val_set": "core", "eval_bundle": data / "eval_bundle"}
    sources = {"corpus": {"path": str(data / "corpus"), "domain": "source"}}
    layout = {"by_folder": True, "text": ["text", "content"], "sources": sources}
    annotated = quadmix.annotate(data / "sources", scratch / "annotated", **layout, **core)
    columns = {"domain": annotated.domain, "quality": annotated.quality}
    configs = {
        "CORE": RunConfig(tokens=BUDGET, quick=True, **core),
        "GPTeacher": RunConfig(tokens=BUDGET, quick=True, val_set=data / "chat" / "gpteacher_sharegpt.jsonl"),
    }
    with open_executor() as executor:

        def prepared(**changes: object) -> PreparedRun:
            corpus, config = describe_corpus(annotated.path, **columns), replace(configs["CORE"], **changes)
            return prepare(corpus, config, RunFolder(scratch / "run"), executor, Engine("cpu"))

        with (run := prepared()).runner.folder.claim({}):
            if not (scratch / "recipes").exists():
                for name, recipe in _recipes(run).items():
                    write_json(scratch / "recipes" / f"{name}.json", recipe.to_json())
        recipes = {path.stem: load_recipe(path) for path in sorted(scratch.glob("recipes/*.json"))}
        judges = [scratch / "judges" / name for name in recipes]
        write = partial(quadmix.sample, annotated.path, tokens=BUDGET, workers=1, **columns, **core)
        list(executor.map(partial(_judge, write), zip(recipes.values(), judges, strict=True)))

        searched, judged = {}, {}
        for name, config in configs.items():
            searched[name] = load_target(config, Scale("tiny", 0, {}, 0, run.target.scored_tokens)).search
            held_out = judged_target(config, _JUDGED_TOKENS[name]).held_out
            judged[name] = np.mean(list(executor.map(partial(judge_losses, held_out), judges)), axis=1)
        rows = [Row(f"CORE loss: {name}", loss, "nats") for name, loss in zip(recipes, judged["CORE"], strict=True)]
        close = np.array([name.startswith("close_") for name in recipes])
        for design, changes in DESIGNS.items():
            with (run := prepared(**changes)).runner.folder.claim({}):
                found = _proxy_losses(with_shared_base(run), list(recipes.values()), list(searched.values()))
            for target, losses in zip(searched, found, strict=True):
                for group, among in {"all": np.ones_like(close), "close": close}.items():
                    agreement = spearmanr(losses[among], judged[target][among]).statistic
                    rows.append(Row(f"Spearman, {target}, {group}: {design}", agreement, "", note=f"of {among.sum()}"))
    return rows


def _recipes(run: PreparedRun) -> dict[str, Recipe]:
    """The baselines and two random recipes, and variations on the unigram model's optimum."""
    space, random, steps = run.space, np.random.default_rng(0), _Steps(run)
    recipes = baselines(space, Documents.from_pool(run.runner.pool("whole", (0.0, 1.0)), 0))
    recipes["close_top_target_value"] = recipes.pop("top_target_value")
    problem, value = steps._problem, np.array(space.criteria) == "target_value"
    surrogate = Surrogate(problem, steps._measured([]))
    best = optimise(problem, surrogate.goal()).candidate
    candidates = {f"drawn_{number}": _random_candidate(space, random) for number in range(2)} | {
        "close_optimum": best,
        "close_diluted": replace(best, spread=np.maximum(best.spread, 0.3)),
        "close_jittered": space.plain(best.shares * random.lognormal(0, 0.5, len(best.shares)), 1.0 * value),
        "close_natural_shares": space.plain(space.natural_shares, 1.0 * value),
    }
    for number in range(3):
        goal = surrogate.goal(random, random.exponential(size=len(problem.task_weights)))
        candidates[f"close_emphasis_{number}"] = optimise(problem, goal).candidate
    return recipes | {name: space.recipe(candidate) for name, candidate in candidates.items()}


def _judge(write: partial, job: tuple[Recipe, Path]) -> None:
    recipe, folder = job
    if not (folder / "training_loss.npy").exists():
        train_judge(Path(write(recipe=recipe, output=folder / "dataset").path), 0, folder)


def _proxy_losses(run: PreparedRun, recipes: list[Recipe], valsets: list) -> list[np.ndarray]:
    """[recipes] for each set, from proxies that are trained as the search trains them."""
    runner, plan = run.runner, run.plan
    pool, paths = runner.pool("search", plan.search_window), list(map(runner.folder.keep_valset, valsets))
    matched = (recipe.match(run.space.domains, run.space.criteria) for recipe in recipes)
    trials = [runner.trial(recipe, 0, plan.search_proxy, pool, plan.search_window, paths) for recipe in matched]
    return [losses.mean(1) for losses in runner.run(trials, "Proxies")]
