"""AdamW with clipping, and the schedule of its learning rate."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from quadmix.config.presets import Training

_ADAMW: dict[str, Any] = {"beta1": 0.9, "beta2": 0.95, "weight_decay": 0.1, "eps": 1e-8}
_ADAMW |= {"amsgrad": False, "maximize": False}


def learning_rate(training: Training, step: int, steps: int) -> float:
    """Linear warm-up, then a constant, or a straight line to zero, which averages out the last batches' noise."""
    warm_up = max(1, math.ceil(training.warm_up * steps))
    decayed = (steps - step) / (steps - warm_up + 1) if training.decay else 1.0
    return training.learning_rate * min((step + 1) / warm_up, decayed)


class Optimiser:
    """PyTorch's fused kernel without its `Optimizer`, whose import of the compiler takes over a second."""

    def __init__(self, parameters: Mapping[str, Tensor], state: dict[str, Tensor]) -> None:
        """`state` has the moments and step counts by name. What it lacks starts at zero; all is updated in place."""
        self._parameters = list(parameters.values())
        for name, parameter in parameters.items():
            parameter.grad = torch.zeros_like(parameter)
            for kind, shape in (("mean", parameter.shape), ("square", parameter.shape), ("step", ())):
                key = f"{name}.{kind}"
                state[key] = state[key].to(parameter.device) if key in state else parameter.new_zeros(shape)
        self._gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        self._means, self._squares, self._steps = (
            [state[f"{name}.{kind}"] for name in parameters] for kind in ("mean", "square", "step")
        )

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        """Apply the gradients, clipped to norm 1, and clear them in place."""
        divisor = torch.nn.utils.get_total_norm(self._gradients, foreach=True).clamp_min(1)
        state = (self._parameters, self._gradients, self._means, self._squares)
        adamw(*state, [], self._steps, fused=True, grad_scale=divisor, lr=learning_rate, **_ADAMW)
        torch._foreach_zero_(self._gradients)
