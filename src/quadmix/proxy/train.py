"""Training one proxy, by the same steps on a CPU and a GPU: one epoch of AdamW, with a sampled or exact softmax."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from quadmix.config.presets import Shape, Training
from quadmix.proxy.arithmetic import keep_freed_memory, training_dtype
from quadmix.proxy.fused import fused_forward, suits_fused
from quadmix.proxy.graphs import launcher
from quadmix.proxy.head import sampled_gradients, softmax_gradients
from quadmix.proxy.model import Llama
from quadmix.proxy.negatives import NegativeSampler
from quadmix.proxy.optimiser import Optimiser, learning_rate

_STEPS = 1000  # batches grow with the run to keep about this many, as in RegMix
_MAX_BATCH_TOKENS = 2**20
_PASS_TOKENS = {"cpu": 2048, "cuda": 32_768}  # per forward and backward pass
_PASS_BYTES = 200  # per token, layer and channel: fp32 activations, twice while a graph is recorded
_COUNTED_ROWS = 65_536  # the rows are shuffled, so these give the token frequencies
_SMOOTHING = 0.3  # added to each token's count


class Sequences(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice) -> NDArray[np.integer]:
        """[rows, context + 1]: the model reads all but the last token of a row and predicts all but the first."""


class Speedups(NamedTuple):
    """What the built-in Llama uses on a GPU."""

    graphs: bool
    compiled: bool


ALL_SPEEDUPS = Speedups(graphs=True, compiled=True)


class Network(NamedTuple):
    """A causal language model in the parts that the trainer needs. A weight that requires no gradient is frozen."""

    model: nn.Module  # it holds every weight, in fp32, on the device
    embedding: Tensor | None  # [vocabulary, width]; with None, the body takes token ids
    head: Tensor | None  # the same shape, and no bias; with None, the body gives logits and the softmax is exact
    body: Callable[[Tensor], Tensor]  # embedded tokens to final hidden states, both [rows, context, width]
    pass_rows: int  # per forward and backward pass
    graphs: bool = False  # replay passes as CUDA graphs on a GPU; the body must then read no value on the host


def batch_rows(rows: int, context: int, training: Training) -> int:
    return max(1, training.min_batch_tokens // context, min(rows // _STEPS, _MAX_BATCH_TOKENS // context))


def pass_rows(shape: Shape, device: str) -> int:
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
    state: dict[str, Tensor] | None = None,
    speedups: Speedups = ALL_SPEEDUPS,
) -> tuple[Llama, NDArray[np.float32]]:
    """Train a Llama, from `start` or from scratch, by `train_network`. Returns it and each step's training loss."""
    model = (start or Llama(shape, seed)).to(device)
    if training.prior and start is None:
        model.start_as_unigram(torch.from_numpy(np.log(unigram_frequencies(sequences, shape.vocabulary))))
    return model, train_network(llama_network(model, speedups), sequences, training, seed, advance, dtype, state)


def llama_network(model: Llama, speedups: Speedups = ALL_SPEEDUPS) -> Network:
    rope, full = model.turns(model.shape.context), pass_rows(model.shape, "cuda" if model.head.is_cuda else "cpu")

    def body(embedded: Tensor) -> Tensor:
        if suits_fused(model.shape, embedded):
            return fused_forward(model, embedded, rope)
        # Only a long run has full passes on a GPU, and only a long run repays the compiler.
        compiled = speedups.compiled and embedded.is_cuda and len(embedded) == full
        return (compiled_body() if compiled else Llama.forward)(model, embedded, rope)

    return Network(model, model.embedding, model.head, body, full, speedups.graphs)


