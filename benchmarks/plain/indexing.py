"""Indexing and decontamination, written the obvious way."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import pyarrow.parquet as pq
from tokenizers import Tokenizer

_IDEOGRAPH = "\u3040-\u9fff"
_WORD = re.compile(f"[{_IDEOGRAPH}]|[a-zA-Z0-9\u00c0-\u1fff\ua000-\U0010ffff]+")


def token_counts(texts: Sequence[str], tokenizer: Path) -> list[int]:
    encoded = Tokenizer.from_file(str(tokenizer)).encode_batch_fast(texts, add_special_tokens=False)
    return [len(encoding) for encoding in encoded]


def index(shards: Iterable[Path], tokenizer: Path) -> list[dict]:
    """Every row, with its token count in place of its text."""
    rows = [row for shard in shards for row in pq.read_table(shard).to_pylist()]
    counts = token_counts([row.pop("text") for row in rows], tokenizer)
    return [row | {"tokens": count} for row, count in zip(rows, counts, strict=True)]


def runs(text: str) -> Iterable[tuple[bytes, ...]]:
    words = [word.encode().lower() for word in _WORD.findall(text)]
    return zip(*(words[start:] for start in range(13)), strict=False)


def runs_to_avoid(texts: Iterable[str]) -> set[tuple[bytes, ...]]:
    """The runs with at least seven distinct words that are not numbers. Task instructions are not exempt."""
    found = {run for text in set(texts) for run in runs(text)}
    return {run for run in found if len({word for word in run if not word.isdigit()}) >= 7}


def overlaps(text: str, avoided: set[tuple[bytes, ...]]) -> bool:
    return not avoided.isdisjoint(runs(text))
