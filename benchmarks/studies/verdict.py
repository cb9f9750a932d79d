"""How often the verdict claims a gain where there is none: real documents with random domains and scores.

Each seed is a real search and verdict, with a small vocabulary. No dataset, report or token multiple is made.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import Row
from benchmarks.studies.planted import write_tokenizer
from quadmix.config.commands import RunConfig
from quadmix.config.saving import SavedCommand
from quadmix.corpus.describe import describe_corpus
from quadmix.execution import open_executor
from quadmix.experiment.folder import RunFolder
from quadmix.experiment.prepare import open_folder, prepare
from quadmix.experiment.search import search
from quadmix.experiment.trials import Engine
from quadmix.experiment.verdict import verdict

_SEEDS, _DOCUMENTS, _VOCABULARY = 20, 2000, 2048
_SIZES = {"tokens": "64k", "proxy_tokens": "12k", "proxies": 8, "verdict_seeds": 5, "num_samples_per_task": 15}


def measure(data: Path, scratch: Path, seeds: int = _SEEDS) -> list[Row]:
    texts = pq.read_table(min((data / "corpus").glob("*.parquet")), columns=["text"])["text"][:_DOCUMENTS]
    tokenizer = write_tokenizer(texts.to_pylist(), scratch, _VOCABULARY)
    options = {"eval_bundle": data / "eval_bundle", "tokenizer": tokenizer, "quick": True, "decontaminate": False}
    verdicts = []
    with open_executor() as executor:
        for seed in range(seeds):
            random, corpus = np.random.default_rng(seed), scratch / f"null{seed}.parquet"
            if not corpus.exists():
                # With one score there are only three baselines to beat, the easiest case for a false claim.
                labels = {"domain": random.choice(list("abcd"), len(texts)), "score": random.random(len(texts))}
                pq.write_table(pa.table({"text": texts, **labels}), corpus)
            spec, settings = describe_corpus(corpus, domain="domain", quality=["score"]), options | _SIZES
            run = prepare(
                spec, RunConfig(seed=seed, **settings), RunFolder(scratch / f"null{seed}"), executor, Engine("cpu")
            )
            run = replace(run, plan=replace(run.plan, multiples=()))
            with open_folder(run, SavedCommand([], "")):
                verdicts.append(verdict(search(run).recipes, run).record)
    return [
        Row("Claims to beat the baselines", sum(each.beats_baselines for each in verdicts), f"of {seeds}"),
        Row("Clear of random alone", sum(each.arms["random"].low > 0 for each in verdicts), f"of {seeds}"),
    ]
