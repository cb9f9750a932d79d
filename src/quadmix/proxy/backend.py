"""What a proxy is, and the interface of whatever trains one: data, starting weights and a seed in; a checkpoint out.

`LlamaBackend` is the built-in trainer. It imports PyTorch only when called, so only workers pay for that.
"""

import hashlib
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import orjson
from numpy.typing import NDArray

from quadmix.base.arrays import Floats
from quadmix.config.presets import Shape, Training
from quadmix.corpus.pool import Pool
from quadmix.errors import QuadmixError
from quadmix.io.storage import to_json
from quadmix.proxy.stream import Stream, draw_stream
from quadmix.tokenizer import load_tokenizer

# These join a key only where they differ from their defaults, so that the proxies of stored runs keep their keys.
_OPTIONAL_TRAINING = ("warm_up", "decay", "weight_decay")


@dataclass(frozen=True)
class ProxySpec:
    preset: str
    shape: Shape
    training: Training
    tokens: int
    start: Path | None = None  # the folder of a checkpoint to continue from, with its optimiser's state if it has one

    def to_json(self) -> dict[str, Any]:
        given = {field.name: value for field in fields(self) if (value := getattr(self, field.name)) is not None}
        unset = [name for name in _OPTIONAL_TRAINING if getattr(self.training, name) == getattr(Training, name)]
        return given | {"training": {name: value for name, value in asdict(self.training).items() if name not in unset}}

    @cached_property
    def _start_digest(self) -> dict[str, list[str]]:
        if self.start is None:
            return {}
        if not (files := sorted(self.start.glob("*.safetensors"))):
            raise QuadmixError(f"{self.start} holds no safetensors file. Give the folder of a checkpoint.")
        return {"start": [hashlib.sha256(path.read_bytes()).hexdigest() for path in files]}

    @property
    def key(self) -> orjson.Fragment:
        """Its part of a fingerprint, with the fields in order. Starting weights count by content, not by path."""
        return orjson.Fragment(to_json(self.to_json() | self._start_digest, 0))


class ProxyData(NamedTuple):
    pool: Pool
    copies: Floats  # [the pool's documents], how often the recipe is expected to select each
    tokenizer: str
    valsets: tuple[Path, ...] = ()  # what the proxy will be scored on, for a trainer that does so itself

    def stream(self, spec: ProxySpec, seed: int) -> Stream:
        """The rows that a proxy of `spec` trains on."""
        pool, end_of_text = self.pool, load_tokenizer(self.tokenizer).end_of_text
        sizes = {"tokens": spec.tokens, "context": spec.shape.context, "end_of_text": end_of_text}
        return draw_stream(pool.tokens, pool.offsets, pool.table.key, self.copies, **sizes, seed=seed)


class Trained(NamedTuple):
    losses: NDArray[np.float32]  # [steps]
    diverged: bool  # then there is no checkpoint


class Backend(Protocol):
    """It is pickled and sent to the workers."""

    @property
    def key(self) -> tuple[str, ...]:
        """It tells this back end's saved proxies from those of another."""

    def train(self, spec: ProxySpec, data: ProxyData, seed: int, folder: Path, device: str) -> Trained:
        """Train on `spec.tokens` tokens of `data`, from `spec.start` or from scratch. Save it in `folder`."""

    def estimate_seconds(self, spec: ProxySpec, device: str) -> float: ...


class LlamaBackend:
    key: tuple[str, ...] = ()

    def train(self, spec: ProxySpec, data: ProxyData, seed: int, folder: Path, device: str) -> Trained:
        import torch

        from quadmix.proxy.check import usable_speedups
        from quadmix.proxy.checkpoint import load_optimiser_state, load_start, save_checkpoint
        from quadmix.proxy.train import train

        start = None if spec.start is None else load_start(spec.start, spec.shape, data.tokenizer)
        state = load_optimiser_state(spec.start, start) if spec.start and start else {}
        stream = data.stream(spec, seed)
        speedups = usable_speedups(spec.shape, spec.training, spec.tokens, device)
        model, losses = train(
            stream, spec.shape, spec.training, seed, device, start=start, state=state, speedups=speedups
        )
        last, uniform_loss = losses[-1 - len(losses) // 10 :], np.log(spec.shape.vocabulary)
        if not (diverged := bool(not np.isfinite(losses).all() or last.mean() > 2 * uniform_loss)):
            # A model that is only scored from here on needs no more digits than fp16 has, and takes half the disk.
            optimiser, dtype = (None, torch.float16) if spec.training.decay else (state, torch.float32)
            save_checkpoint(model, folder, data.tokenizer, optimiser, dtype)
        return Trained(losses, diverged)

    def estimate_seconds(self, spec: ProxySpec, device: str) -> float:
        from quadmix.proxy.check import usable_speedups
        from quadmix.proxy.train import time_training

        speedups = usable_speedups(spec.shape, spec.training, spec.tokens, device)
        return time_training(spec.shape, spec.training, spec.tokens, device, speedups)
