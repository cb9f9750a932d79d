"""The output layer and its loss, in tiles, so that positions × vocabulary logits are never held."""

import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad

from quadmix.proxy.arithmetic import as_array, product, suits_kernels
from quadmix.proxy.kernels import add_powers, softmax_errors
from quadmix.proxy.simd import LANES, STEP
from quadmix.proxy.tables import Table

# (rows, columns) of a tile of logits. On a CPU it stays in the core's own cache; on a GPU it fills the card.
_SCORING_TILE = {"cpu": (512, 512), "cuda": (4096, 65_536)}
_TRAINING_TILE = {"cpu": (1024, 2048), "cuda": (4096, 65_536)}  # its columns divide only the weights' gradient
_DENSE_ROWS = {"cpu": 256, "cuda": 2048}  # of whole logits at once; for so few, centring the weights would not pay
_LARGEST_TOTAL = 2.0**126  # past this, a power may have overflowed
_GATHERED_ROWS = 16_384  # hidden states, before each pass over the vocabulary
# Not cuDNN, which PyTorch prefers on some cards: it plans each new shape, and batches come in hundreds of shapes.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class TokenScores(NamedTuple):
    """One entry per scored token, in the set's order."""

    losses: NDArray[np.float32]  # nats
    likeliest: NDArray[np.bool_] | None  # whether the model's first choice was the token; None unless asked for


def score_outputs(
    outputs: Iterable[tuple[NDArray[np.int64], Tensor]],
    head: tuple[Tensor, Tensor | None] | None,
    targets: Tensor,
    greedy: bool,
    advance: Callable[[float], None] | None,
) -> TokenScores:
    """`outputs` gives indices into `targets`, each with a hidden state, or with logits if there is no `head`."""
    losses, likeliest = np.empty(len(targets), np.float32), np.empty(len(targets), bool)
    waiting: list[tuple[NDArray[np.int64], Tensor]] = []

    def flush() -> None:
        places, states = np.concatenate([part[0] for part in waiting]), torch.cat([part[1] for part in waiting])
        waiting.clear()
        rows = _DENSE_ROWS[states.device.type]
        if head and not greedy and len(places) > rows:
            losses[places] = exact_losses(states, *head, targets[places]).cpu().numpy()
            return
        weight, bias = (head[0].float(), head[1]) if head else (None, None)
        for start in range(0, len(places), rows):
            block, logits = places[start : start + rows], states[start : start + rows].float()
            logits = logits if weight is None else product(logits, weight)
            logits = logits if bias is None else logits.add_(bias)
            losses[block] = torch.nn.functional.cross_entropy(logits, targets[block], reduction="none").cpu().numpy()
            if greedy:
                likeliest[block] = (logits.argmax(1) == targets[block]).cpu().numpy()

    with sdpa_kernel(_ATTENTION) if targets.is_cuda else nullcontext():
        for part in outputs:
            waiting.append(part)
            if not head or sum(len(places) for places, _ in waiting) >= _GATHERED_ROWS:
                flush()
            if advance:
                advance(len(part[0]))
    if waiting:
        flush()
    return TokenScores(losses, likeliest if greedy else None)


