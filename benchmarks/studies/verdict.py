"""How often the verdict claims a gain where there is none: real documents with random domains and scores."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import Row
from quadmix.config.commands import RunConfig
from quadmix.config.saving import SavedCommand
from quadmix.corpus.describe import describe_corpus
from quadmix.execution import open_executor
from quadmix.experiment.folder import RunFolder
from quadmix.experiment.pipeline import run_stages
from quadmix.experiment.prepare import prepare
from quadmix.experiment.trials import Engine

_SEEDS = 20
_SIZES = {"tokens": "64k", "proxy_tokens": "12k", "proxies": 8, "verdict_seeds": 5, "num_samples_per_task": 15}


def measure(data: Path, scratch: Path) -> list[Row]:
    texts = pq.read_table(min((data / "corpus").glob("*.parquet")), columns=["text"])["text"]
    verdicts = []
    with open_executor() as executor:
        for seed in range(_SEEDS):
            random, corpus = np.random.default_rng(seed), scratch / f"null{seed}.parquet"
            if not corpus.exists():
                # With one score there are only two baselines to beat, the easiest case for a false claim.
                labels = {"domain": random.choice(list("abcd"), len(texts)), "score": random.random(len(texts))}
                pq.write_table(pa.table({"text": texts, **labels}), corpus)
            settings = RunConfig(eval_bundle=data / "eval_bundle", quick=True, decontaminate=False, seed=seed, **_SIZES)
            spec = describe_corpus(corpus, domain="domain", quality=["score"])
            run = prepare(spec, settings, RunFolder(scratch / f"null{seed}"), executor, Engine("cpu"))
            verdicts.append(run_stages(run, SavedCommand([], "")).verdict)
    return [
        Row("Claims to beat the baselines", sum(verdict["beats_baselines"] for verdict in verdicts), f"of {_SEEDS}"),
        Row("Clear of random alone", sum(verdict["arms"]["random"]["low"] > 0 for verdict in verdicts), f"of {_SEEDS}"),
    ]
