"""Opening a model that the user names, on the fast path where it is a plain Llama."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from quadmix.base.messages import reason
from quadmix.base.progress import log
from quadmix.config import defaults
from quadmix.errors import QuadmixError
from quadmix.evaluate.huggingface import OutsideModel
from quadmix.evaluate.llama import token_scores
from quadmix.io.storage import fingerprint, read_json
from quadmix.proxy.checkpoint import checkpoint_tokenizer, load_checkpoint
from quadmix.proxy.head import TokenScores
from quadmix.proxy.model import Llama
from quadmix.tokenizer import load_tokenizer
from quadmix.valset.valset import ValSet, offsets_of

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")
_NEOX_VOCABULARY = range(50_277, 50_689)  # its 50,277 ids, as models pad them


@dataclass(frozen=True)
class NamedModel:
    """What is known of a model before its weights are read."""

    name: str
    tokenizer: str
    context: int | None  # the most tokens that it reads
    start: tuple[int, ...] = ()  # what stood before each text that it was trained on, such as BOS

    @property
    def longest_document(self) -> int | None:
        return self.context and self.context - len(self.start)


def describe_model(name: str, tokenizer: str | None, warn: bool = True) -> NamedModel:
    """`tokenizer` serves a model whose own is absent or cannot be loaded. `warn` says so if it is passed over."""
    config = read_json(_config_file(name))
    config = config.get("text_config") or config
    trained_with = checkpoint_tokenizer(Path(name)) if Path(name).is_dir() else None
    # A proxy has no table of positions, so it reads any length.
    context = None if trained_with else next((config[key] for key in _CONTEXT_KEYS if (config.get(key) or 0) > 1), None)
    try:
        own = load_tokenizer(trained_with or name)
    except QuadmixError as error:
        if not tokenizer and (trained_with or not _is_bare_neox(Path(name), config)):
            raise QuadmixError(
                f"{name} has no tokenizer.json that loads. Give --tokenizer the one that it was trained with."
            ) from error
        if not tokenizer:
            log.warning("%s has no tokenizer. Its vocabulary has GPT-NeoX's size, so that one is used.", name)
        own = load_tokenizer(tokenizer or defaults.TOKENIZER)
    if warn and tokenizer and load_tokenizer(tokenizer).fingerprint != own.fingerprint:
        log.warning("%s has a tokenizer of its own, which is used in place of %s.", name, tokenizer)
    # Proxies are trained without a start, whatever their tokenizer would add.
    return NamedModel(name, own.name, context, () if trained_with else own.start_tokens)


class Scorer:
    """A model with its weights loaded."""

    def __init__(self, model: NamedModel, device: str, dtype: str) -> None:
        self.model = model
        self.module: nn.Module
        self.scores: Callable[[ValSet, bool, Callable[[float], None] | None], TokenScores]
        if (llama := _own_llama(Path(model.name), dtype)) is not None:
            self.vocabulary, self.scores = llama.shape.vocabulary, partial(token_scores, llama, device)
            self.module = llama
        else:
            outside = OutsideModel(model.name, device, dtype)
            self.vocabulary, self.scores = outside.vocabulary, outside.token_scores
            self.module = outside.model

    def __call__(
        self, valset: ValSet, greedy: bool = False, advance: Callable[[float], None] | None = None
    ) -> TokenScores:
        """The documents are read as they are, with no start added. `greedy` asks for `likeliest` too."""
        name = self.model.name
        if valset.tokens.max() >= self.vocabulary:
            raise QuadmixError(
                f"{name} has {self.vocabulary:,} tokens, fewer than the tokenizer {self.model.tokenizer}. "
                "Give --tokenizer the one that it was trained with."
            )
        scores = self.scores(valset, greedy, advance)
        if not np.isfinite(scores.losses).all():
            raise QuadmixError(f"{name} gives losses that are not finite. Check that its training did not diverge.")
        return scores


def model_version(name: str) -> str:
    """Changes when the model's files do. The Hub's cache keeps each commit in a folder of its own."""
    folder = _config_file(name).parent.resolve()
    files = [*folder.glob("*.json"), *folder.glob("*.safetensors")] if Path(name).exists() else []
    return fingerprint(folder, [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(files)])


def _own_llama(folder: Path, dtype: str) -> Llama | None:
    if not folder.is_dir():
        return None
    config = read_json(folder / "config.json")
    # Our Llama copies grouped keys and values to every head, so transformers does less work on such a model.
    grouped = config.get("num_key_value_heads") not in (None, config.get("num_attention_heads"))
    if checkpoint_tokenizer(folder) or (dtype == "float32" and not (grouped and find_spec("transformers"))):
        return load_checkpoint(folder)
    return None


def prepend_start(valset: ValSet, start: tuple[int, ...]) -> ValSet:
    """With `start` before each document that lacks it. The same tokens are scored, so that models still compare."""
    firsts, lengths = valset.offsets[:-1], np.diff(valset.offsets)
    opening = valset.tokens.take(firsts[:, None] + np.arange(len(start)), mode="clip")
    lacking = (opening != start).any(axis=1)
    at = np.repeat(firsts[lacking], len(start))
    return replace(
        valset,
        tokens=np.insert(valset.tokens, at, start * int(lacking.sum())),
        scored=np.insert(valset.scored, at, False),
        answer=np.insert(valset.answer, at, False),
        offsets=offsets_of(lengths + lacking * len(start)),
    )


def _config_file(name: str) -> Path:
    if Path(name).exists():
        if not (Path(name) / "config.json").is_file():
            raise QuadmixError(f"{name} has no config.json. Give the model's folder, or a model on the Hub.")
        return Path(name) / "config.json"
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # the Hub's and the HTTP client's errors share no base
        raise QuadmixError(
            f"{name} is neither a folder nor a model on the Hub ({reason(error)}). Check the name."
        ) from error


def _is_bare_neox(folder: Path, config: dict[str, Any]) -> bool:
    """Whether a folder has weights alone, with a vocabulary of the default tokenizer's size."""
    bare = folder.is_dir() and not any((folder / file).exists() for file in _TOKENIZER_FILES)
    return bare and config.get("vocab_size") in _NEOX_VOCABULARY
