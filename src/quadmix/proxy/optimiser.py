"""AdamW with clipping, and the schedule of its learning rate."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from quadmix.config.presets import Training
from quadmix.proxy.tables import BETA1, BETA2, EPSILON, Table

_ADAMW: dict[str, Any] = {"beta1": BETA1, "beta2": BETA2, "eps": EPSILON, "amsgrad": False, "maximize": False}


def learning_rate(training: Training, step: int, steps: int) -> float:
    """Linear warm-up, then a constant, or a straight line to zero, which averages out the last batches' noise."""
    warm_up = max(1, math.ceil(training.warm_up * steps))
    decayed = (steps - step) / (steps - warm_up + 1) if training.decay else 1.0
    return training.learning_rate * min((step + 1) / warm_up, decayed)


class Optimiser:
    """PyTorch's fused kernel without its `Optimizer`, whose import of the compiler takes over a second."""

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        state: dict[str, Tensor],
        tables: Sequence[Tensor | None],
        head: Tensor | None,
    ) -> None:
        """`state` has the moments and step counts by name. What it lacks starts at zero; all is updated in place.

        Each weight that is among `tables` becomes a `Table`. A step reads every row of the `head`.
        """
        self._tables: dict[Tensor, Table] = {}
        self._dense: tuple[list[Tensor], ...] = [], [], [], [], []  # weights, gradients, means, squares and steps
        for name, weight in weights.items():
            shapes = {f"{name}.mean": weight.shape, f"{name}.square": weight.shape, f"{name}.step": torch.Size()}
            for key, shape in shapes.items():
                state[key] = state[key].to(weight.device) if key in state else weight.new_zeros(shape)
            mean, square, step = (state[key] for key in shapes)
            if any(weight is table for table in tables):
                self._tables[weight] = Table(weight, mean, square, step, lazy=weight is not head)
                continue
            weight.grad = torch.zeros_like(weight)
            for column, tensor in zip(self._dense, (weight, weight.grad, mean, square, step), strict=True):
                column.append(tensor)

    def look_up(self, embedding: Tensor, tokens: Tensor) -> Tensor:
        """The tokens' rows as they stand after all steps so far, outside autograd."""
        if embedding in self._tables:
            self._tables[embedding].catch_up(tokens)
        return torch.nn.functional.embedding(tokens, embedding.detach())

    def gradient(self, weight: Tensor) -> Tensor | Table | None:
        """What to add the weight's gradient to. None if it is frozen."""
        return self._tables.get(weight, weight.grad)

    @torch.no_grad()
    def step(self, learning_rate: float, weight_decay: float) -> None:
        """Apply the gradients, clipped to norm 1, and clear them in place."""
        weights, gradients, means, squares, steps = self._dense
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
        if self._tables:
            norm = (norm.square() + sum(table.squared_norm() for table in self._tables.values())).sqrt()
        divisor = norm.clamp_min(1)
        for table in self._tables.values():
            table.step(learning_rate, weight_decay, float(divisor))
        if weights:
            settings: dict[str, Any] = _ADAMW | {
                "lr": learning_rate,
                "weight_decay": weight_decay,
                "grad_scale": divisor,
            }
            adamw(weights, gradients, means, squares, [], steps, fused=True, **settings)
            torch._foreach_zero_(gradients)

    def finish(self) -> None:
        """Bring every row up to date, and free the gradients."""
        for weight, table in self._tables.items():
            table.catch_up(torch.arange(len(weight)))
        for weight in self._dense[0]:
            weight.grad = None
