"""The output layer and its loss, in tiles, so that positions × vocabulary logits are never held."""

import math

import torch
from torch import Tensor

# (rows, columns) of a tile of logits. On a CPU it stays in the core's own cache; on a GPU it fills the card.
_SCORING_TILE = {"cpu": (512, 512), "cuda": (4096, 65_536)}
_TRAINING_TILE_ROWS = {"cpu": 256, "cuda": 8192}


def exact_losses(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    """Cross-entropy in nats at each of `hidden`'s rows, over the whole vocabulary."""
    # Centred logits have mean 0, so their exponentials sum to at least 1 without a pass to find the maximum.
    # They are in bits because exp2 runs at twice the speed of exp.
    hidden, weight = hidden.float(), weight.float()
    centred = (weight - weight.mean(0)).mul_(math.log2(math.e))
    bias = weight.new_zeros(len(weight)) if bias is None else bias.float() - bias.float().mean()
    rows, columns = _SCORING_TILE[hidden.device.type]
    tiles = [(tile.T, scale) for tile, scale in zip(centred.split(columns), bias.exp().split(columns), strict=True)]
    losses = hidden.new_empty(len(hidden))
    for block, wanted, out in zip(hidden.split(rows), targets.split(rows), losses.split(rows), strict=True):
        total = block.new_zeros(len(block))
        for tile, scale in tiles:
            total.addmv_(torch.mm(block, tile).exp2_(), scale)
        out[:] = total.log_() - (block * centred[wanted]).sum(1) * math.log(2) - bias[wanted]
    for overflowed in torch.nonzero(~losses.isfinite()).flatten().split(256):
        logits = hidden[overflowed] @ centred.T * math.log(2) + bias
        losses[overflowed] = torch.nn.functional.cross_entropy(logits, targets[overflowed], reduction="none")
    return losses


def softmax_gradients(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, scale: float, weight_gradient: Tensor
) -> tuple[Tensor, Tensor]:
    """Summed cross-entropy over the classes in `weight`, and the gradient of `scale` × that for `hidden`.

    The gradient for `weight` is added to `weight_gradient`. Both come from the tile that gave the loss,
    so no logits are kept for a backward pass.
    """
    weight = weight.type_as(hidden)
    loss, hidden_gradient = weight_gradient.new_zeros(()), torch.empty_like(hidden)
    rows = _TRAINING_TILE_ROWS[hidden.device.type]
    buffer = hidden.new_empty(min(rows, len(hidden)), len(weight))
    for block, wanted, out in zip(hidden.split(rows), targets.split(rows), hidden_gradient.split(rows), strict=True):
        errors = torch.mm(block, weight.T, out=buffer[: len(block)])
        if bias is not None:
            errors += bias
        torch.softmax(errors, dim=1, out=errors)
        right = errors.gather(1, wanted[:, None])
        loss -= right.float().clamp_min(1e-30).log().sum()
        errors.scatter_(1, wanted[:, None], right - 1)
        torch.mm(errors, weight, out=out)
        if errors.dtype == weight_gradient.dtype:
            weight_gradient.addmm_(errors.T, block, alpha=scale)
        else:  # bf16 products, summed in fp32
            weight_gradient.add_(errors.T @ block, alpha=scale)
    return loss, hidden_gradient.mul_(scale)


def sampled_gradients(
    hidden: Tensor,
    weight: Tensor,
    classes: Tensor,
    chances: Tensor,
    targets: Tensor,
    scale: float,
    weight_gradient: Tensor,
) -> tuple[Tensor, Tensor]:
    """An estimate of `softmax_gradients` from `classes`, the last of which were drawn with these `chances`.

    A drawn class stands for 1 / chance classes, so the softmax's denominator is unbiased.
    """
    sure = len(classes) - len(chances)
    rows, offsets = weight.index_select(0, classes), torch.cat([chances.new_zeros(sure), -chances.log()])
    partial = torch.zeros_like(rows)
    loss, hidden_gradient = softmax_gradients(hidden, rows, offsets, targets, scale, partial)

    # Adam moves a row far more for a small steady gradient than for a rare large one. So the drawn classes' total is
    # spread over all that they stand for, and each drawn row keeps only its difference from that: the mean is unmoved.
    total = partial[sure:].sum(0)
    shares = (weight @ hidden.float().mean(0)).index_fill_(0, classes[:sure], -1e30).softmax(0)
    partial[sure:].addr_(shares[classes[sure:]] / chances, total, alpha=-1)
    weight_gradient.addmm_(shares[:, None], total[None]).index_add_(0, classes, partial)
    return loss, hidden_gradient
