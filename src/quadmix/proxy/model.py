"""The proxy: a Llama, in pieces that the trainer and the scorer put together in their own ways."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention, silu

from quadmix.proxy.presets import Shape

_INITIAL_DEVIATION = 0.02


def rotate(heads: Tensor, turns: Tensor) -> Tensor:
    """RoPE as one complex product. `heads` is [..., heads, head width], with each rotated pair side by side."""
    pairs = torch.view_as_complex(heads.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns.unsqueeze(-2)).flatten(-2).type_as(heads)


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.heads = shape.heads
        self.attention_norm = nn.RMSNorm(shape.width, shape.norm_epsilon)
        self.query = nn.Parameter(torch.empty(shape.width, shape.width))
        self.key = nn.Parameter(torch.empty(shape.width, shape.width))
        self.value = nn.Parameter(torch.empty(shape.width, shape.width))
        self.out = nn.Parameter(torch.empty(shape.width, shape.width))
        self.mlp_norm = nn.RMSNorm(shape.width, shape.norm_epsilon)
        self.gate = nn.Parameter(torch.empty(shape.mlp_width, shape.width))
        self.up = nn.Parameter(torch.empty(shape.mlp_width, shape.width))
        self.down = nn.Parameter(torch.empty(shape.width, shape.mlp_width))

    def project(self, normed: Tensor, weight: Tensor) -> Tensor:
        """[..., width] to [..., heads, head width]."""
        return linear(normed, weight).unflatten(-1, (self.heads, -1))

    def finish(self, stream: Tensor, attended: Tensor) -> Tensor:
        """All that follows attention. It works on each position alone."""
        stream = stream + linear(attended.flatten(-2), self.out)
        normed = self.mlp_norm(stream)
        return stream + linear(silu(linear(normed, self.gate)) * linear(normed, self.up), self.down)

    def forward(self, stream: Tensor, turns: Tensor) -> Tensor:
        normed = self.attention_norm(stream)
        query = rotate(self.project(normed, self.query), turns)
        key = rotate(self.project(normed, self.key), turns)
        return self.finish(stream, attend(query, key, self.project(normed, self.value)))


def attend(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None = None) -> Tensor:
    """All are [batch, positions, heads, head width]. Causal, unless `visible` [batch, queries, keys] is given."""
    return scaled_dot_product_attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        attn_mask=None if visible is None else visible.unsqueeze(1),
        is_causal=visible is None,
    ).transpose(1, 2)


class Llama(nn.Module):
    def __init__(self, shape: Shape, seed: int = 0) -> None:
        super().__init__()
        self.shape = shape
        self.embedding = nn.Parameter(torch.empty(shape.vocabulary, shape.width))
        self.head = self.embedding if shape.tied else nn.Parameter(torch.empty_like(self.embedding))
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.width, shape.norm_epsilon)
        generator = torch.Generator().manual_seed(seed)
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=_INITIAL_DEVIATION, generator=generator)

    @torch.no_grad()
    def start_as_unigram(self, log_frequencies: Tensor) -> None:
        """Llama has no output bias, so one channel stands in: every embedding sets it alike, and the head reads it."""
        width = self.shape.width
        constant = (
            3 * _INITIAL_DEVIATION * width**0.5
        )  # nine tenths of the stream's energy, so the norm barely moves it
        normed = constant * (width / (constant**2 + (width - 1) * _INITIAL_DEVIATION**2)) ** 0.5
        self.embedding[:, 0] = constant
        self.head[:, 0] = (log_frequencies - log_frequencies.mean()) / normed

    def turns(self, length: int) -> Tensor:
        """RoPE's unit complex numbers, [length, head width / 2]."""
        head_width, device = self.shape.width // self.shape.heads, self.embedding.device
        speeds = 1.0 / self.shape.rope_base ** (torch.arange(0, head_width, 2, device=device) / head_width)
        angles = torch.outer(torch.arange(length, device=device), speeds)
        return torch.polar(torch.ones_like(angles), angles)

    def forward(self, stream: Tensor) -> Tensor:
        """Embedded tokens to final hidden states, both [batch, positions, width]. The head is in `head.py`."""
        turns = self.turns(stream.shape[1])
        for block in self.blocks:
            stream = block(stream, turns)
        return self.norm(stream)
