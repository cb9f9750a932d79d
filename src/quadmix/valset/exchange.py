"""The `.pt` exchange format: a `torch.save` dictionary of padded tokens and masks, as the published sets have it.

Our own files add the split and the protected texts to `metadata`. Another's file is decoded and split here. Loading is
memory-mapped, and never runs code from the file.
"""

import json
import mmap
import pickle
import warnings
import zipfile
from base64 import b64decode, b64encode
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadmix.base.messages import reason
from quadmix.base.progress import log
from quadmix.config import defaults
from quadmix.errors import QuadmixError
from quadmix.tokenizer import Tokenizer, load_tokenizer
from quadmix.valset.bundle import CORE_CATEGORIES
from quadmix.valset.encode import decode
from quadmix.valset.split import split_documents
from quadmix.valset.store import EXTRAS, MARK, VERSION, check_version, packed_extras, with_extras
from quadmix.valset.valset import ValSet, offsets_of, task_fields

_NEOX = "gpt-neox-20b"  # the published files' name for the default tokenizer
_ROWS_AT_ONCE = 1024


def strategy_name(valset: ValSet) -> str:
    """The strategy as the published files name it."""
    if valset.metadata.get("assistant_turns"):
        return "assistant_only_all_tokens"
    return "full_sequence" if valset.metadata["strategy"] == "whole" else "continuation_only"


def write_pt(valset: ValSet, path: Path) -> None:
    import torch

    own = valset.metadata
    shape = len(valset), own["block_size"]
    token_ids, loss_mask = _padding(shape, np.int64), _padding(shape, np.bool_)
    mask = np.ones_like(valset.answer) if own["strategy"] == "whole" else valset.answer
    for row, (start, end) in enumerate(pairwise(valset.offsets.tolist())):
        token_ids[row, : end - start], loss_mask[row, : end - start] = valset.tokens[start:end], mask[start:end]
    metadata = {
        "source": own["source"],
        "tokenizer": _NEOX if own["tokenizer"] == defaults.TOKENIZER else own["tokenizer"],
        "strategy": strategy_name(valset),
        "loss_strategy": strategy_name(valset),
        "num_docs": shape[0],
        "block_size": shape[1],
        MARK: {
            "version": VERSION,
            "metadata": own,
            "categories": dict(zip(valset.tasks, valset.categories, strict=True)),
            "ids": valset.ids(),
            "held_out": valset.held_out.tolist(),
            "passages": valset.passage.tolist(),
        }
        | {name: b64encode(packed).decode() for name, packed in packed_extras(valset).items()},
    }
    metadata = json.loads(json.dumps(metadata))  # a pickle's bytes depend on which equal strings are one object
    content = {"token_ids": torch.from_numpy(token_ids), "loss_mask": torch.from_numpy(loss_mask), "metadata": metadata}
    if valset.tasks != ("openhermes",):
        content["task_labels"] = [valset.tasks[task] for task in valset.task]
    with path.open("wb") as file:  # given a path, PyTorch would put its name inside the archive
        torch.save(content, file)


def _padding(shape: tuple[int, int], dtype: type[np.generic]) -> NDArray[Any]:
    """Zeros that take memory only where they are written to. NumPy's own come in huge pages, so all would."""
    pages = mmap.mmap(-1, shape[0] * shape[1] * np.dtype(dtype).itemsize, access=mmap.ACCESS_COPY)
    return np.frombuffer(pages, dtype=dtype).reshape(shape)


def read_pt(path: Path, name: str) -> ValSet:
    """The rows without their padding, before `fit_to_block`. Rows without a task label go under `name`."""
    content = load_tensors(path)
    try:
        valset = _unpad(content, path, name)
        if (saved := content.get("metadata", {}).get(MARK)) is None:
            return _complete_foreign(valset, content.get("metadata", {}), path)
        check_version(saved["version"], path)
        extras = {name: b64decode(saved[name]) for name in EXTRAS if name in saved}
        if {len(saved[key]) for key in ("ids", "held_out", "passages")} != {len(valset)}:
            log.warning("%s has lost or gained rows since it was written, so it is split afresh.", path)
            return replace(_complete_foreign(valset, content["metadata"], path), protected=extras.get("protected"))
        valset = replace(
            valset,
            held_out=np.array(saved["held_out"], dtype=bool),
            passage=np.array(saved["passages"], dtype=np.uint64),
            item_id=np.array(saved["ids"], dtype=object),
            categories=tuple(saved["categories"].get(task, task) for task in valset.tasks),
            metadata=saved["metadata"],
        )
        return with_extras(valset, saved["version"], extras, path)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        fault = f"it has no {error}" if isinstance(error, KeyError) else error
        raise QuadmixError(
            f"{path} is not a validation set ({fault}). It must be a dictionary with token_ids and loss_mask, both "
            "documents × block size, and may have task_labels and metadata."
        ) from None


