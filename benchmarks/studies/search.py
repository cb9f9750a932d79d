"""Guided search with 16 proxies, on three seeds, against the paper's method with 128."""

from pathlib import Path

import numpy as np

from benchmarks.harness import Row
from benchmarks.studies.bench import one_rung_verdict, open_run, train_each, with_training
from quadmix.experiment.search import search
from quadmix.search.verdict import RECOMMENDED

_JUDGE_SEEDS = range(200, 204)  # seeds that no search uses


def measure(data: Path, scratch: Path) -> list[Row]:
    searches = {"paper, 128 proxies": {"method": "paper", "proxies": 128}}
    searches |= {f"guided, 16 proxies, seed {seed}": {"proxies": 16, "seed": seed} for seed in range(3)}
    recipes = {}
    for name, options in searches.items():
        with open_run(data, scratch / f"{options.get('method', 'guided')}{options.get('seed', 0)}", **options) as run:
            recipes[name] = search(run).recipes[RECOMMENDED]

    # The judge is twice as wide as the search's proxy, and has no prior. An item is held out under every seed.
    with open_run(data, scratch / "judge", proxy="small", proxy_tokens="400k", num_samples_per_task=1000) as run:
        recipes["random"] = run.space.recipe(run.space.natural())
        proxy, held_out = with_training(run.plan.search_proxy, prior=False), run.target.held_out
        losses = train_each(run, list(recipes.values()), proxy, _JUDGE_SEEDS, held_out)
    rows = []
    for name, own in zip(recipes, losses, strict=True):
        paper = one_rung_verdict(
            {RECOMMENDED: own, "paper": losses[0]}, held_out, np.full(len(held_out), 1 / len(held_out))
        )
        note = "ahead of the paper's by {gain:+.3f} ({low:+.3f} to {high:+.3f})".format(**paper["arms"]["paper"])
        rows.append(Row(f"Held-out loss: {name}", own.mean(), "nats", note=note if rows else ""))
    return rows
