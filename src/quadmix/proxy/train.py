"""Training one proxy, by the same steps on a CPU and a GPU: one epoch of AdamW, with a sampled or exact softmax."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim.adamw import adamw

from quadmix.config.presets import Shape, Training
from quadmix.proxy.arithmetic import keep_freed_memory, training_dtype
from quadmix.proxy.graphs import launcher
from quadmix.proxy.head import sampled_gradients, softmax_gradients
from quadmix.proxy.model import Llama
from quadmix.proxy.negatives import NegativeSampler

_STEPS = 1000  # batches grow with the run to keep about this many, as in RegMix
_MAX_BATCH_TOKENS = 2**20
_PASS_TOKENS = {"cpu": 2048, "cuda": 32_768}  # per forward and backward pass
_PASS_BYTES = 200  # per token, layer and channel: fp32 activations, twice while a graph is recorded
_COUNTED_ROWS = 65_536  # the rows are shuffled, so these give the token frequencies
_SMOOTHING = 0.3  # added to each token's count
_WARM_UP = 0.04
_ADAMW: dict[str, Any] = {"beta1": 0.9, "beta2": 0.95, "weight_decay": 0.1, "eps": 1e-8}
_ADAMW |= {"amsgrad": False, "maximize": False}


class Sequences(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice) -> NDArray[np.integer]:
        """[rows, context + 1]: the model reads all but the last token of a row and predicts all but the first."""


def learning_rate_factor(step: int, steps: int) -> float:
    """Linear warm-up, then a straight line to zero, which averages out the last batches' noise."""
    warm_up = math.ceil(_WARM_UP * steps)
    return min((step + 1) / warm_up, (steps - step) / (steps - warm_up + 1))


class Optimiser:
    """PyTorch's fused kernel without its `Optimizer`, whose import of the compiler takes over a second."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._parameters = list(parameters)
        self._gradients, self._means, self._squares = (list(map(torch.zeros_like, self._parameters)) for _ in range(3))
        self._steps = [parameter.new_zeros(()) for parameter in self._parameters]
        for parameter, gradient in zip(self._parameters, self._gradients, strict=True):
            parameter.grad = gradient

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        """Apply the gradients, clipped to norm 1, and clear them in place."""
        divisor = torch.nn.utils.get_total_norm(self._gradients, foreach=True).clamp_min(1)
        state = (self._parameters, self._gradients, self._means, self._squares)
        adamw(*state, [], self._steps, fused=True, grad_scale=divisor, lr=learning_rate, **_ADAMW)
        torch._foreach_zero_(self._gradients)


def batch_rows(rows: int, shape: Shape, training: Training) -> int:
    return max(1, training.min_batch_tokens // shape.context, min(rows // _STEPS, _MAX_BATCH_TOKENS // shape.context))


def _pass_rows(shape: Shape, device: str) -> int:
    tokens = _PASS_TOKENS[device]
    if device == "cuda":
        while tokens * shape.layers * shape.width * _PASS_BYTES > torch.cuda.get_device_properties(0).total_memory:
            tokens //= 2
    return max(1, tokens // shape.context)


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
    dtype: torch.dtype | None = None,
    start: Llama | None = None,
) -> tuple[Llama, NDArray[np.float32]]:
    """One epoch in the order given, from `start` or from scratch. Returns the model and each step's training loss.

    `dtype` is that of the matmuls, by default the device's fastest. Weights and gradients are always fp32.
    """
    keep_freed_memory()
    model = (start or Llama(shape, seed)).to(device)
    frequencies = unigram_frequencies(sequences, shape.vocabulary)
    if training.prior and start is None:
        model.start_as_unigram(torch.from_numpy(np.log(frequencies)))
    sampler = NegativeSampler(frequencies, training.negatives, seed) if training.negatives else None
    optimiser = Optimiser(model.parameters())

    rows, pass_rows = batch_rows(len(sequences), shape, training), _pass_rows(shape, device)
    steps = math.ceil(len(sequences) / rows)
    losses, loss = torch.zeros(steps, device=device), torch.zeros((), device=device)
    work = partial(add_gradients, model, model.turns(shape.context), dtype or training_dtype(device), loss)
    launch = launcher(work, device)
    for step in range(steps):
        first, last = step * rows, min((step + 1) * rows, len(sequences))
        tokens = (last - first) * shape.context
        # The device works through its queue while the host reads the next pass and draws its classes.
        for row in range(first, last, pass_rows):
            batch = sequences[row : min(row + pass_rows, last)]
            inputs, targets = batch[:, :-1].astype(np.int64), batch[:, 1:].astype(np.int64).ravel()
            launch(1 / tokens, inputs, *(sampler.draw(targets) if sampler else [targets[None]]))
        optimiser.step(training.learning_rate * learning_rate_factor(step, steps))
        losses[step] = loss
        loss.zero_()
        if advance:
            advance(tokens)
    model.zero_grad()
    return model, losses.cpu().numpy()


def time_training(shape: Shape, training: Training, tokens: int, device: str) -> float:
    """Seconds to train on `tokens` tokens, scaled up from a few steps."""
    rows = max(1, tokens // shape.context)
    per_step = batch_rows(rows, shape, training)
    times: list[float] = []

    def after_step(_: float) -> None:
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter())

    sample = np.random.default_rng(0).zipf(1.3, (6 * per_step, shape.context + 1)) % shape.vocabulary
    train(sample, shape, replace(training, min_batch_tokens=per_step * shape.context), 0, device, after_step)
    return float(np.median(np.diff(times))) * rows / per_step


def add_gradients(
    model: Llama,
    rope: Tensor,
    dtype: torch.dtype,
    loss: Tensor,
    scale: float,
    inputs: Tensor,
    targets: Tensor,
    classes: Tensor | None = None,
    stands_for: Tensor | None = None,
) -> None:
    """Add `scale` × the summed loss of `inputs` [rows, context] to `loss`, and its gradient to the model's.

    The last three are the sampler's draw. With no `classes`, the targets are tokens and the softmax is exact.
    Autograd sees the body alone. The embedding's gradient is added row by row, never built as a dense matrix.
    """
    embedded = torch.nn.functional.embedding(inputs, model.embedding.detach()).requires_grad_()
    # Only a long run has full passes on a GPU, and only a long run repays the compiler.
    body = compiled_body() if inputs.is_cuda and len(inputs) == _pass_rows(model.shape, "cuda") else Llama.forward
    with torch.autocast("cuda" if inputs.is_cuda else "cpu", torch.bfloat16, dtype == torch.bfloat16, False):
        hidden = body(model, embedded, rope).to(dtype).view(*targets.shape, -1)

    head = model.head
    assert head.grad is not None and model.embedding.grad is not None
    with torch.no_grad():
        if classes is None or stands_for is None:
            total, gradient = softmax_gradients(hidden, head[None], None, targets, scale, head.grad[None])
        else:
            total, gradient = sampled_gradients(hidden, head, targets, classes, stands_for, scale, head.grad)
        loss.add_(total, alpha=scale)
    hidden.backward(gradient)
    assert embedded.grad is not None
    model.embedding.grad.index_add_(0, inputs.flatten(), embedded.grad.flatten(0, 1))


@cache
def compiled_body(backend: str | Callable[..., Callable[..., Tensor]] = "inductor") -> Callable[..., Tensor]:
    """Norms, RoPE and the gate fuse, which saves trips to memory. One compilation serves all proxies of a shape."""
    import torch._dynamo

    # A machine without a C compiler then trains uncompiled.
    return torch._dynamo.config.patch(suppress_errors=True)(
        torch.compile(Llama.forward, dynamic=False, backend=backend)
    )
