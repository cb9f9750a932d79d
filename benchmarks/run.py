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
from benchmarks.studies.judge import judge_losses, train_judge
from quadmix.config.commands import RunConfig
from quadmix.execution import open_executor
from quadmix.experiment.plan import Scale
from quadmix.experiment.target import load_target

_SEEDS, _JUDGED_TOKENS = 2, 180_000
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
    random = quadmix.sample(corpus, recipe=natural, tokens=result["tokens"], domain="source", output=scratch / "random")
    datasets = {name: scratch / name / "run" / "dataset" for name in times} | {"random": Path(random.path)}
    yield from _judged(datasets, bundle, scratch / "judges")


def megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def _judged(datasets: dict[str, Path], bundle: Path, folder: Path) -> Iterator[Row]:
    """Under today's objective, and under that of 2d4993f, which scored every task on its answers."""
    judges = [(path, seed, folder / f"{name}-{seed}") for name, path in datasets.items() for seed in range(_SEEDS)]
    with open_executor() as executor:
        list(executor.map(lambda job: train_judge(*job), judges))
        for scored, strategy in {"the default spans": None, "answers": "continuation"}.items():
            config = RunConfig(eval_bundle=bundle, strategy=strategy)
            held_out = load_target(config, Scale("tiny", 0, {}, 0, _JUDGED_TOKENS)).held_out
            found = np.array(list(executor.map(partial(judge_losses, held_out), [job[2] for job in judges])))
            losses = dict(zip(datasets, found.mean(1).reshape(-1, _SEEDS), strict=True))
            now, before = (losses["random"] - losses[name] for name in ("now", RELEASE))
            note = f"by seed {np.round(now, 3)}; {RELEASE} gains {before.mean():.3f}, by seed {np.round(before, 3)}"
            yield Row(f"Its gain over random under the larger model, on {scored}", now.mean(), "nats", note=note)
