"""Training the `1m` preset at context 2,048, beside eager training with full logits."""

import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks.harness import Row, seconds
from benchmarks.plain import proxy as plain
from quadmix import defaults
from quadmix.proxy.checkpoint import save_checkpoint
from quadmix.proxy.model import Llama
from quadmix.proxy.presets import preset
from quadmix.proxy.train import train
from quadmix.tokenizer import load_tokenizer


def measure(data: Path, scratch: Path) -> list[Row]:
    shape, training = preset("1m")
    texts = pq.read_table(min((data / "corpus").glob("*.parquet")), columns=["text"])["text"][:1000].to_pylist()
    rows = load_tokenizer().encode(texts)[0][: 32 * (shape.context + 1)].reshape(32, -1)

    save_checkpoint(Llama(shape), scratch, defaults.TOKENIZER)
    reference = plain.load(scratch)

    def eager(steps: int) -> None:
        plain.eager_training(reference, np.split(rows[:steps], steps), [training.learning_rate] * steps)

    eager(1)
    baseline = 8 * shape.context / seconds(lambda: eager(8))
    results = []
    for name, negatives, steps in (("sampled", training.negatives, 32), ("exact", None, 10)):
        marks: list[float] = []
        settings = replace(training, negatives=negatives)
        train(rows[:steps], shape, settings, 0, advance=lambda _, marks=marks: marks.append(time.perf_counter()))
        rate = (steps - 1) * shape.context / (marks[-1] - marks[0])
        results.append(Row(f"Train `1m`, {name} softmax", rate, "tokens/s", baseline, "one sequence a step"))
    return results
