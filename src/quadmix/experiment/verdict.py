"""The third stage: compare named recipes and the baselines on held-out items, and choose the one to write.

It trains a proxy for each arm and seed, on documents of the verdict's own. The statistics are in `search.verdict`.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from quadmix.base.arrays import Floats
from quadmix.errors import QuadmixError
from quadmix.experiment.plan import RunPlan
from quadmix.experiment.target import Target
from quadmix.experiment.trials import TOO_MANY_DIVERGED, TrialRunner, have_diverged
from quadmix.recipe.recipe import Recipe
from quadmix.results import Verdict
from quadmix.search.space import Space
from quadmix.search.verdict import baselines, judge
from quadmix.selection.in_memory import Documents

_FIRST_SEED_INDEX, _SEED_ATTEMPTS = 100, 4


@dataclass(frozen=True)
class Judged:
    recipe: Recipe  # the chosen arm's
    record: Verdict
    losses: dict[str, Floats]  # each arm's, [seeds, held-out documents]


def verdict(recipes: dict[str, Recipe], runner: TrialRunner, plan: RunPlan, space: Space, target: Target) -> Judged:
    """The first of `recipes` is chosen, unless another arm is ahead of it beyond noise."""
    pool, held_out = runner.pool("verdict", plan.verdict_span), target.held_out
    controls = baselines(space, Documents.from_table(pool.table, runner.seed))
    if taken := recipes.keys() & controls.keys():
        raise QuadmixError(f"{min(taken)} is the name of a baseline. Give the recipe another name.")
    arms = {name: recipe.match(space.domains, space.criteria) for name, recipe in recipes.items()} | controls
    proxy, windows, valsets = plan.verdict_proxy, plan.verdict_windows, [runner.folder.keep_valset(held_out)]
    # A diverged proxy costs every arm that seed, so that the arms are still compared on the same ones.
    seed_indices, diverged = _FIRST_SEED_INDEX + np.arange(len(windows)), Counter[str]()
    for _ in range(_SEED_ATTEMPTS):
        seeds = zip(seed_indices.tolist(), windows, strict=True)
        trials = [runner.trial(arm, i, proxy, pool, window, valsets) for i, window in seeds for arm in arms.values()]
        (losses,) = runner.run(trials, "Verdict")
        if not (failed := have_diverged([losses]).reshape(len(windows), len(arms))).any():
            break
        diverged.update(list(arms)[i] for i in np.nonzero(failed)[1])
        seed_indices += len(windows) * failed.any(1)
    else:
        raise QuadmixError(TOO_MANY_DIVERGED)
    by_arm = dict(zip(arms, losses.reshape(-1, len(arms), len(held_out)).swapaxes(0, 1), strict=True))
    record = Verdict(judge(by_arm, held_out, target.objective.document_weights(held_out), list(recipes)))
    for i, arm in enumerate(record["arms"].values()):
        arm["proxies"] = [trial.folder.name for trial in trials[i :: len(arms)]]
    record.update(documents=len(held_out), unseen_share=plan.unseen_share, diverged=dict(diverged))
    return Judged(arms[record.chosen], record, by_arm)
