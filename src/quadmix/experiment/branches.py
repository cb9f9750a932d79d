"""The back end and evaluator of `--base`: each proxy is a short branch from a pretrained Hugging Face model.

No weights are saved, since one branch may take gigabytes. A worker scores the branch that it has just trained, and a
branch that is needed for another set is trained again. PyTorch is imported only when called, so only workers pay.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from quadmix.base.arrays import Floats
from quadmix.config.presets import Training
from quadmix.errors import QuadmixError
from quadmix.evaluate.evaluator import time_scoring
from quadmix.io.storage import read_json
from quadmix.proxy.backend import ProxyData, ProxySpec, Trained
from quadmix.proxy.pretrained_files import PinnedModel
from quadmix.valset.losses import document_losses
from quadmix.valset.valset import ValSet

if TYPE_CHECKING:
    from quadmix.evaluate.huggingface import OutsideModel
    from quadmix.proxy.pretrained import Footprint
    from quadmix.proxy.train import Sequences

_last_trained: dict[Path, "OutsideModel"] = {}  # in a worker, by its trial's folder; one at most


@dataclass(frozen=True)
class Branches:
    """The back end. A proxy of 0 tokens is the untouched base."""

    model: PinnedModel
    start: tuple[int, ...]  # what the model expects before each text, such as BOS
    trained_share: float  # of the layers, from the top
    footprint: "Footprint"

    @property
    def key(self) -> tuple[str, ...]:
        return "base", self.model.version, f"{self.start} {self.trained_share}"

    def train(self, spec: ProxySpec, data: ProxyData, seed: int, folder: Path, device: str) -> Trained:
        outside, losses = self.load(device), np.zeros(0, np.float32)
        if spec.tokens:
            stream = data.stream(spec, seed)
            losses = self.continue_training(outside, stream, spec.training, seed)
        _last_trained[folder] = outside
        return Trained(losses, diverged=not np.isfinite(losses).all())

    def estimate_seconds(self, spec: ProxySpec, device: str) -> float:
        """One load of the base, and training scaled up from a few passes."""
        started, context = time.perf_counter(), spec.shape.context
        outside = self.load(device)
        loading, rows = time.perf_counter() - started, max(1, spec.training.min_batch_tokens // context)
        sample = np.random.default_rng(0).zipf(1.3, (3 * rows, context + 1)) % spec.shape.vocabulary
        self.continue_training(outside, sample[:rows], spec.training, 0)
        started = time.perf_counter()
        self.continue_training(outside, sample, spec.training, 0)
        return loading + (time.perf_counter() - started) * spec.tokens / (len(sample) * context)

    def load(self, device: str) -> "OutsideModel":
        """The untouched base, from disk, so that no second copy takes memory."""
        from quadmix.evaluate.huggingface import OutsideModel
        from quadmix.proxy.pretrained import freeze

        _last_trained.clear()
        outside = OutsideModel(str(self.model.weights()), device)
        freeze(outside.model, self.trained_share)
        return outside

    def continue_training(
        self,
        outside: "OutsideModel",
        sequences: "Sequences",
        training: Training,
        seed: int,
        advance: Callable[[float], None] | None = None,
    ) -> NDArray[np.float32]:
        """One epoch, without dropout. Returns each step's training loss."""
        import torch

        from quadmix.proxy.train import train_network

        # A model that was not trained in bf16 may have activations that bf16 cannot resolve.
        config = read_json(self.model.weights() / "config.json")
        dtype = None if (config.get("dtype") or config.get("torch_dtype")) == "bfloat16" else torch.float32
        network = outside.network(self.start, self.footprint.pass_rows)
        return train_network(network, sequences, training, seed, advance, dtype)


@dataclass(frozen=True)
class BranchEvaluator:
    """Each item's mean loss over its scored tokens, in nats."""

    branches: Branches
    key: tuple[str, ...] = ()

    def evaluate(self, checkpoint: Path, valsets: Sequence[ValSet], device: str) -> list[Floats]:
        if (outside := _last_trained.pop(checkpoint, None)) is None:
            raise QuadmixError(f"The weights of {checkpoint} were not kept. Train the proxy again.")
        return [self._losses(outside, valset) for valset in valsets]

    def estimate_seconds(self, spec: ProxySpec, valsets: Sequence[ValSet], device: str) -> float:
        return time_scoring(partial(self._losses, self.branches.load(device)), valsets, device, items=10)

    def _losses(self, outside: "OutsideModel", valset: ValSet) -> Floats:
        from quadmix.evaluate.models import prepend_start

        return document_losses(valset, outside.token_losses(prepend_start(valset, self.branches.start)))
