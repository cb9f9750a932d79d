"""The bytes and requests of a whole run from a loopback Hub. Proxies fetch nothing, so none is trained."""

import os
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow.parquet as pq

from benchmarks.harness import Row
from quadmix.config.commands import RunConfig
from quadmix.config.saving import SavedCommand
from quadmix.corpus.describe import describe_corpus
from quadmix.execution import LocalExecutor
from quadmix.experiment.folder import RunFolder
from quadmix.experiment.pipeline import run_stages
from quadmix.experiment.prepare import prepare
from quadmix.experiment.trials import Engine
from quadmix.io.storage import read_json, write_json
from quadmix.proxy.backend import Trained
from quadmix.tokenizer import load_tokenizer
from tests.hub import serve_hub


class StandIn:
    """A back end and an evaluator. A proxy's loss follows the mean length of its documents."""

    key = ("stand-in",)

    def train(self, spec, data, seed, folder, device):
        write_json(folder / "loss.json", np.log(np.average(data.pool.table.tokens, weights=data.copies)))
        return Trained(np.zeros(1, np.float32), diverged=False)

    def evaluate(self, checkpoint, valsets, device):
        return [read_json(checkpoint / "loss.json") * np.linspace(0.9, 1.1, len(valset)) for valset in valsets]


class InProcess(LocalExecutor):
    def map_models(self, function, jobs, device):
        return map(function, jobs)


def run(url: str, target: Path, folder: Path) -> None:
    config = RunConfig(url, output=folder, domain="source", val_set=target, quick=True, proxies=4, verdict_seeds=3)
    corpus, engine = describe_corpus(url, **config.layout()), Engine("cpu", StandIn(), StandIn())
    run_stages(prepare(corpus, config, RunFolder(folder), InProcess(2), engine), SavedCommand([], ""))


def measure(data: Path, scratch: Path) -> Iterator[Row]:
    table, target = pq.read_table(data / "corpus"), scratch / "target.parquet"
    pq.write_table(table.select(["text"]).take(np.arange(0, len(table), len(table) // 60)), target)
    load_tokenizer()  # the loopback Hub has no models
    with serve_hub(scratch / "hub") as hub:
        for group in (1000, 10_000):
            shard = hub.add(f"me/rows{group}", "0.parquet", b"")
            pq.write_table(table, shard, group, compression="none")  # about 100 MB, and so more than one request
            size = shard.stat().st_size
            for name, room in (("streamed", "0"), ("with room for a copy", "8GB")):
                own, hub.bytes_sent, hub.requests = scratch / f"{group}-{room}", 0, []
                with patch.dict(os.environ, QUADMIX_COPY_LIMIT=room, QUADMIX_CACHE=str(own / "cache")):
                    run(f"hf://datasets/me/rows{group}", target, own / "run")
                work = f"A run from the Hub, {group:,}-row groups, {name}"
                yield Row(f"{work}: bytes", hub.bytes_sent / size, "× the corpus", note=f"of {size / 1e6:.0f} MB")
                yield Row(f"{work}: requests", len(hub.requests) * 1e8 / size, "per 100 MB", note="with the listing")
