"""What an output format is."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa


@dataclass(frozen=True)
class Shard:
    batches: Iterable[pa.RecordBatch]
    schema: pa.Schema
    documents: int
    text: str  # the text column's name
    tokenizer: str


@dataclass(frozen=True)
class Format:
    write: Callable[..., None]  # takes the shard, then a path for each suffix
    suffixes: tuple[str, ...]
    content: Literal["rows", "text", "tokens", "weights"]  # "text" and "tokens" get the text column alone
    stem: str = "train-{:05}"  # `datasets` then takes these files, and no others, as the train split
    validation: bool = False  # the trainer validates on the last shard