def train_network(
    network: Network,
    sequences: Sequences,
    training: Training,
    seed: int,
    advance: Callable[[float], None] | None = None,
    dtype: torch.dtype | None = None,
    state: dict[str, Tensor] | None = None,
) -> NDArray[np.float32]:
    """One epoch in the order given. Returns each step's training loss.

    `dtype` is that of the matmuls, by default the device's fastest. Weights and gradients are always fp32.
    `state` is the optimiser's: training goes on from it, and updates it in place. An empty one is filled.
    """
    keep_freed_memory()
    device, context, sampler = next(network.model.parameters()).device.type, sequences[:1].shape[1] - 1, None
    if training.negatives and network.head is not None:
        sampler = NegativeSampler(unigram_frequencies(sequences, len(network.head)), training.negatives, seed)
    weights: dict[str, Tensor] = {name: each for name, each in network.model.named_parameters() if each.requires_grad}
    # The exact softmax gives a dense gradient to the head, and so to an embedding that is tied to it.
    tables = [each for each in (network.embedding, network.head) if sampler or each is not network.head]
    optimiser = Optimiser(weights, {} if state is None else state, tables if device == "cpu" else [], network.head)

    rows = batch_rows(len(sequences), context, training)
    steps = math.ceil(len(sequences) / rows)
    losses, loss = torch.zeros(steps, device=device), torch.zeros((), device=device)
    launch = launcher(
        partial(add_gradients, network, optimiser, dtype or training_dtype(device), loss),
        network.graphs and device == "cuda",
        device,
    )
    for step in range(steps):
        first, last = step * rows, min((step + 1) * rows, len(sequences))
        tokens = (last - first) * context
        # The device works through its queue while the host reads the next pass and draws its classes.
        for row in range(first, last, network.pass_rows):
            batch = sequences[row : min(row + network.pass_rows, last)]
            inputs, targets = batch[:, :-1].astype(np.int64), batch[:, 1:].astype(np.int64).ravel()
            launch(1 / tokens, inputs, *(sampler.draw(targets) if sampler else [targets[None]]))
        optimiser.step(learning_rate(training, step, steps), training.weight_decay)
        losses[step] = loss
        loss.zero_()
        if advance:
            advance(tokens)
    optimiser.finish()
    return losses.cpu().numpy()


def time_training(
    shape: Shape, training: Training, tokens: int, device: str, speedups: Speedups = ALL_SPEEDUPS
) -> float:
    """Seconds to train on `tokens` tokens, scaled up from a few steps."""
    rows = max(1, tokens // shape.context)
    per_step = batch_rows(rows, shape.context, training)
    times: list[float] = []

    def after_step(_: float) -> None:
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter())

    sample = made_up_rows(shape, 6 * per_step)
    train(
        sample,
        shape,
        replace(training, min_batch_tokens=per_step * shape.context),
        0,
        device,
        after_step,
        speedups=speedups,
    )
    return float(np.median(np.diff(times))) * rows / per_step


def made_up_rows(shape: Shape, rows: int) -> NDArray[np.int64]:
    """[rows, context + 1], with about as many distinct tokens in a pass as text has."""
    return np.random.default_rng(0).zipf(1.3, (rows, shape.context + 1)) % shape.vocabulary


def add_gradients(
    network: Network,
    optimiser: Optimiser,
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
    embedding, head = network.embedding, network.head
    embedded = (
        inputs if embedding is None else optimiser.look_up(embedding, inputs).requires_grad_(embedding.requires_grad)
    )
    with torch.autocast("cuda" if inputs.is_cuda else "cpu", torch.bfloat16, dtype == torch.bfloat16, False):
        hidden = network.body(embedded).to(dtype).reshape(*targets.shape, -1)

    if head is None:
        total = torch.nn.functional.cross_entropy(hidden[0].float(), targets[0], reduction="sum")
        (total * scale).backward()
    else:
        with torch.no_grad():
            if classes is None or stands_for is None:
                for_head = None if head.grad is None else head.grad[None]
                total, gradient = softmax_gradients(hidden, head[None], None, targets, scale, for_head)
            else:
                for_rows = optimiser.gradient(head)
                total, gradient = sampled_gradients(hidden, head, targets, classes, stands_for, scale, for_rows)
        hidden.backward(gradient)
    loss.add_(total.detach(), alpha=scale)
    if embedding is not None and (for_rows := optimiser.gradient(embedding)) is not None:
        assert embedded.grad is not None
        for_rows.index_add_(0, inputs.flatten(), embedded.grad.flatten(0, 1))


@cache
def compiled_body(backend: str | Callable[..., Callable[..., Tensor]] = "inductor") -> Callable[..., Tensor]:
    """Norms, RoPE and the gate fuse, which saves trips to memory. One compilation serves all proxies of a shape."""
    return torch.compile(Llama.forward, dynamic=False, backend=backend)
