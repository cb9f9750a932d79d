"""Text to token ids in bulk, and back, for any Hugging Face `tokenizer.json`.

gigatoken does the encoding where it gives the same ids as the much slower tokenizers library, which does the rest.
"""

import hashlib
import re
import secrets
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson
from numpy.typing import NDArray

from quadmix.base.progress import log
from quadmix.config import defaults
from quadmix.errors import QuadmixError
from quadmix.io.storage import read_json

if TYPE_CHECKING:
    import awkward as ak

Encoded = tuple[NDArray[np.unsignedinteger], NDArray[np.int64]]
Encoder = Callable[[Any], Encoded]
Json = dict[str, Any]

SMALL_BATCH = 1 << 16  # characters; for fewer, Python's lists cost less than the millisecond that Awkward's arrays do

_END_OF_TEXT = "<|endoftext|>"
# Tells apart tokenizers that share a vocabulary but normalise or split text differently.
_PROBE = "It's 12345 O'CLOCK:  e\u0301 ﬁn,\t你好 🙂\r\n\n    x=f(y); "
# NFC makes K, ; and ` from other characters, and joins a letter, <, = or > to a mark that follows.
_NFC_MAY_CHANGE = re.compile(r"[^\0-\x7f]|[K;`]|[A-Za-z<=>]\Z")


class Tokenizer:
    """A `tokenizer.json`. Encoding adds no special tokens, and a text that spells one stays text."""

    def __init__(self, name: str, path: Path) -> None:
        self.name, self.path = name, path

    @cached_property
    def vocab_size(self) -> int:
        return max(self._ids.values()) + 1

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint16 if self.vocab_size <= 2**16 else np.uint32)

    def encode(self, texts: "Sequence[str] | ak.Array") -> Encoded:
        """All texts' tokens end to end, and the offsets [texts + 1] that divide them."""
        tokens, offsets = self._engine(texts if hasattr(texts, "layout") else list(texts))
        return tokens.astype(self.dtype), offsets.astype(np.int64)

    def decode(self, tokens: NDArray[np.integer]) -> bytes:
        """The bytes that the tokens stand for, a leading space included."""
        return b"".join(self._pieces[tokens].tolist())

    def text(self, tokens: NDArray[np.integer]) -> str:
        """The text that starts with these tokens, less any part of a character at either end."""
        return self.decode(tokens).removeprefix(self._leading_space).decode(errors="ignore")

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
        if (declared := self._declared("eos_token")) is not None:
            return declared
        token = self._sibling_file("config.json").get("eos_token_id")
        token = token[0] if isinstance(token, list) and token else token
        if isinstance(token, int) and 0 <= token < self.vocab_size:
            return token
        if _END_OF_TEXT in self._ids:
            return self._ids[_END_OF_TEXT]
        raise QuadmixError(
            f"The tokenizer {self.name} does not say which token ends a document. "
            'Put a tokenizer_config.json with {"eos_token": "..."} beside its tokenizer.json.'
        )

    @cached_property
    def start_tokens(self) -> tuple[int, ...]:
        """What the tokenizer puts before a text, such as BOS: by its post-processor, or else by `add_bos_token`."""
        if self.name == defaults.TOKENIZER:
            return ()
        import tokenizers

        # A model with one word leaves only the post-processor's work to see.
        model = {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}
        bare = orjson.dumps({"model": model, "post_processor": self._spec.get("post_processor")})
        with _loading(self.name):
            encoded = tokenizers.Tokenizer.from_buffer(bare).encode("a")
        if start := encoded.ids[: encoded.special_tokens_mask.index(0)]:
            return tuple(start)
        wanted = self._sibling_file("tokenizer_config.json").get("add_bos_token")
        return (token,) if wanted and (token := self._declared("bos_token")) is not None else ()

    def _declared(self, role: str) -> int | None:
        token: Any = self._sibling_file("tokenizer_config.json").get(role)
        return self._ids.get(token["content"] if isinstance(token, dict) else token)

    def _sibling_file(self, file: str) -> Json:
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
    def _engine(self) -> Encoder:
        """Built on first use, since a command on an indexed corpus needs only the file."""
        spec = self._spec
        with _loading(self.name):
            return _encoder(self.name, spec)

    @cached_property
    def _spec(self) -> Json:
        with _loading(self.name):
            spec = orjson.loads(self.path.read_bytes().removeprefix(BOM_UTF8))
            if not _vocabulary(spec["model"]) | _added_ids(spec):
                raise ValueError("it has no vocabulary")
        return spec

    @cached_property
    def _added(self) -> dict[str, int]:
        return _added_ids(self._spec)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return _vocabulary(self._spec["model"]) | self._added

    @cached_property
    def _pieces(self) -> NDArray[np.object_]:
        byte_level = b'"ByteLevel"' in orjson.dumps([self._spec.get("pre_tokenizer"), self._spec.get("decoder")])
        to_bytes = _byte_level_piece if byte_level else _sentence_piece
        pieces = np.full(self.vocab_size, b"", dtype=object)
        for piece, token in self._ids.items():
            pieces[token] = piece.encode() if byte_level and piece in self._added else to_bytes(piece)
        return pieces

    @cached_property
    def _leading_space(self) -> bytes:
        """The space that some tokenizers put before every text."""
        return b" " if self.decode(self.encode(["a"])[0]).startswith(b" ") else b""