def exact_losses(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    """Cross-entropy in nats at each of `hidden`'s rows, over the whole vocabulary."""
    # Centred logits have mean 0, so their exponentials sum to at least 1 without a pass to find the maximum.
    hidden, mean = hidden.float(), weight.mean(0, dtype=torch.float32)
    bias = mean.new_zeros(len(weight)) if bias is None else bias.float() - bias.float().mean()
    # One tile at a time, as each thread would hold a copy of the head. In bits, as exp2 has twice the speed of exp.
    columns, to_bits = _SCORING_TILE[hidden.device.type][1], math.log2(math.e)
    parts = zip(weight.split(columns), (bias * to_bits).split(columns), strict=True)
    tiles = (((part - mean).mul_(to_bits), offsets) for part, offsets in parts)
    totals = (_fused_totals if suits_kernels(hidden) else _totals)(hidden, tiles)
    losses = totals.log() - (weight[targets] - mean).mul_(hidden).sum(1) - bias[targets]
    if len(rest := torch.nonzero(~(totals < _LARGEST_TOTAL)).flatten()):
        centred = weight - mean
        for overflowed in rest.split(256):
            logits = hidden[overflowed] @ centred.T + bias
            losses[overflowed] = torch.nn.functional.cross_entropy(logits, targets[overflowed], reduction="none")
    return losses


def _totals(hidden: Tensor, tiles: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    """Each row's sum of 2^logit, over tiles of the head's weights and biases."""
    totals, rows = hidden.new_zeros(len(hidden)), _SCORING_TILE[hidden.device.type][0]
    blocks = list(zip(hidden.split(rows), totals.split(rows), strict=True))
    for weight, bias in tiles:
        scale = bias.exp2()
        for block, total in blocks:
            total.addmv_(product(block, weight, recurs=True).exp2_(), scale)
    return totals


def _fused_totals(hidden: Tensor, tiles: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    """The same on one CPU core, where the logits can stay in registers."""
    across = pad(hidden.detach(), (0, 0, 0, -len(hidden) % LANES)).unflatten(0, (-1, LANES)).mT.contiguous().numpy()
    totals = np.zeros(len(across) * LANES, np.float32)
    for weight, bias in tiles:
        spare = -len(bias) % STEP
        weight, bias = pad(weight.detach(), (0, 0, 0, spare)), pad(bias.detach(), (0, spare), value=-math.inf)
        add_powers(totals, across, weight.contiguous().numpy(), bias.numpy())
    return torch.from_numpy(totals[: len(hidden)])


def softmax_gradients(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, scale: float, weight_gradient: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Summed cross-entropy, and the gradient of `scale` × that for `hidden` [groups, rows, width].

    Each group has classes of its own in `weight` [groups, classes, width], whose gradient is added to
    `weight_gradient`, unless they are frozen. Both gradients come from the tile that gave the loss, so no logits are
    kept for a backward pass.
    """
    weight, bias = weight.type_as(hidden), None if bias is None else bias.type_as(hidden)
    loss, hidden_gradients = hidden.new_zeros((), dtype=torch.float32), []
    rows, classes = _TRAINING_TILE["cpu" if hidden.is_cpu else "cuda"]
    rows *= 4 // hidden.element_size()  # the same bytes in bf16
    buffer = hidden.new_empty(len(hidden), min(rows, hidden.shape[1]), weight.shape[1])
    for block, wanted in zip(hidden.split(rows, 1), targets.split(rows, 1), strict=True):
        errors = torch.bmm(block, weight.mT, out=buffer[:, : block.shape[1]])
        loss += _errors_in_place(errors, bias, wanted)
        hidden_gradients.append(errors @ weight)
        if weight_gradient is None:
            continue
        if errors.dtype == weight_gradient.dtype:
            weight_gradient.baddbmm_(errors.mT, block, alpha=scale)
        else:  # bf16 products, summed in fp32; as a batch of one, `errors` would be copied
            for part, total in zip(errors.split(classes, 2), weight_gradient.split(classes, 1), strict=True):
                total.add_(part.squeeze(0).mT @ block.squeeze(0), alpha=scale)
    return loss, torch.cat(hidden_gradients, 1).mul_(scale)


def _errors_in_place(logits: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor | float:
    """The summed cross-entropy. `logits` [groups, rows, classes] become its gradient."""
    groups, rows, classes = logits.shape
    if suits_kernels(logits, takes_bf16=True) and classes % LANES == 0:
        bias = logits.new_zeros(groups, classes) if bias is None else bias
        return sum(map(softmax_errors, as_array(logits), as_array(bias), targets.numpy()))
    if bias is not None:
        logits += bias[:, None]
    torch.softmax(logits, dim=2, out=logits)
    right = logits.gather(2, targets[..., None])[..., 0]
    # Not `scatter_`, which copies a bf16 tile to fp32 and back.
    group, row = (torch.arange(size, device=logits.device) for size in (groups, rows))
    logits[group[:, None], row, targets] = right - 1
    return -right.float().clamp_min(1e-30).log().sum()


def sampled_gradients(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    classes: Tensor,
    stands_for: Tensor,
    scale: float,
    weight_gradient: Tensor | Table | None,
) -> tuple[Tensor, Tensor]:
    """An estimate of `softmax_gradients` over all of `weight` [vocabulary, width], from each group's `classes`.

    A class counts in the softmax's denominator as often as it `stands_for`, which makes the denominator unbiased.
    """
    rows = torch.nn.functional.embedding(classes, weight)
    if weight_gradient is None:
        return softmax_gradients(hidden, rows, stands_for.log(), targets, scale, None)
    partial = torch.zeros_like(rows)
    loss, hidden_gradient = softmax_gradients(hidden, rows, stands_for.log(), targets, scale, partial)

    # Adam moves a row far more for a small steady gradient than for a rare large one. So the drawn classes' total is
    # spread over all that they stand for, and each drawn row keeps only its difference from that: the mean is unmoved.
    drawn = (stands_for > 1).float()
    totals = drawn[:, None] @ partial  # [groups, 1, width]
    shares = (hidden.float().mean(1) @ weight.T).scatter_add_(1, classes, (drawn - 1) * 1e30).softmax(1)
    partial.addcmul_((shares.gather(1, classes) * stands_for * drawn)[..., None], totals, value=-1)
    weight_gradient.addmm_(shares.T, totals[:, 0])
    weight_gradient.index_add_(0, classes.flatten(), partial.flatten(0, 1))
    return loss, hidden_gradient
