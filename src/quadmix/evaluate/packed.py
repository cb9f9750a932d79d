"""A Hugging Face model's forward pass on prefix trees that are packed end to end, without padding.

The model's own code still runs. It is given an attention function that skips the keys which a block of queries cannot
see, and its last layer does per-position work only at the positions whose output is read.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from quadmix.base.extras import import_transformers
from quadmix.evaluate.layers import faster_forward
from quadmix.evaluate.prefixes import Forest
from quadmix.evaluate.tree_attention import TreeAttention

# These take positions as given and leave all of attention to a function, so that documents can share a prefix.
ARCHITECTURES = frozenset({"gpt2", "gpt_neox", "llama", "mistral", "olmo", "olmo2", "qwen2", "qwen3"})
_ATTENTION = "quadmix_trees"
# The parts of a layer whose output at a position reaches no other position.
_PER_POSITION = ("mlp", "self_attn.q_proj", "self_attn.o_proj", "attn.c_proj", "attention.dense")


def can_pack(model: Any, longest: int) -> bool:
    """Whether the model's attention over documents of up to `longest` tokens is plainly causal."""
    window = getattr(model.config, "sliding_window", None)
    rope = (getattr(model.config, "rope_parameters", None) or {}).get("rope_type")
    known = model.config.model_type in ARCHITECTURES
    return known and longest <= (window or longest) and rope not in ("dynamic", "longrope")


class PackedPass:
    """Within `with`, the model takes `inputs` and no others."""

    def __init__(self, model: Any) -> None:
        self.model, self.device = model, model.device
        self.last = (model.base_model.h if model.config.model_type == "gpt2" else model.base_model.layers)[-1]
        self.read = torch.empty(0)  # the nodes of the current batch whose output is read
        self.replaced: list[nn.Module] = []

    def __enter__(self) -> "PackedPass":
        import_transformers().AttentionInterface.register(_ATTENTION, _attend)
        self.usual_attention = self.model.config._attn_implementation
        self.model.set_attn_implementation(_ATTENTION)
        faster = {module: forward for module in self.model.base_model.modules() if (forward := faster_forward(module))}
        for name, module in self.last.named_modules():
            if name in _PER_POSITION:
                faster[module] = partial(self._where_read, faster.get(module, module.forward))
        for module, forward in faster.items():
            module.forward = forward
        self.replaced = list(faster)
        return self

    def __exit__(self, *_: object) -> None:
        self.model.set_attn_implementation(self.usual_attention)
        for module in self.replaced:
            del module.forward

    def inputs(self, forest: Forest, first: int, stop: int, read: NDArray[np.int64]) -> dict[str, Any]:
        """The model's arguments for the trees from `first` to `stop`. `read` counts from their first node."""
        roots = forest.roots[first : stop + 1] - forest.roots[first]
        nodes = slice(forest.roots[first], forest.roots[stop])
        end, read = forest.end[nodes] - nodes.start, np.unique(read)
        self.read = self._tensor(read)
        every, last = TreeAttention(np.arange(len(end)), roots, end), TreeAttention(read, roots, end)
        return {
            "input_ids": self._tensor(forest.token[None, nodes]),
            "position_ids": self._tensor(forest.depth[None, nodes]),
            "attention_of": lambda module: last if module in self.last.children() else every,
        }

    def _tensor(self, array: NDArray[np.int64]) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def _where_read(self, forward: Callable[[Tensor], Tensor], stream: Tensor) -> Tensor:
        found = forward(stream[:, self.read])
        return found.new_zeros(*stream.shape[:2], found.shape[2]).index_copy_(1, self.read, found)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    scaling: float,
    attention_of: Callable[[nn.Module], TreeAttention],
    **_: object,
) -> tuple[Tensor, None]:
    return attention_of(module)(query[0], key[0], value[0], scaling)[None], None