# Byte-level vocabularies write a byte that does not print as a character from U+0100 on.
_UNPRINTED_BYTES = dict(enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD], 0x100))
_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")


def _byte_level_piece(piece: str) -> bytes:
    return piece.translate(_UNPRINTED_BYTES).encode("latin-1", errors="replace")


def _sentence_piece(piece: str) -> bytes:
    return bytes.fromhex(byte[1]) if (byte := _BYTE_PIECE.fullmatch(piece)) else piece.replace("▁", " ").encode()


def _vocabulary(model: Json) -> dict[str, int]:
    pieces = model["vocab"]  # Unigram lists pieces with their scores
    return {piece: token for token, (piece, _) in enumerate(pieces)} if isinstance(pieces, list) else pieces


def _added_ids(spec: Json) -> dict[str, int]:
    """As the tokenizers library numbers them, which is in order whatever ids the file gives."""
    known, unused = _vocabulary(spec["model"]), count(len(spec["model"]["vocab"]))
    contents = dict.fromkeys(token["content"] for token in spec.get("added_tokens") or [])
    return {content: known[content] if content in known else next(unused) for content in contents}


def _for_plain_text(spec: Json) -> Json:
    """The same ids, but no text gives a special token.

    Special tokens get names that no text has. Switching off their matching is not enough, since a model whose own
    vocabulary has `</s>`, as T5's does, would still find it. One that stands for a character or a byte is ordinary.
    """
    model, ids, mark = spec["model"] | {"dropout": None}, _added_ids(spec), secrets.token_hex(16)
    known, names, added = _vocabulary(model), {}, []
    for token in spec.get("added_tokens") or []:
        content = token["content"]
        if token["special"] or content == _END_OF_TEXT:
            if content in known and (len(content) == 1 or _BYTE_PIECE.fullmatch(content)):
                continue
            names[content] = f"<{mark}{ids[content]}>"
        added.append(token | {"id": ids[content], "content": names.get(content, content), "special": content in names})
    if isinstance(model["vocab"], list):
        model["vocab"] = [(names.get(piece, piece), score) for piece, score in model["vocab"]]
    else:
        model["vocab"] = {names.get(piece, piece): token for piece, token in known.items()}
        model["unk_token"] = names.get(model.get("unk_token"), model.get("unk_token"))
    if "merges" in model:
        prefix = len(model.get("continuing_subword_prefix") or "")

        def is_ordinary(rule: str | list[str]) -> bool:
            left, right = rule.split(" ") if isinstance(rule, str) else rule
            return left not in names and right not in names and left + right[prefix:] not in names

        model["merges"] = list(filter(is_ordinary, model["merges"]))
    return spec | {"model": model, "added_tokens": added, "padding": None, "truncation": None}


