"""Text to token ids, in bulk, and back."""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson
from numpy.typing import NDArray

from quadmix import defaults
from quadmix.errors import QuadmixError
from quadmix.progress import log
from quadmix.storage import read_json

if TYPE_CHECKING:
    import awkward as ak

Encoded = tuple[NDArray[np.unsignedinteger], NDArray[np.int64]]

_END_OF_TEXT = "<|endoftext|>"
# Tells apart tokenizers that share a vocabulary but normalise or split text differently.
_PROBE = "It's 12345 O'CLOCK:  e\u0301 ﬁn,\t你好 🙂\r\n\n    x=f(y); "


class Tokenizer:
    """A `tokenizer.json`. Encoding adds no special tokens."""

    def __init__(self, name: str, path: Path) -> None:
        self.name, self.path = name, path

    @property
    def vocab_size(self) -> int:
        return self._engine[1]

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint16 if self.vocab_size <= 2**16 else np.uint32)

    def encode(self, texts: "Sequence[str] | ak.Array") -> Encoded:
        """All texts' tokens end to end, and the offsets [texts + 1] that divide them."""
        tokens, offsets = self._engine[0](texts if hasattr(texts, "layout") else list(texts))
        return tokens.astype(self.dtype), offsets.astype(np.int64)

    def decode(self, tokens: NDArray[np.integer]) -> bytes:
        """The bytes that the tokens stand for, a leading space included."""
        return b"".join(self._pieces[tokens].tolist())

    def text(self, tokens: NDArray[np.integer]) -> str:
        """The text that starts with these tokens, less any part of a character at either end."""
        return self.decode(tokens).removeprefix(self._start_mark).decode(errors="ignore")

    @cached_property
    def token_bytes(self) -> NDArray[np.int64]:
        """[vocabulary], the UTF-8 bytes that each token stands for."""
        return np.fromiter(map(len, self._pieces), dtype=np.int64)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two tokenizers that have the same vocabulary and rules, whatever their names."""
        merges = [rule if isinstance(rule, str) else " ".join(rule) for rule in self._spec["model"].get("merges", [])]
        parts = [self._ids, merges, self.encode([_PROBE])[0].tolist()]
        return hashlib.sha256(orjson.dumps(parts, option=orjson.OPT_SORT_KEYS)).hexdigest()[:20]

    @cached_property
    def end_of_text(self) -> int:
        """The token that ends a document, as the files beside `tokenizer.json` declare it."""
        if self.name == defaults.TOKENIZER:
            return self._ids[_END_OF_TEXT]
        token = self._beside("tokenizer_config.json").get("eos_token")
        if (token := token.get("content") if isinstance(token, dict) else token) in self._ids:
            return self._ids[token]
        token = self._beside("config.json").get("eos_token_id")
        token = token[0] if isinstance(token, list) and token else token
        if isinstance(token, int) and 0 <= token < self.vocab_size:
            return token
        if _END_OF_TEXT in self._ids:
            return self._ids[_END_OF_TEXT]
        raise QuadmixError(
            f"The tokenizer {self.name} does not say which token ends a document. "
            'Put a tokenizer_config.json with {"eos_token": "..."} beside its tokenizer.json.'
        )

    def _beside(self, file: str) -> dict[str, Any]:
        if Path(self.name).exists():
            return read_json(path) if (path := self.path.with_name(file)).is_file() else {}
        from huggingface_hub.errors import RemoteEntryNotFoundError

        try:
            return read_json(_hub_file(self.name, file))
        except RemoteEntryNotFoundError:
            return {}
        except OSError as error:
            raise QuadmixError(f"{file} of {self.name} cannot be fetched ({error}). Check the connection.") from error

    @cached_property
    def _engine(self) -> tuple[Callable[[Any], Encoded], int]:
        """Built on first use, since a command on an indexed corpus needs only the file."""
        with _loading(self.name):
            return _encoder(self.name, self.path.read_text(encoding="utf-8-sig"))

    @cached_property
    def _spec(self) -> dict[str, Any]:
        _ = self._engine  # which refuses a file that is no tokenizer
        return read_json(self.path)

    @cached_property
    def _added(self) -> dict[str, int]:
        return {token["content"]: token["id"] for token in self._spec.get("added_tokens") or []}

    @cached_property
    def _ids(self) -> dict[str, int]:
        vocabulary = self._spec["model"]["vocab"]
        if isinstance(vocabulary, list):  # Unigram lists pieces with their scores
            vocabulary = {piece: token for token, (piece, _) in enumerate(vocabulary)}
        return vocabulary | self._added

    @cached_property
    def _pieces(self) -> NDArray[np.object_]:
        byte_level = b'"ByteLevel"' in orjson.dumps([self._spec.get("pre_tokenizer"), self._spec.get("decoder")])
        spell = _byte_level_piece if byte_level else _sentence_piece
        pieces = np.full(self.vocab_size, b"", dtype=object)
        for piece, token in self._ids.items():
            pieces[token] = piece.encode() if byte_level and piece in self._added else spell(piece)
        return pieces

    @cached_property
    def _start_mark(self) -> bytes:
        """The space that some tokenizers put before every text."""
        return b" " if self.decode(self.encode(["a"])[0]).startswith(b" ") else b""


# Byte-level vocabularies write a byte that does not print as a character from U+0100 on.
_UNPRINTED_BYTES = dict(enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD], 0x100))
_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")


def _byte_level_piece(piece: str) -> bytes:
    return piece.translate(_UNPRINTED_BYTES).encode("latin-1", errors="replace")


def _sentence_piece(piece: str) -> bytes:
    return bytes.fromhex(byte[1]) if (byte := _BYTE_PIECE.fullmatch(piece)) else piece.replace("▁", " ").encode()


def _encoder(name: str, spec: str) -> tuple[Callable[[Any], Encoded], int]:
    """A function that encodes a batch, and the vocabulary's size. gigatoken takes most BPE tokenizers, but not all."""
    import gigatoken

    try:
        fast = gigatoken.Tokenizer.from_json(spec)
    except Exception:  # its errors have no type of their own
        import tokenizers

        general = tokenizers.Tokenizer.from_str(spec)
        general.no_padding()
        general.no_truncation()
        log.info("gigatoken does not cover the tokenizer %s, so the slower tokenizers library runs it.", name)

        def encode_generally(texts: Any) -> Encoded:
            texts = texts if isinstance(texts, list) else texts.to_list()
            rows = [row.ids for row in general.encode_batch_fast(texts, add_special_tokens=False)]
            return np.fromiter(chain.from_iterable(rows), np.uint32), np.cumsum([0, *map(len, rows)])

        return encode_generally, max(general.get_vocab().values()) + 1

    def encode_fast(texts: Any) -> Encoded:
        layout = fast.encode_batch(texts).layout
        return layout.content.data, layout.offsets.data

    return encode_fast, fast.vocab_size


def _hub_file(repository: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(repository, file)
    return Path(cached if isinstance(cached, str) else hf_hub_download(repository, file))


def load_tokenizer(name: str = defaults.TOKENIZER) -> Tokenizer:
    """`name` is a `tokenizer.json`, a folder with one, or a model on the Hub."""
    local = Path(name).absolute()
    path = local / "tokenizer.json" if local.is_dir() else local
    with _loading(name):
        if local.exists():
            return _load(str(local), path, path.stat().st_mtime_ns)
        return _load(str(name), _hub_file(str(name), "tokenizer.json"))


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise QuadmixError(
            f"The tokenizer {str(name)!r} cannot be loaded ({error}). "
            "Give --tokenizer a Hub model, or a folder or file with a tokenizer.json."
        ) from error


@cache
def _load(name: str, path: Path, modified: int = 0) -> Tokenizer:
    return Tokenizer(name, path)
