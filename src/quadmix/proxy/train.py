"""Training one proxy, on a CPU in fp32 or on a GPU in bf16."""

import math
from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from quadmix.proxy.head import sampled_gradients, softmax_gradients
from quadmix.proxy.model import Llama
from quadmix.proxy.negatives import NegativeSampler
from quadmix.proxy.presets import Shape, Training

_WARM_UP = 0.04
_STEPS = 1000  # batches grow with the run to keep about this many, as in RegMix
_MAX_BATCH_TOKENS = 2**20
_PASS_TOKENS = {"cpu": 2048, "cuda": 32_768}  # per forward and backward pass
_COUNTED_ROWS = 65_536  # the rows are shuffled, so these give the token frequencies
_SMOOTHING = 0.3  # added to each token's count


class Sequences(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice) -> NDArray[np.integer]:
        """[rows, context + 1]: the model reads all but the last token of a row and predicts all but the first."""


def learning_rate_factor(step: int, steps: int) -> float:
    """Linear warm-up, then a straight line to zero, which averages out the last batches' noise."""
    warm_up = math.ceil(_WARM_UP * steps)
    return min((step + 1) / warm_up, (steps - step) / (steps - warm_up + 1))


def batch_rows(rows: int, shape: Shape, training: Training) -> int:
    return max(1, training.min_batch_tokens // shape.context, min(rows // _STEPS, _MAX_BATCH_TOKENS // shape.context))


def unigram_frequencies(sequences: Sequences, vocabulary: int) -> NDArray[np.float64]:
    counts = np.full(vocabulary, _SMOOTHING)
    for start in range(0, min(len(sequences), _COUNTED_ROWS), 4096):
        counts += np.bincount(sequences[start : start + 4096][:, 1:].ravel(), minlength=vocabulary)
    return counts / counts.sum()


def train(
    sequences: Sequences,
    shape: Shape,
    training: Training,
    seed: int,
    device: str = "cpu",
    advance: Callable[[float], None] | None = None,
) -> tuple[Llama, NDArray[np.float32]]:
    """One epoch, in the order given. Returns the model and each step's training loss."""
    model = Llama(shape, seed).to(device)
    frequencies = unigram_frequencies(sequences, shape.vocabulary)
    if training.prior:
        model.start_as_unigram(torch.from_numpy(np.log(frequencies)))
    sampler = NegativeSampler(frequencies, training.negatives, seed) if training.negatives else None
    parameters = list(model.parameters())
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    optimiser = torch.optim.AdamW(parameters, betas=(0.9, 0.95), weight_decay=0.1, fused=True)

    rows, pass_rows = batch_rows(len(sequences), shape, training), max(1, _PASS_TOKENS[device] // shape.context)
    steps = math.ceil(len(sequences) / rows)
    losses = torch.zeros(steps, device=device)
    for step in range(steps):
        batch = sequences[step * rows : (step + 1) * rows].astype(np.int64)
        scale = 1 / batch[:, 1:].size
        for start in range(0, len(batch), pass_rows):
            losses[step] += scale * accumulate_gradients(model, batch[start : start + pass_rows], sampler, scale)
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimiser.param_groups[0]["lr"] = training.learning_rate * learning_rate_factor(step, steps)
        optimiser.step()
        optimiser.zero_grad(set_to_none=False)
        if advance:
            advance(1 / scale)
    model.zero_grad()
    return model, losses.cpu().numpy()


def accumulate_gradients(
    model: Llama, rows: NDArray[np.int64], sampler: NegativeSampler | None, scale: float
) -> torch.Tensor:
    """Add the gradient of `scale` × the rows' summed loss to the model's. Returns that sum.

    Autograd sees the body alone. The embedding's gradient is added row by row, never built as a dense matrix.
    """
    device = model.embedding.device
    on_gpu = device.type == "cuda"

    def upload(array: NDArray[np.generic]) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        return tensor.pin_memory().to(device, non_blocking=True) if on_gpu else tensor

    inputs, targets = upload(rows[:, :-1].ravel()), rows[:, 1:].ravel()
    embedded = model.embedding.detach().index_select(0, inputs).requires_grad_()
    with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
        hidden = model(embedded.unflatten(0, (len(rows), -1))).flatten(0, 1)
    hidden = hidden.to(torch.bfloat16 if on_gpu else torch.float32)

    assert model.head.grad is not None and model.embedding.grad is not None
    with torch.no_grad():
        if sampler is None:
            loss, gradient = softmax_gradients(hidden, model.head, None, upload(targets), scale, model.head.grad)
        else:
            classes, chances, places = sampler.draw(targets)
            draw = upload(classes), upload(chances), upload(places)
            loss, gradient = sampled_gradients(hidden, model.head, *draw, scale, model.head.grad)
    hidden.backward(gradient)
    assert embedded.grad is not None
    model.embedding.grad.index_add_(0, inputs, embedded.grad)
    return loss
