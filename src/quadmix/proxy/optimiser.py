"""AdamW with clipping, and its schedule."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

_WARM_UP = 0.04
_SETTINGS: dict[str, Any] = {"beta1": 0.9, "beta2": 0.95, "weight_decay": 0.1, "eps": 1e-8}
_SETTINGS |= {"amsgrad": False, "maximize": False}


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
        adamw(*state, [], self._steps, fused=True, grad_scale=divisor, lr=learning_rate, **_SETTINGS)
        torch._foreach_zero_(self._gradients)
