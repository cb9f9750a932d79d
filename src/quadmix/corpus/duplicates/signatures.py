"""The cached MinHash signatures: a file for each part, at 128 bytes a document, written as its shard is scanned."""

import mmap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from quadmix.corpus.duplicates.hashes import PERMUTATIONS, Signatures
from quadmix.io.storage import fingerprint, save_array
from quadmix.overlap.matching import RULES

VERSION = 1
_HEADER_BYTES = 128  # of a .npy file with two axes


def signature_file(stem: Path, start: int, stop: int) -> Path:
    """For the rows [start, stop) of the shard whose cached files have this stem."""
    return stem.with_suffix(f".{fingerprint(VERSION, RULES, start, stop)}.npy")


def holds_signatures(file: Path, rows: int) -> bool:
    return file.exists() and file.stat().st_size == _HEADER_BYTES + rows * PERMUTATIONS


def map_signatures(file: Path) -> Signatures:
    """`np.load` takes ten times as long, which tells with thousands of small shards."""
    with file.open("rb") as stream:
        data = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY)
    return np.frombuffer(data, np.uint8, offset=_HEADER_BYTES).reshape(-1, PERMUTATIONS)


class SignatureWriter:
    """Takes a shard's signatures in order. `parts` may grow meanwhile, and so may the last of them."""

    def __init__(self, stem: Path, parts: Sequence[Mapping[str, Any]]) -> None:
        self._stem, self._parts, self._saved, self._rows = stem, parts, 0, 0
        self._pending: list[Signatures] = []

    def add(self, signatures: Signatures) -> None:
        self._pending.append(signatures)
        self._rows += len(signatures)
        self._save(len(self._parts) - 1)

    def finish(self) -> None:
        self._save(len(self._parts))

    def _save(self, parts: int) -> None:
        while self._saved < parts and (part := self._parts[self._saved])["stop"] <= self._rows:
            own, rest = np.split(np.concatenate(self._pending), [part["stop"] - part["start"]])
            save_array(signature_file(self._stem, part["start"], part["stop"]), own)
            self._pending, self._saved = [rest], self._saved + 1
