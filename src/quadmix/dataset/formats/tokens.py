"""What the formats of tokens share."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quadmix.corpus.scan import tokenize
from quadmix.dataset.formats.format import Shard
from quadmix.tokenizer import load_tokenizer


def write_tokens(shard: Shard, path: Path, dtype: np.dtype) -> NDArray[np.int64]:
    """Write each document's tokens and an end-of-text token. Returns their bounds, [documents + 1]."""
    end, lengths = load_tokenizer(shard.tokenizer).end_of_text, [np.zeros(1, np.int64)]
    with path.open("wb") as file:
        for batch in shard.batches:
            tokens, offsets = tokenize(batch.column(0), shard.tokenizer)
            file.write(np.insert(tokens.astype(dtype, copy=False), offsets[1:], end).data)
            lengths.append(np.diff(offsets) + 1)
    return np.cumsum(np.concatenate(lengths))
