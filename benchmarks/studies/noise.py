"""What each choice in the `tiny` preset does to the noise, beside the spread of six varied recipes."""

from pathlib import Path

import numpy as np

from benchmarks.harness import Row
from benchmarks.studies.bench import open_run, train_each, varied_recipes, with_training

_VARIANTS = {"as it is": {}, "learning rate 3e-3": {"learning_rate": 3e-3}, "no prior": {"prior": False}}


def measure(data: Path, scratch: Path) -> list[Row]:
    rows = []
    with open_run(data, scratch / "noise", num_samples_per_task=100) as run:
        for name, changes in _VARIANTS.items():
            proxy = with_training(run.plan.search_proxy, **changes)
            losses = train_each(run, varied_recipes(run, 6), proxy, range(3), run.target.search).mean(2)
            apart = np.sqrt(losses.var(1, ddof=1).mean())
            shared = np.sqrt((losses - losses.mean(1, keepdims=True)).var(0, ddof=1).sum() / 2)
            note = f"unshared seeds {apart:.3f}; spread {losses.mean(1).std(ddof=1):.3f}; loss {losses.mean():.3f}"
            rows.append(Row(f"Seed noise, `tiny`, {name}", shared, "nats", note=note))
    return rows
