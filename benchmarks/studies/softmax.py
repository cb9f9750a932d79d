"""Does the sampled softmax rank recipes as the exact one does? The `1m` preset, 12 recipes."""

from dataclasses import replace
from pathlib import Path

from benchmarks.harness import Row
from benchmarks.studies.bench import open_run, train_each, varied_recipes, with_training
from quadmix.search.agreement import spearman


def measure(data: Path, scratch: Path) -> list[Row]:
    with open_run(data, scratch / "softmax", proxy="1m", proxy_tokens=51_200, num_samples_per_task=50) as run:
        # Sequences of 512 tokens give a run that two cores can afford 100 steps rather than 25.
        sampled = with_training(run.plan.search_proxy, min_batch_tokens=512)
        sampled = replace(sampled, shape=replace(sampled.shape, context=512))
        recipes, valset = varied_recipes(run, 12), run.target.search
        exact = train_each(run, recipes, with_training(sampled, negatives=None), (0, 1), valset).mean(2)
        estimate = train_each(run, recipes, sampled, (0,), valset).mean(2)[:, 0]
    seeds = spearman(exact[:, 0], exact[:, 1])
    gap = f"losses differ by {abs(estimate - exact[:, 0]).mean():.3f} on average; recipes by {exact.std(0).mean():.3f}"
    return [
        Row("Exact against exact, other seed", seeds, "Spearman"),
        Row("Sampled against exact, other seed", spearman(estimate, exact[:, 1]), "Spearman"),
        Row("Sampled against exact, same seed", spearman(estimate, exact[:, 0]), "Spearman", note=gap),
    ]
