"""One `1m` proxy on a GPU: its losses against the CPU's, then its time beside `torch.compile` with a chunked loss.

The text is made up, so this needs no download, and no package but PyTorch, NumPy, Numba and transformers.
"""

import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.harness import Row, seconds
from benchmarks.limit import matrix_rate, training_flop
from benchmarks.plain import proxy as plain
from quadmix.config.presets import Shape, preset
from quadmix.evaluate.llama import token_losses
from quadmix.proxy.negatives import NegativeSampler
from quadmix.proxy.stream import Stream, draw_stream
from quadmix.proxy.train import train, unigram_frequencies
from quadmix.valset.valset import ValSet, offsets_of

SHAPE, TRAINING = preset("1m")
_PASS_ROWS = 16  # a full pass, which is compiled and replayed
_CHECKED_ROWS = 40  # a step: two full passes and a short one


def measure(data: Path, scratch: Path) -> Iterator[Row]:
    if torch.cuda.is_available():
        yield from agreement("cuda", SHAPE)
        yield from speed("cuda", SHAPE, 1_000_000_000, documents=46_926)
    else:
        yield Row("GPUs found", 0, "", note="nothing measured")


def agreement(device: str, shape: Shape) -> Iterator[Row]:
    """Raises if `device` trains or scores unlike the CPU in fp32."""
    stream, valset = made_up_stream(shape, 5 * _CHECKED_ROWS * shape.context), made_up_valset(shape, 200)
    for name, negatives in (("exact", None), ("sampled", TRAINING.negatives)):
        training = replace(TRAINING, negatives=negatives, min_batch_tokens=_CHECKED_ROWS * shape.context)
        model, expected = train(stream, shape, training, 0, "cpu", dtype=torch.float32)
        gap = np.abs(train(stream, shape, training, 0, device)[1] - expected).max()
        yield Row(f"Training loss against the CPU's, {name} softmax", gap, "nats", note="largest difference")
        assert gap < 0.02, "training disagrees with the CPU"
    gap = np.abs(token_losses(model, valset, "cpu") - token_losses(model, valset, device)).max()
    yield Row("Token losses against the CPU's, same weights", gap, "nats", note="largest difference")
    assert gap < 1e-4, "scoring disagrees with the CPU"


def speed(device: str, shape: Shape, tokens: int, documents: int, compile=torch.compile) -> Iterator[Row]:
    """Neither side's time includes compiling, which a search pays once."""
    stream, valset = made_up_stream(shape, tokens), made_up_valset(shape, documents)
    step = plain.compiled_training(shape, device, compile)
    batch = torch.from_numpy(stream[: 30 * _PASS_ROWS].copy()).to(device)
    step(batch)
    baseline = seconds(lambda: step(batch), repeats=3) * tokens / batch[:, 1:].numel()

    start = time.perf_counter()
    model, losses = train(stream, shape, TRAINING, 0, device)
    training = time.perf_counter() - start
    scoring = seconds(lambda: token_losses(model, valset, device))
    sampler = NegativeSampler(unigram_frequencies(stream[:512], shape.vocabulary), TRAINING.negatives, 0)
    classes = np.count_nonzero(sampler.draw(stream[:1][0, 1:])[2])
    share = tokens * training_flop(shape, classes) / training / matrix_rate(torch.bfloat16, device)
    name = torch.cuda.get_device_name() if device == "cuda" else device
    note = f"{name}; {scoring:.1f} s of it is scoring, which the baseline leaves out; {share:.0%} of the limit"
    yield Row(f"One proxy of {tokens:,} tokens, sampled softmax", training + scoring, "s", baseline, note)
    yield Row("Its last training loss", losses[-1], "nats", note=f"the first was {losses[0]:.3f}")
    exact = replace(TRAINING, negatives=None, min_batch_tokens=len(batch) * shape.context)
    part = replace(stream, rows=max(1, len(stream) // 20))
    time_exact = seconds(lambda: train(part, shape, exact, 0, device)) * len(stream) / len(part)
    yield Row("With the exact softmax, as the baseline has", time_exact + scoring, "s", baseline, "scaled from 5%")


def made_up_tokens(shape: Shape, count: int, seed: int) -> np.ndarray:
    """Frequencies fall as 1 / rank, and every fourth token repeats an earlier one, which only attention can learn."""
    tokens = (shape.vocabulary ** np.random.default_rng(seed).random(count)).astype(np.uint16)
    tokens[3::4] = tokens[:-3:4]
    return tokens


def made_up_stream(shape: Shape, tokens: int) -> Stream:
    pool = min(tokens, 100_000_000)
    offsets = np.arange(0, pool, 700)
    keys = np.random.default_rng(0).integers(2**63, size=len(offsets) - 1).astype(np.uint64)
    sizes = {"tokens": tokens, "context": shape.context, "end_of_text": 0, "seed": 0}
    return draw_stream(made_up_tokens(shape, pool, 0), offsets, keys, np.full(len(keys), tokens / pool + 1), **sizes)


def made_up_valset(shape: Shape, documents: int) -> ValSet:
    """About CORE's 131 tokens a document, 7 of them scored. No prefix is shared, so it is the harder of the two."""
    offsets = offsets_of(np.minimum(8 + np.random.default_rng(1).geometric(1 / 123, documents), shape.context))
    scored = np.zeros(offsets[-1], bool)
    scored[offsets[1:, None] - np.arange(1, 8)] = True
    labels = np.zeros(documents, np.int32), np.zeros(documents, bool), ("made up",), ("made up",)
    return ValSet(made_up_tokens(shape, offsets[-1], 1), scored, offsets, *labels, {})
