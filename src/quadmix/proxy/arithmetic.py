"""Matrix products and attention, each by the fastest route on its device.

PyTorch's fp32 products and its CPU attention call MKL, which leaves AVX-512 unused on AMD's processors. oneDNN, which
serves bf16 products, uses it on all.
"""

import ctypes
import platform
from functools import cache
from typing import Any

import torch
from llvmlite.binding import get_host_cpu_features
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import linear, pad, scaled_dot_product_attention

_WIDE_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_WORTH_A_KERNEL = 2**26  # multiplications; oneDNN generates a kernel for each new shape, which takes a millisecond
_ROW_STEP = 64  # it also keeps them, at about 1 MB each, so row counts are rounded up to give few shapes
_QUERY_BLOCK = 256


def training_dtype(device: str) -> torch.dtype:
    """bf16 where the hardware has instructions for it. Emulated, it is slower than fp32."""
    if device == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = _WIDE_ONEDNN and get_host_cpu_features().get("avx512bf16", False)
    return torch.bfloat16 if native else torch.float32


def suits_kernels(tensor: Tensor, takes_bf16: bool = False) -> bool:
    """The Numba kernels use one core, as a worker does. With several threads, PyTorch's own are faster."""
    known = tensor.dtype == torch.float32 or (takes_bf16 and tensor.dtype == torch.bfloat16)
    return tensor.is_cpu and known and torch.get_num_threads() == 1


def as_array(tensor: Tensor) -> NDArray[Any]:
    """The same memory, for a kernel. NumPy has no bf16, so that is held as uint16."""
    return (tensor.detach().view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor.detach()).numpy()


def as_tensor(array: NDArray[Any]) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.uint16 else tensor


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system. Faulting them in again costs a fifth of a training step."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-1, 2**30)  # M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX


def product(rows: Tensor, weight: Tensor, recurs: bool = False) -> Tensor:
    """`rows` [..., inputs] by `weight` [outputs, inputs]. `recurs` says that many products will have this shape."""
    possible = _WIDE_ONEDNN and rows.is_cpu and not torch.is_grad_enabled()  # this route has no gradient
    if possible and (recurs or rows.numel() * len(weight) >= _WORTH_A_KERNEL) and _onednn_works():
        flat = rows.flatten(0, -2)
        padded = pad(flat, (0, 0, 0, spare)) if (spare := -len(flat) % _ROW_STEP) else flat
        return _onednn_product(padded, weight)[: len(flat)].unflatten(0, rows.shape[:-1])
    return linear(rows, weight)


def _onednn_product(rows: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")


@cache
def _onednn_works() -> bool:
    """The operator is private to PyTorch, so it is tried first. No public one reaches oneDNN in fp32 as cheaply."""
    rows = torch.arange(6.0).view(2, 3)
    try:
        with torch.autocast("cpu", enabled=False):
            return torch.equal(_onednn_product(rows, rows + 1), linear(rows, rows + 1))
    except (AttributeError, RuntimeError, TypeError):
        return False


def attend(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None = None) -> Tensor:
    """All are [batch, positions, heads, head width]. Causal, unless `visible` [batch, queries, keys] is given."""
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))
    if visible is not None:
        return scaled_dot_product_attention(query, key, value, visible.unsqueeze(1)).transpose(1, 2)
    if query.is_cpu and query.dtype == torch.bfloat16:
        return _causal_blocks(query, key, value).transpose(1, 2)
    return scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2)


def _causal_blocks(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Each block of queries skips the keys that follow it. Its weights are kept, which is faster than redoing them."""
    query, key, value = (part.contiguous() for part in (query * query.shape[-1] ** -0.5, key, value))
    future = query.new_full((_QUERY_BLOCK, _QUERY_BLOCK), -torch.inf).triu_(1)
    attended, stop = [], 0
    for block in query.split(_QUERY_BLOCK, dim=2):
        size = block.shape[2]
        stop += size
        scores = block @ key[:, :, :stop].mT
        scores.detach()[..., -size:] += future[:size, :size]  # a constant, so autograd need not see it
        attended.append(scores.softmax(-1) @ value[:, :, :stop])
    return torch.cat(attended, dim=2)