def load_tensors(path: Path) -> Any:
    import torch

    if torch.__version__ < "2.10":  # compared as versions; CVE-2026-24747
        raise QuadmixError(
            f"PyTorch {torch.__version__} cannot read {path} safely. Update it to 2.10, or give the set as text."
        )
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise QuadmixError(
            f"{path} is refused: it is not just tensors and plain values, and loading it could run code. "
            "Get the set as text, or as a .pt of tensors, lists and dictionaries."
        ) from None
    except Exception as error:  # a damaged file fails in many ways
        raise QuadmixError(f"{path} is damaged or is no .pt file ({reason(error)}). Fetch or build it again.") from None


def _unpad(content: Any, path: Path, name: str) -> ValSet:
    if not isinstance(content, dict):
        raise ValueError(f"it holds a {type(content).__name__}")
    token_ids, loss_mask = np.asarray(content["token_ids"]), np.asarray(content["loss_mask"])
    if token_ids.ndim != 2 or token_ids.shape != loss_mask.shape or not token_ids.size:
        raise ValueError(f"token_ids is {token_ids.shape} and loss_mask is {loss_mask.shape}")
    if token_ids.dtype.kind not in "iu":
        raise ValueError(f"token_ids holds {token_ids.dtype}, not integers")
    labels = [name] * len(token_ids) if content.get("task_labels") is None else content["task_labels"]
    if len(labels) != len(token_ids) or not all(isinstance(label, str) for label in labels):
        raise ValueError("task_labels is not one string per document")
    parts = []
    for at in range(0, len(token_ids), _ROWS_AT_ONCE):
        mask = loss_mask[at : at + _ROWS_AT_ONCE] != 0
        # Id 0 is both padding and end-of-text, so a row ends at its last scored token. A row with none keeps one token.
        lengths = np.where(mask.any(axis=1), mask.shape[1] - mask[:, ::-1].argmax(axis=1), 1)
        real = np.arange(mask.shape[1]) < lengths[:, None]
        parts.append((token_ids[at : at + _ROWS_AT_ONCE][real], mask[real], lengths))
    tokens, answer, lengths = (np.concatenate(part) for part in zip(*parts, strict=True))
    if tokens.min() < 0 or tokens.max() >= 2**32:
        raise ValueError("a token id is negative or huge")
    return ValSet(
        tokens=tokens.astype(np.uint32),
        scored=answer,
        offsets=offsets_of(lengths),
        held_out=np.zeros(len(labels), dtype=bool),
        **task_fields(labels, CORE_CATEGORIES),
        metadata={"name": name, "source": str(path), "strategy": "continuation", "block_size": token_ids.shape[1]},
    )


def _complete_foreign(valset: ValSet, metadata: dict[str, Any], path: Path) -> ValSet:
    """Find the tokenizer, passages and split of a file that does not record them."""
    if not metadata.get("tokenizer"):
        log.warning("%s names no tokenizer, so it is taken to be GPT-NeoX-20B's, as the format has it.", path)
    name = str(metadata.get("tokenizer") or _NEOX)
    tokenizer = own_tokenizer(valset, defaults.TOKENIZER if Path(name).name.lower() == _NEOX else name)
    split = split_documents(decode(valset, tokenizer))
    strategy = str(metadata.get("loss_strategy") or metadata.get("strategy"))
    found = {
        "tokenizer": tokenizer.name,
        "tokenizer_fingerprint": tokenizer.fingerprint,
        "tokenised_elsewhere": True,
        "assistant_turns": strategy == "assistant_only_all_tokens",
        "strategy": "whole" if strategy == "full_sequence" and valset.answer.all() else "continuation",
    }
    tokens = valset.tokens.astype(tokenizer.dtype)
    return replace(valset, tokens=tokens, metadata=valset.metadata | found, **split._asdict())


def own_tokenizer(valset: ValSet, name: str | None = None) -> Tokenizer:
    """The tokenizer that a set says it is in, if that can be true."""
    source, name = valset.metadata["source"], name or valset.metadata["tokenizer"]
    try:
        tokenizer = load_tokenizer(name)
    except QuadmixError as error:
        raise QuadmixError(
            f"{source} is in the tokenizer {name!r}, which cannot be loaded, so its tokens cannot be read. "
            "Make that tokenizer available, or build the set again from its text."
        ) from error
    fingerprint = valset.metadata.get("tokenizer_fingerprint", tokenizer.fingerprint)
    if fingerprint != tokenizer.fingerprint or valset.tokens.max() >= tokenizer.vocab_size:
        raise QuadmixError(f"{source} names the tokenizer {name!r}, but is not in it. Build it again from its text.")
    return tokenizer
