"""Training speed: the `1m` preset beside `torch.compile` and eager PyTorch, and the CPU's presets beside 2d4993f."""

import os
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch

from benchmarks.harness import RELEASE, Row, in_fresh_processes, released_source, seconds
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
# Prints one preset's tokens a second on one core, from either version's source.
_RATE = """
import sys, time, numpy, torch
from quadmix.proxy.train import train
from quadmix.{presets}.presets import preset
torch.set_num_threads(1)
(shape, training), tokens, marks = preset(sys.argv[1]), numpy.load(sys.argv[2]), []
rows = tokens[: len(tokens) // (shape.context + 1) * (shape.context + 1)].reshape(-1, shape.context + 1)
rows = numpy.random.default_rng(0).permutation(rows)
train(rows, shape, training, 0, advance=lambda _: marks.append(time.perf_counter()))
print(training.min_batch_tokens / numpy.median(numpy.diff(marks)))
"""


def eager_rate(rows: np.ndarray, threads: int, checkpoint: Path) -> float:
    from benchmarks.plain import proxy as plain  # kept out of the product's process, whose memory is measured

    torch.set_num_threads(threads)
    reference = plain.load(checkpoint)

    def eager(steps: int) -> None:
        plain.eager_training(reference, np.split(rows[:steps], steps), [TRAINING.learning_rate] * steps)

    eager(1)
    return 5 * SHAPE.context / seconds(lambda: eager(5))


def compiled_rate(rows: np.ndarray, threads: int, dtype: torch.dtype) -> float:
    """The strongest baseline. Its time leaves out the compilation."""
    from benchmarks.plain import proxy as plain

    torch.set_num_threads(threads)
    step = plain.compiled_training(SHAPE, "cpu", bf16=dtype == torch.bfloat16)
    first, *batches = torch.from_numpy(rows[:6]).split(1)
    step(first)
    return len(batches) * SHAPE.context / seconds(lambda: list(map(step, batches)))


def product_rate(rows: np.ndarray, threads: int, negatives: int | None, dtype: torch.dtype) -> float:
    torch.set_num_threads(threads)
    marks: list[float] = []
    training = replace(TRAINING, negatives=negatives)
    train(rows, SHAPE, training, 0, advance=lambda _: marks.append(time.perf_counter()), dtype=dtype)
    return (len(rows) - 1) * SHAPE.context / (marks[-1] - marks[0])


def measure(data: Path, scratch: Path) -> list[Row]:
    texts = pq.read_table(min((data / "corpus").glob("*.parquet")), columns=["text"])["text"][:1000].to_pylist()
    tokens = load_tokenizer().encode(texts)[0].astype(np.int64)
    rows = tokens[: 32 * (SHAPE.context + 1)].reshape(32, -1)
    sampler = NegativeSampler(unigram_frequencies(rows, SHAPE.vocabulary), TRAINING.negatives, 0)
    drawn = np.mean([np.count_nonzero(sampler.draw(row[1:])[2]) for row in rows])
    save_checkpoint(Llama(SHAPE), scratch, defaults.TOKENIZER)

    cores, dtype, results = torch.get_num_threads(), training_dtype("cpu"), []
    precision = str(dtype).removeprefix("torch.")
    for proxies in dict.fromkeys([cores, 1]):  # a run trains one proxy per core
        threads = cores // proxies
        eager, _ = in_fresh_processes(proxies, partial(eager_rate, rows, threads, scratch))
        compiled, _ = in_fresh_processes(proxies, partial(compiled_rate, rows, threads, dtype))
        for name, negatives, steps in (("sampled", TRAINING.negatives, 32), ("exact", None, 9)):
            rate, peak = in_fresh_processes(proxies, partial(product_rate, rows[:steps], threads, negatives, dtype))
            share = rate * training_flop(SHAPE, drawn if negatives else SHAPE.vocabulary) / matrix_rate(dtype)
            work = f"Train `1m`, {name} softmax, {proxies} at once, beside `torch.compile`; both in {precision}"
            note = f"{rate / eager:.1f}× eager float32; {peak / proxies:.0f} MB each, {share:.0%} of the limit"
            results.append(Row(work, rate, "tokens/s", compiled, note))
    return [*results, *cpu_presets(tokens[:200_000], scratch)]


def cpu_presets(tokens: np.ndarray, scratch: Path) -> list[Row]:
    now, released = Path(__file__).parents[1] / "src", released_source(scratch)
    np.save(scratch / "tokens.npy", tokens)

    def rate(name: str, folder: Path, presets: str) -> float:
        line = [sys.executable, "-c", _RATE.format(presets=presets), name, scratch / "tokens.npy"]
        return float(subprocess.check_output(line, env=os.environ | {"PYTHONPATH": str(folder)}))

    return [
        Row(
            f"Train `{name}` on one core, beside {RELEASE}",
            rate(name, now, "config"),
            "tokens/s",
            rate(name, released, "proxy"),
        )
        for name in ("tiny", "small")
    ]
