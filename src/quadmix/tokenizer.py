"""Text to token ids, in bulk."""

import hashlib
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path

import awkward as ak
import gigatoken
import numpy as np
import orjson
from numpy.typing import NDArray

from quadmix import defaults
from quadmix.errors import QuadmixError


class Tokenizer:
    """A `tokenizer.json`. Encoding adds no special tokens."""

    def __init__(self, name: str, path: Path) -> None:
        self.name, self.path = name, path
        self._backend = gigatoken.Tokenizer.from_json(path.read_bytes())
        self.vocab_size: int = self._backend.vocab_size
        self.dtype = np.dtype(np.uint16 if self.vocab_size <= 2**16 else np.uint32)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two tokenizers that have the same vocabulary and merges, whatever their names."""
        pieces = [piece.hex() for _, piece in sorted(self._backend.vocab.items())]
        merges = [(left.hex(), right.hex()) for left, right in self._backend.merges]
        return hashlib.sha256(orjson.dumps([pieces, merges])).hexdigest()[:20]

    @cached_property
    def end_of_text(self) -> int:
        ids = {piece: token for token, piece in self._backend.vocab.items()}
        return ids[b"<|endoftext|>"]

    @cached_property
    def token_bytes(self) -> NDArray[np.int64]:
        """[vocabulary], the UTF-8 bytes that each token stands for."""
        sizes = np.zeros(self.vocab_size, dtype=np.int64)
        for token, piece in self._backend.vocab.items():
            sizes[token] = len(piece)
        return sizes

    def encode(self, texts: Sequence[str] | ak.Array) -> tuple[NDArray[np.unsignedinteger], NDArray[np.int64]]:
        """All texts' tokens end to end, and the offsets [texts + 1] that divide them."""
        encoded = self._backend.encode_batch(texts if isinstance(texts, ak.Array) else list(texts)).layout
        return encoded.content.data.astype(self.dtype), encoded.offsets.data.astype(np.int64)

    def decode(self, tokens: NDArray[np.integer]) -> bytes:
        return self._backend.decode(np.asarray(tokens, dtype=np.uint32))

    def text(self, tokens: NDArray[np.integer]) -> str:
        """Decoded, less any part of a character at either end."""
        return self.decode(tokens).decode(errors="ignore")


@cache
def load_tokenizer(name: str = defaults.TOKENIZER) -> Tokenizer:
    """`name` is a `tokenizer.json`, a folder with one, or a model on the Hub."""
    path = Path(name) / "tokenizer.json" if Path(name).is_dir() else Path(name)
    try:
        if not path.is_file():
            from huggingface_hub import hf_hub_download, try_to_load_from_cache

            cached = try_to_load_from_cache(name, "tokenizer.json")
            path = Path(cached if isinstance(cached, str) else hf_hub_download(name, "tokenizer.json"))
        return Tokenizer(name, path)
    except Exception as error:
        raise QuadmixError(
            f"The tokenizer {name!r} cannot be loaded ({error}). "
            "Give --tokenizer a Hub model, or a folder or file with a BPE tokenizer.json."
        ) from error
