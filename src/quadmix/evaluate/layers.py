"""Faster forward functions for some modules of Hugging Face models. They give the same values, up to rounding."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu

from quadmix.evaluate import kernels
from quadmix.proxy.arithmetic import product, suits_kernels
from quadmix.proxy.kernels import gated, rms_norm
from quadmix.proxy.simd import LANES

_LLAMAS = ("Llama", "Mistral", "Qwen2", "Qwen3")  # whose norms, MLPs and attention are the same code


def faster_forward(module: Any) -> Callable[..., Any] | None:
    kind = type(module).__name__
    if kind == "NewGELUActivation":
        return _gelu
    weight = next(module.parameters(), None)
    if weight is None or not weight.is_cpu or weight.dtype != torch.float32:
        return None
    if kind in ("Linear", "Conv1D"):
        return partial(_linear, weight.T if kind == "Conv1D" else weight, module.bias)
    if not suits_kernels(weight):
        return None
    if kind.removesuffix("MLP") in _LLAMAS and module.config.hidden_act == "silu" and len(weight) >= LANES:
        return partial(_gated_mlp, module)
    if kind.removesuffix("Attention") in _LLAMAS:
        return partial(_attention, module)
    return partial(_rms_norm, module) if kind.removesuffix("RMSNorm") in _LLAMAS else None


def _linear(weight: Tensor, bias: Tensor | None, rows: Tensor) -> Tensor:
    return product(rows, weight) if bias is None else product(rows, weight).add_(bias)


def _gated_mlp(module: Any, rows: Tensor) -> Tensor:
    gate, up = module.gate_proj(rows).contiguous(), module.up_proj(rows).contiguous()
    return module.down_proj(torch.from_numpy(gated(gate.numpy(), up.numpy())))


def _attention(
    module: Any, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], attention_of: Any, **_: object
) -> tuple[Tensor, None]:
    """For one row of packed trees. `attention_of` comes from `PackedPass.inputs`."""
    projections = module.q_proj, module.k_proj, module.v_proj
    query, key, value = (project(hidden_states)[0].unflatten(1, (-1, module.head_dim)) for project in projections)
    if hasattr(module, "q_norm"):
        query, key = module.q_norm(query), module.k_norm(key)
    for part in (query, key):
        kernels.rotate(part.numpy(), *(turns[0].contiguous().numpy() for turns in position_embeddings))
    attended = attention_of(module)(*(part.transpose(0, 1) for part in (query, key, value)), module.scaling)
    return module.o_proj(attended.flatten(1)[None]), None


def _rms_norm(module: Any, rows: Tensor) -> Tensor:
    matrix, weight = rows.flatten(0, -2).contiguous().numpy(), module.weight.detach().numpy()
    return torch.from_numpy(rms_norm(matrix, weight, module.variance_epsilon)).view(rows.shape)


def _gelu(x: Tensor) -> Tensor:
    """GPT-2's GELU, in place. PyTorch's tanh is slow on a CPU, and (1 + tanh u) / 2 is 1 / (1 + exp(−2u))."""
    if not (x.is_cpu and x.dtype == torch.float32):
        return gelu(x, approximate="tanh")
    slope = -2 * math.sqrt(2 / math.pi) * math.log2(math.e)
    return x.div_(torch.addcmul(x.new_tensor(slope), x, x, value=0.044715 * slope).mul_(x).exp2_().add_(1))
