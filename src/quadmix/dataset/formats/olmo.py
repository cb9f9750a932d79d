"""OLMo-core's token files, with their documents' bounds."""

import gzip
from pathlib import Path

import numpy as np

from quadmix.dataset.formats.format import Format, Shard
from quadmix.dataset.formats.tokens import write_tokens
from quadmix.tokenizer import load_tokenizer


def write(shard: Shard, tokens: Path, boundaries: Path) -> None:
    """OLMo-core's `.npy` files have no NumPy header."""
    dtype = np.min_scalar_type(load_tokenizer(shard.tokenizer).vocab_size - 1)
    bounds = write_tokens(shard, tokens, dtype).tolist()
    lines = "".join(map("{},{}\n".format, bounds, bounds[1:]))
    boundaries.write_bytes(gzip.compress(lines.encode(), compresslevel=1, mtime=0))


FORMAT = Format(write, (".npy", ".csv.gz"), "tokens")
