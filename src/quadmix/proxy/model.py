"""The proxy: a Llama, in pieces that the trainer and the scorer put together in their own ways."""

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from quadmix.config.presets import Shape
from quadmix.proxy.arithmetic import attend, product

_INITIAL_DEVIATION = 0.02


def rotate(heads: Tensor, rope: Tensor) -> Tensor:
    """RoPE as one complex multiplication. `heads` is [..., heads, head width], with each rotated pair side by side."""
    pairs, rope = heads.float().unflatten(-1, (-1, 2)), rope.unsqueeze(-3)
    if torch.compiler.is_compiling():  # the compiler fuses real products only
        (x, y), (cos, sin) = pairs.unbind(-1), rope.unbind(-1)
        rotated = torch.stack([x * cos - y * sin, x * sin + y * cos], dim=-1)
    else:
        rotated = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(rope))
    return rotated.flatten(-2).type_as(heads)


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
        return product(normed, weight).unflatten(-1, (self.heads, -1))

    def finish(self, residual: Tensor, attended: Tensor) -> Tensor:
        """All that follows attention. It works on each position alone."""
        residual = residual + product(attended.flatten(-2), self.out)
        normed = self.mlp_norm(residual)
        return residual + product(silu(product(normed, self.gate)) * product(normed, self.up), self.down)

    def forward(self, residual: Tensor, rope: Tensor) -> Tensor:
        normed = self.attention_norm(residual)
        query = rotate(self.project(normed, self.query), rope)
        key = rotate(self.project(normed, self.key), rope)
        return self.finish(residual, attend(query, key, self.project(normed, self.value)))


class Llama(nn.Module):
    def __init__(self, shape: Shape, seed: int | None = 0) -> None:
        """Without a seed, the weights are left unset for a checkpoint to fill."""
        super().__init__()
        self.shape = shape
        self.embedding = nn.Parameter(torch.empty(shape.vocabulary, shape.width))
        self.head = self.embedding if shape.tied else nn.Parameter(torch.empty_like(self.embedding))
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.width, shape.norm_epsilon)
        if seed is not None:
            generator = torch.Generator().manual_seed(seed)
            for parameter in (each for each in self.parameters() if each.dim() == 2):
                nn.init.normal_(parameter, std=_INITIAL_DEVIATION, generator=generator)

    @torch.no_grad()
    def start_as_unigram(self, log_frequencies: Tensor) -> None:
        """Llama has no output bias, so one channel stands in: every embedding sets it alike, and the head reads it."""
        width = self.shape.width
        # It holds nine tenths of the residual's squared norm, so the norm barely moves it.
        constant = 3 * _INITIAL_DEVIATION * width**0.5
        normed = constant * (width / (constant**2 + (width - 1) * _INITIAL_DEVIATION**2)) ** 0.5
        self.embedding[:, 0] = constant
        self.head[:, 0] = (log_frequencies - log_frequencies.mean()) / normed

    def turns(self, length: int) -> Tensor:
        """RoPE's cosines and sines, [length, head width / 2, 2]."""
        head_width, device = self.shape.width // self.shape.heads, self.embedding.device
        frequencies = 1.0 / self.shape.rope_base ** (torch.arange(0, head_width, 2, device=device) / head_width)
        angles = torch.outer(torch.arange(length, device=device), frequencies)
        return torch.stack([angles.cos(), angles.sin()], dim=-1)

    def forward(self, residual: Tensor, rope: Tensor) -> Tensor:
        """Embedded tokens to final hidden states, both [batch, positions, width]. The head is in `head.py`."""
        for block in self.blocks:
            residual = block(residual, rope)
        return self.norm(residual)
