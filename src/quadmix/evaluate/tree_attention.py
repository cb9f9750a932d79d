"""Attention within prefix trees that lie end to end. A node sees itself and its ancestors."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from quadmix.evaluate import kernels
from quadmix.proxy.arithmetic import suits_kernels
from quadmix.proxy.simd import STEP

_QUERY_BLOCK = {"cpu": 64, "cuda": 1024}


class _Block(NamedTuple):
    queries: slice | Tensor
    keys: slice
    mask: Tensor  # [query heads per key head × queries, keys], 0 or −∞


@dataclass
class TreeAttention:
    asking: NDArray[np.int64]  # the nodes whose output is wanted, ascending; the others get zeros
    roots: NDArray[np.int64]  # `roots` and `end` are as in `Forest`
    end: NDArray[np.int64]
    blocks: list[_Block] = field(default_factory=list)  # made in the first layer, and kept for the others

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """From [heads, nodes, head width] to [nodes, heads, head width]. Several query heads may share a key head."""
        heads, nodes, width = query.shape
        attended = query.new_zeros(nodes, heads, width)
        if suits_kernels(query) and width % STEP == 0:
            parts = query.transpose(0, 1), *(pad(part, (0, 0, 0, STEP)) for part in (key, value))
            q, k, v = (part.contiguous().numpy() for part in parts)
            kernels.attend_trees(q, k, v, scale, self.asking, self.end, attended.numpy())
            return attended
        self.blocks = self.blocks or self._blocks(heads // len(key), query)
        key, value = key.contiguous()[None], value.contiguous()[None]
        for queries, keys, mask in self.blocks:
            grouped = query[:, queries].reshape(1, key.shape[1], -1, width)
            found = scaled_dot_product_attention(grouped, key[:, :, keys], value[:, :, keys], mask, scale=scale)
            attended[queries] = found.reshape(heads, -1, width).transpose(0, 1)
        return attended

    def _blocks(self, group: int, like: Tensor) -> list[_Block]:
        """A long tree is cut into blocks of queries, and short trees share one. A block skips the keys outside it."""
        asking, roots, size, bounds = self.asking, self.roots, _QUERY_BLOCK[like.device.type], [0]
        for tree, (start, stop) in enumerate(pairwise(np.searchsorted(asking, roots).tolist())):
            if start > bounds[-1] and roots[tree + 1] - asking[bounds[-1]] > size:
                bounds.append(start)
            bounds += range(start + size, stop, size)

        def as_mask(visible: Tensor) -> Tensor:
            return torch.where(visible, 0.0, -torch.inf).to(like.dtype).repeat(group, 1)

        wanted, end = (torch.from_numpy(array).to(like.device) for array in (asking, self.end))
        node, longest = torch.arange(len(end), device=like.device), int(np.diff(roots).max())
        # Until a tree branches, its full blocks all take their mask from the right side of this one.
        causal = as_mask(node[:longest] <= node[max(longest - size, 0) : longest, None])
        blocks = []
        for start, stop in pairwise([*bounds, len(asking)]):
            low, high = int(asking[start]), int(asking[stop - 1]) + 1
            keys = slice(int(roots[np.searchsorted(roots, low, "right") - 1]), high)
            queries = slice(low, high) if high - low == stop - start else wanted[start:stop]
            if high - low == stop - start == size and self.end[keys].min() >= high:
                mask = causal[:, keys.start - keys.stop :]
                mask = mask if like.is_cpu else mask.contiguous()  # CUDA's kernel needs an aligned start
            else:
                mask = as_mask((node[keys] <= node[queries, None]) & (node[queries, None] < end[keys]))
            blocks.append(_Block(queries, keys, mask))
        return blocks
