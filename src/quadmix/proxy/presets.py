"""Proxy sizes, and how each is trained."""

from dataclasses import dataclass

from quadmix.errors import QuadmixError


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    mlp_width: int
    context: int  # tokens per training sequence
    vocabulary: int = 50_432
    norm_epsilon: float = 1e-5
    rope_base: float = 10_000.0
    tied: bool = True

    @property
    def body_parameters(self) -> int:
        return self.layers * (4 * self.width**2 + 3 * self.width * self.mlp_width)


@dataclass(frozen=True)
class Training:
    learning_rate: float
    min_batch_tokens: int = 2048  # long runs take larger batches
    negatives: int | None = 1024  # tokens that the sampled softmax draws per pass; None is the exact softmax
    prior: bool = False  # a fixed output bias of the training data's log unigram frequencies


PRESETS = {
    "tiny": Shape(layers=2, width=64, heads=2, mlp_width=128, context=128),
    "small": Shape(layers=2, width=128, heads=4, mlp_width=256, context=256),
    "1m": Shape(layers=2, width=256, heads=8, mlp_width=512, context=2048),
    "20m": Shape(layers=6, width=512, heads=8, mlp_width=1408, context=2048),
    "85m": Shape(layers=12, width=768, heads=12, mlp_width=2048, context=2048),
}
TRAINING = {
    "tiny": Training(learning_rate=3e-3, min_batch_tokens=1024, negatives=256, prior=True),
    "small": Training(learning_rate=2e-3, negatives=512, prior=True),
    "1m": Training(learning_rate=4e-4),
    "20m": Training(learning_rate=4e-4, negatives=4096),
    "85m": Training(learning_rate=4e-4, negatives=4096),
}


def preset(name: str) -> tuple[Shape, Training]:
    if name.lower() not in PRESETS:
        raise QuadmixError(f"{name!r} is not a proxy preset. Choose from {', '.join(PRESETS)}.")
    return PRESETS[name.lower()], TRAINING[name.lower()]
