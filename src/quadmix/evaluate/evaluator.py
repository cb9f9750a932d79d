"""The interface of whatever scores a run's proxies: a checkpoint and validation sets in; a value per item out.

`LossEvaluator` is the built-in one. It imports PyTorch only when called, so only workers pay for that.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np

from quadmix.base.arrays import Floats
from quadmix.errors import QuadmixError
from quadmix.proxy.backend import ProxySpec
from quadmix.valset.losses import document_losses
from quadmix.valset.valset import ValSet


class Evaluator(Protocol):
    """It is pickled and sent to the workers."""

    @property
    def key(self) -> tuple[str, ...]:
        """Tells its saved values from those of another evaluator."""

    def evaluate(self, checkpoint: Path, valsets: Sequence[ValSet], device: str) -> list[Floats]:
        """[items] for each set; lower is better. Raises `QuadmixError` if the checkpoint is absent or damaged."""

    def estimate_seconds(self, spec: ProxySpec, valsets: Sequence[ValSet], device: str) -> float: ...


class LossEvaluator:
    """Each item's mean loss over its scored tokens, in nats."""

    key: tuple[str, ...] = ()

    def evaluate(self, checkpoint: Path, valsets: Sequence[ValSet], device: str) -> list[Floats]:
        from quadmix.evaluate.llama import losses_of_sets
        from quadmix.proxy.checkpoint import load_checkpoint

        if (model := load_checkpoint(checkpoint)) is None:
            raise QuadmixError(f"{checkpoint} holds no Llama in one safetensors file. Train the proxy again.")
        return list(map(document_losses, valsets, losses_of_sets(model, valsets, device)))

    def estimate_seconds(self, spec: ProxySpec, valsets: Sequence[ValSet], device: str) -> float:
        from quadmix.evaluate.llama import token_losses
        from quadmix.proxy.model import Llama

        return time_scoring(partial(token_losses, Llama(spec.shape), device=device), valsets, device, items=300)


def time_scoring(score: Callable[[ValSet], object], valsets: Sequence[ValSet], device: str, items: int) -> float:
    """Seconds to `score` all the sets, scaled up from about this many `items` of each."""
    seconds = 0.0
    for valset in valsets:
        # On a GPU, a sample takes nearly as many launches as the whole set.
        step = 1 if device == "cuda" else max(1, len(valset) // items)
        sample = valset.take(np.arange(0, len(valset), step))
        score(sample.take(np.arange(1)))
        start = time.perf_counter()
        score(sample)
        seconds += (time.perf_counter() - start) * len(valset) / len(sample)
    return seconds
