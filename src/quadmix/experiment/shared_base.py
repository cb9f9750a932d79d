"""`--shared-base`: one model, trained at a constant rate on the natural mixture, that the search's proxies branch from.

It trains on the first verdict seed's documents, which the search does not use. The verdict's proxies start afresh.
"""

from dataclasses import replace

from quadmix.errors import QuadmixError
from quadmix.experiment.ladder import verdict_pool
from quadmix.experiment.prepare import PreparedRun
from quadmix.experiment.trials import TOO_MANY_DIVERGED, have_diverged
from quadmix.io.storage import remove_tree

_SEED_INDEX = 98  # neither the search's nor the verdict's


def with_shared_base(run: PreparedRun) -> PreparedRun:
    """`run`, with the trained base as the start of its search's proxy. Without a shared base it is unchanged."""
    if (spec := run.plan.shared_base) is None:
        return run
    rung, runner, proxy = run.plan.rungs[0], run.runner, run.plan.search_proxy
    runner = replace(runner, budget=int(runner.index.domain_tokens.sum()))  # each document once
    recipe, valset = run.space.recipe(run.space.natural()), runner.folder.keep_valset(run.target.search)
    trial = runner.trial(recipe, _SEED_INDEX, spec, verdict_pool(run, rung), rung.windows[0], [valset])
    if len(list(trial.folder.glob("*.safetensors"))) < 2:  # weights and optimiser; its losses alone would count as done
        remove_tree(trial.folder)
    if have_diverged(runner.run([trial], "The shared base")).any():
        raise QuadmixError(TOO_MANY_DIVERGED)
    branch = replace(proxy, training=replace(proxy.training, warm_up=0.0), start=trial.folder)
    return replace(run, plan=replace(run.plan, search_proxy=branch))
