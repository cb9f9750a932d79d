"""Continuing pythia-70m on one core as `run --base --quick` does, beside a plain `transformers` loop."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch

from benchmarks.harness import Row
from benchmarks.plain import proxy as plain
from quadmix.config.commands import RunConfig
from quadmix.execution import open_executor
from quadmix.experiment.base import open_branches, plan_base, with_base
from quadmix.proxy.pretrained import freeze
from quadmix.tokenizer import load_tokenizer

MODEL = "EleutherAI/pythia-70m"


def measure(data: Path, scratch: Path, steps: int = 8) -> list[Row]:
    config = with_base(RunConfig(output=scratch, base=MODEL, quick=True, learning_rate=1e-5))
    with open_executor(1) as executor:
        branches = open_branches(config, executor, "cpu")
    proxy = plan_base(config, branches, "cpu", None).proxy
    texts = pq.read_table(min((data / "corpus").glob("*.parquet")), columns=["text"])["text"][:200].to_pylist()
    context, rows = proxy.shape.context, proxy.training.min_batch_tokens // proxy.shape.context
    tokens = load_tokenizer(config.tokenizer).encode(texts)[0].astype(np.int64)
    batches = tokens[: steps * rows * (context + 1)].reshape(steps, rows, -1)
    torch.set_num_threads(1)

    def rate(train: Callable[[np.ndarray], object]) -> float:
        train(batches[:1])
        start = time.process_time()
        train(batches)
        return steps * rows * context / (time.process_time() - start)

    def ours(share: float) -> float:
        freeze((outside := branches.load("cpu")).model, share)
        return rate(lambda some: branches.continue_training(outside, np.concatenate(some), proxy.training, 0))

    def eager(share: float | None) -> float:
        model = plain.load(branches.model.weights())
        if share:
            freeze(model, share)
        return rate(lambda some: plain.eager_training(model, some, [1e-5] * len(some)))

    upper, whole, work = ours(branches.trained_share), eager(None), "Continue pythia-70m"
    return [
        Row(f"{work}, upper half of the layers", upper, "tokens/s", whole, "the baseline trains every weight"),
        Row(
            f"{work}, the same",
            upper,
            "tokens/s",
            eager(branches.trained_share),
            "the baseline trains the same weights",
        ),
        Row(
            f"{work}, all layers", ours(1.0), "tokens/s", whole, "the baseline also trains embeddings and output layer"
        ),
    ]
