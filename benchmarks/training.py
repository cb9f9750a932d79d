"""Training the `1m` preset at context 2,048, one sequence a step, beside eager training with full logits."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch

from benchmarks.harness import Row, in_fresh_processes, seconds
from benchmarks.limit import matrix_rate, training_flop
from quadmix.config import defaults
from quadmix.config.presets import preset
from quadmix.proxy.arithmetic import training_dtype
from quadmix.proxy.checkpoint import save_checkpoint
from quadmix.proxy.model import Llama
from quadmix.proxy.negatives import NegativeSampler
from quadmix.proxy.train import train, unigram_frequencies
from quadmix.tokenizer import load_tokenizer

SHAPE, TRAINING = preset("1m")


def eager_rate(rows: np.ndarray, threads: int, checkpoint: Path) -> float:
    from benchmarks.plain import proxy as plain  # kept out of the product's process, whose memory is measured

    torch.set_num_threads(threads)
    reference = plain.load(checkpoint)

    def eager(steps: int) -> None:
        plain.eager_training(reference, np.split(rows[:steps], steps), [TRAINING.learning_rate] * steps)

    eager(1)
    return 5 * SHAPE.context / seconds(lambda: eager(5))


def product_rate(rows: np.ndarray, threads: int, negatives: int | None, dtype: torch.dtype) -> float:
    torch.set_num_threads(threads)
    marks: list[float] = []
    training = replace(TRAINING, negatives=negatives)
    train(rows, SHAPE, training, 0, advance=lambda _: marks.append(time.perf_counter()), dtype=dtype)
    return (len(rows) - 1) * SHAPE.context / (marks[-1] - marks[0])


def measure(data: Path, scratch: Path) -> list[Row]:
    texts = pq.read_table(min((data / "corpus").glob("*.parquet")), columns=["text"])["text"][:1000].to_pylist()
    rows = load_tokenizer().encode(texts)[0][: 32 * (SHAPE.context + 1)].reshape(32, -1).astype(np.int64)
    sampler = NegativeSampler(unigram_frequencies(rows, SHAPE.vocabulary), TRAINING.negatives, 0)
    drawn = np.mean([np.count_nonzero(sampler.draw(row[1:])[2]) for row in rows])
    save_checkpoint(Llama(SHAPE), scratch, defaults.TOKENIZER)

    cores, fastest, results = torch.get_num_threads(), training_dtype("cpu"), []
    # A run trains one proxy per core. fp32 is what a CPU without bf16 uses.
    for proxies, dtypes in {cores: [fastest], 1: dict.fromkeys([fastest, torch.float32])}.items():
        threads = cores // proxies
        baseline, _ = in_fresh_processes(proxies, partial(eager_rate, rows, threads, scratch))
        for dtype in dtypes:
            for name, negatives, steps in (("sampled", TRAINING.negatives, 32), ("exact", None, 9)):
                rate, peak = in_fresh_processes(proxies, partial(product_rate, rows[:steps], threads, negatives, dtype))
                share = rate * training_flop(SHAPE, drawn if negatives else SHAPE.vocabulary) / matrix_rate(dtype)
                work = f"Train `1m`, {name} softmax, {str(dtype).removeprefix('torch.')}, {proxies} at once"
                note = f"{peak / proxies:.0f} MB each, {share:.0%} of the limit"
                results.append(Row(work, rate, "tokens/s", baseline, note))
    return results
