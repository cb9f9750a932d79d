"""Megatron's indexed token files."""

import struct
from pathlib import Path

import numpy as np

from quadmix.dataset.formats.format import Format, Shard
from quadmix.dataset.formats.tokens import write_tokens
from quadmix.tokenizer import load_tokenizer


def write(shard: Shard, tokens: Path, index: Path) -> None:
    dtype, code = ("<u2", 8) if load_tokenizer(shard.tokenizer).vocab_size < 65_500 else ("<i4", 4)
    bounds = write_tokens(shard, tokens, np.dtype(dtype))
    with index.open("wb") as file:
        file.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, code, len(bounds) - 1, len(bounds)))
        file.write(np.diff(bounds).astype("<i4").data)
        file.write((bounds[:-1] * np.dtype(dtype).itemsize).astype("<i8").data)
        file.write(np.arange(len(bounds), dtype="<i8").data)  # each document is one sequence


FORMAT = Format(write, (".bin", ".idx"), "tokens")
