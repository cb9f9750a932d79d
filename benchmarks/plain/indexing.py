"""Indexing, written the obvious way."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import pyarrow.parquet as pq
from tokenizers import Tokenizer


def token_counts(texts: Sequence[str], tokenizer: Path) -> list[int]:
    encoded = Tokenizer.from_file(str(tokenizer)).encode_batch_fast(texts, add_special_tokens=False)
    return [len(encoding) for encoding in encoded]


def index(shards: Iterable[Path], tokenizer: Path) -> list[dict]:
    """Every row, with its token count in place of its text."""
    rows = [row for shard in shards for row in pq.read_table(shard).to_pylist()]
    counts = token_counts([row.pop("text") for row in rows], tokenizer)
    return [row | {"tokens": count} for row, count in zip(rows, counts, strict=True)]
