"""`run --quick` on `corpus/` with CORE, as a whole command, beside 2d4993f and beside its own dry run."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import quadmix
from benchmarks.harness import RELEASE, Row, command, released_source
from benchmarks.indexing import FLAGS, SCORES
from benchmarks.studies.judge import judge_losses, judged_target, train_judge
from quadmix.config.commands import RunConfig
from quadmix.execution import open_executor

_SEEDS = 4
_WARM_UP = ("--proxies", 4, "--verdict-seeds", 3, "--proxy-tokens", "4k", "--num-samples-per-task", 20)


def measure(data: Path, scratch: Path) -> Iterator[Row]:
    """Each starts with compiled kernels and an empty cache, which counts towards its disk."""
    corpus, bundle = data / "corpus", data / "eval_bundle"
    pq.write_table(pq.read_table(min(corpus.glob("*.parquet")))[:1000], scratch / "small.parquet")
    options, times, sizes = (*FLAGS, "--eval-bundle", bundle, "--quick"), {}, {}
    for name, env in {"now": {}, RELEASE: {"PYTHONPATH": str(released_source(scratch))}}.items():
        command("run", scratch / "small.parquet", *options, *_WARM_UP, "-o", scratch / f"warm-{name}", env=env)
        cache = {"QUADMIX_CACHE": str(scratch / name / "cache")}
        times[name] = command("run", corpus, *options, "-o", scratch / name / "run", env=env | cache)[0]
        sizes[name] = megabytes(scratch / name)
    yield Row(f"`run --quick`, beside {RELEASE}", times["now"], "s", times[RELEASE])
    yield Row("Its disk, with the cache", sizes["now"], "MB", sizes[RELEASE])

    layout = {"domain": "source", "quality": SCORES, "eval_bundle": bundle}
    estimate = quadmix.run(corpus, scratch / "dry", quick=True, dry_run=True, **layout).estimate
    yield Row("`--dry-run`'s time, beside the run's", estimate["seconds"], "s", times["now"])
    yield Row("`--dry-run`'s disk, beside the run's", sum(estimate["disk_bytes"].values()) / 1e6, "MB", sizes["now"])

    result = json.loads((scratch / "now" / "run" / "result.json").read_text())
    natural = {name: each["share_before"] for name, each in result["domains"].items()}
    recipes = {name: scratch / name / "run" / "recipe.json" for name in times} | {"random": natural}
    write = partial(
        quadmix.sample, corpus, tokens=result["tokens"], domain="source", val_set="core", eval_bundle=bundle
    )
    judges = [
        (Path(write(recipe=recipe, seed=seed, output=folder / "dataset").path), seed, folder)
        for name, recipe in recipes.items()
        for seed in range(_SEEDS)
        for folder in [scratch / f"judge-{name}-{seed}"]
    ]
    yield from _judged(judges, bundle)


def megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def _judged(judges: list[tuple[Path, int, Path]], bundle: Path) -> Iterator[Row]:
    """Each seed has its own draw of the dataset. 2d4993f optimised every task's answers, so those are scored too."""
    auto, answers = (
        judged_target(RunConfig(eval_bundle=bundle, strategy=strategy)) for strategy in (None, "continuation")
    )
    is_open = np.array([auto.spans[task] == "answer" for task in auto.held_out.tasks])[auto.held_out.task]
    with open_executor() as executor:
        list(executor.map(lambda job: train_judge(*job), judges))
        on_spans, on_answers = (
            np.array(list(executor.map(partial(judge_losses, target.held_out), [job[2] for job in judges])))
            for target in (auto, answers)
        )
    for scored, losses in {"all tasks": on_spans, "open tasks": on_spans[:, is_open], "answers": on_answers}.items():
        now, before, random = losses.mean(1).reshape(3, _SEEDS)
        error = (before - now).std(ddof=1) / _SEEDS**0.5
        note = f"{RELEASE} gains {np.mean(random - before):.3f}; the difference has a standard error of {error:.3f}"
        yield Row(f"Its gain over random under the larger model: {scored}", np.mean(random - now), "nats", note=note)
