"""Proxy sizes, and how each is trained."""

from dataclasses import dataclass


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

    @property
    def attention_cost(self) -> float:
        """The work of one query-key pair, as a share of all other work on one position."""
        return 3 * self.width * self.layers / self.body_parameters

    @property
    def parameters(self) -> int:
        return self.body_parameters + self.vocabulary * self.width * (1 if self.tied else 2)


@dataclass(frozen=True)
class Training:
    learning_rate: float
    min_batch_tokens: int = 2048  # long runs take larger batches
    negatives: int | None = 1024  # tokens that the sampled softmax draws per pass; None is the exact softmax
    prior: bool = False  # start as the unigram model of the training data; it needs an untied head
    warm_up: float = 0.04  # the share of the steps; a branch from a shared base has none
    decay: bool = True  # in a line to zero; if not, the rate stays and the checkpoint keeps the optimiser's state
    weight_decay: float = 0.1


PRESETS = {
    "tiny": Shape(layers=2, width=64, heads=2, mlp_width=128, context=128, tied=False),
    "small": Shape(layers=2, width=128, heads=4, mlp_width=256, context=256, tied=False),
    "1m": Shape(layers=2, width=256, heads=8, mlp_width=512, context=2048),
    "20m": Shape(layers=6, width=512, heads=8, mlp_width=1408, context=2048),
    "85m": Shape(layers=12, width=768, heads=12, mlp_width=2048, context=2048),
}
TRAINING = {
    "tiny": Training(learning_rate=1e-3, min_batch_tokens=1024, negatives=256, prior=True),
    "small": Training(learning_rate=1e-3, negatives=512, prior=True),
    "1m": Training(learning_rate=4e-4),
    "20m": Training(learning_rate=4e-4, negatives=4096),
    "85m": Training(learning_rate=4e-4, negatives=4096),
}


def preset(name: str) -> tuple[Shape, Training]:
    return PRESETS[name.lower()], TRAINING[name.lower()]
