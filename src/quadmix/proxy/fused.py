"""The Llama's forward pass for training on one CPU core: PyTorch's matmuls, and Numba kernels for all between them."""

from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from quadmix.config.presets import Shape
from quadmix.proxy import attention, kernels
from quadmix.proxy.arithmetic import as_array, as_tensor, suits_kernels
from quadmix.proxy.model import Block, Llama
from quadmix.proxy.simd import LANES


def suits_fused(shape: Shape, embedded: Tensor) -> bool:
    return suits_kernels(embedded) and shape.context % LANES == shape.width // shape.heads % LANES == 0


def fused_forward(model: Llama, residual: Tensor, rope: Tensor) -> Tensor:
    """`Llama.forward`, up to rounding. Under autocast the products are in bf16, and all sums still in fp32."""
    rows, context, width = residual.shape
    residual = residual.view(-1, width)
    for block in cast(Iterable[Block], model.blocks):
        projected = linear(_norm(residual, block.attention_norm), torch.cat([block.query, block.key, block.value]))
        attended = _Attention.apply(projected.view(rows, context, 3, block.heads, -1), rope.flatten(1))
        residual = residual + linear(attended.view(-1, width), block.out)
        normed = _norm(residual, block.mlp_norm)
        gated = _Gated.apply(linear(normed, block.gate), linear(normed, block.up))
        residual = residual + linear(gated, block.down)
    return _norm(residual, model.norm).view(rows, context, width)


def _norm(rows: Tensor, norm: nn.RMSNorm) -> Tensor:
    return _Norm.apply(rows, norm.weight, norm.eps)


def _arrays(*tensors: Tensor) -> list[Any]:
    return [as_array(tensor.contiguous()) for tensor in tensors]


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        context.save_for_backward(rows, weight)
        context.epsilon = epsilon
        matrix, scales = _arrays(rows, weight)
        return torch.from_numpy(kernels.rms_norm(matrix, scales, epsilon))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        upstream, matrix, scales = _arrays(gradient, *context.saved_tensors)
        found = kernels.rms_norm_backward(upstream, matrix, scales, context.epsilon)
        return *map(torch.from_numpy, found), None


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gate: Tensor, up: Tensor) -> Tensor:
        context.save_for_backward(gate, up)
        return as_tensor(kernels.gated(*_arrays(gate, up)))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(as_tensor, kernels.gated_backward(*_arrays(gradient, *context.saved_tensors))))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, projected: Tensor, rope: Tensor) -> Tensor:
        singles, turns = _arrays(projected.float(), rope)
        saved = list(map(as_tensor, attention.attend(singles, turns, projected.dtype == torch.bfloat16)))
        context.save_for_backward(rope, *saved)
        return saved[0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return torch.from_numpy(attention.attend_backward(*_arrays(gradient, *context.saved_tensors))), None