def _gigatoken_covers(spec: Json) -> bool:
    """Whether the tokenizer does without the settings that gigatoken ignores. It refuses the others itself."""
    model, splitter = spec["model"], spec.get("pre_tokenizer") or {}
    if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix") or "merges" not in model:
        return False
    if any(token["single_word"] for token in spec["added_tokens"]):
        return False
    if model.get("byte_fallback"):
        spelled = (
            f"<0x{byte:02X}>" in model["vocab"] or (byte < 128 and chr(byte) in model["vocab"]) for byte in range(256)
        )
        return all(spelled) and not model.get("ignore_merges") and not splitter.get("invert")
    late = (token["content"] for token in spec["added_tokens"] if token["normalized"] and not token["special"])
    if b'"NFC"' in orjson.dumps(spec.get("normalizer")) and any(map(_NFC_MAY_CHANGE.search, late)):
        return False  # it looks for added tokens before it normalises
    *splits, last = splitter.get("pretokenizers") or [splitter]
    if last.get("type") != "ByteLevel" or last.get("use_regex", True) == bool(splits):
        return False
    # A lone pattern of those that it knows matches every character, so keeping the matches isolates them.
    ways = [("Isolated", False), ("Removed", True)] if len(splits) == 1 else [("Isolated", False)]
    return not (splits and last["add_prefix_space"]) and all(
        "Regex" in split.get("pattern", {}) and (split["behavior"], split["invert"]) in ways for split in splits
    )


def _encoder(name: str, spec: Json) -> Encoder:
    """gigatoken where it gives the ids of the tokenizers library, which is much slower."""
    spec = _for_plain_text(spec)
    if name == defaults.TOKENIZER:  # the tests compare the two, which saves each worker loading both
        return _fast_encoder(spec)
    import tokenizers

    general = tokenizers.Tokenizer.from_buffer(orjson.dumps(spec))

    def encode(texts: Any) -> Encoded:
        texts = texts if isinstance(texts, list) else texts.to_list()
        return _flattened([row.ids for row in general.encode_batch_fast(texts, add_special_tokens=False)])

    if _gigatoken_covers(spec):
        size = general.get_vocab_size()
        added = [token["content"] for token in spec["added_tokens"] if not token["special"]][:100]
        probes = [_PROBE, "", " a", general.decode(list(range(0, size, size // 500 + 1)))]
        probes += [f"a {token} b{token}{token}c" for token in added]
        with suppress(Exception):  # its refusals have no type of their own
            fast = _fast_encoder(spec)
            if all(map(np.array_equal, fast(probes), encode(probes))):
                return fast
    log.info("gigatoken does not cover the tokenizer %s, so the slower tokenizers library runs it.", name)
    return encode


def _fast_encoder(spec: Json) -> Encoder:
    import gigatoken

    ordinary = [token for token in spec["added_tokens"] if not token["special"]]
    fast = gigatoken.Tokenizer.from_json(orjson.dumps(spec | {"added_tokens": ordinary}))

    def encode(texts: Any) -> Encoded:
        if isinstance(texts, list) and sum(map(len, texts)) <= SMALL_BATCH:
            return _flattened(fast.encode_batch_list(texts))
        layout = fast.encode_batch(texts).layout
        return layout.content.data, layout.offsets.data

    return encode


def _flattened(rows: list[list[int]]) -> Encoded:
    return np.fromiter(chain.from_iterable(rows), np.uint32), np.cumsum([0, *map(len, rows)])


@cache  # every batch of every shard asks for the tokenizer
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
