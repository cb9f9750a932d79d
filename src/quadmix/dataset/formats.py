"""Output formats. A new one is a function that writes one shard, and a line in `FORMATS`."""

import base64
import gzip
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from quadmix.corpus.scan import tokenize
from quadmix.errors import QuadmixError
from quadmix.tokenizer import load_tokenizer

_NANOCHAT_GROUP_ROWS = 1024
_NANOCHAT_RANKS = 8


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


def _write_parquet(shard: Shard, path: Path) -> None:
    labels = [field.name for field in shard.schema if field.name != shard.text and not pa.types.is_floating(field.type)]
    options = {"compression": "zstd", "compression_level": 1, "use_dictionary": labels, "write_statistics": False}
    with pq.ParquetWriter(path, shard.schema, **options) as writer:
        for batch in shard.batches:
            writer.write_batch(batch)


def _write_jsonl(shard: Shard, path: Path) -> None:
    def plain(value: object) -> str:
        return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)

    # Python's datetime has no nanoseconds.
    schema = pa.schema(
        field.with_type(pa.string()) if pa.types.is_timestamp(field.type) else field for field in shard.schema
    )
    with path.open("wb", buffering=1 << 20) as file:
        for batch in shard.batches:
            rows = batch.cast(schema).to_pylist()
            file.writelines(orjson.dumps(row, plain, orjson.OPT_APPEND_NEWLINE) for row in rows)


def _write_nanochat(shard: Shard, path: Path) -> None:
    # Ranks stride over row groups, so a small shard gets small groups.
    rows = int(np.clip(shard.documents // _NANOCHAT_RANKS, 1, _NANOCHAT_GROUP_ROWS))
    schema = pa.schema({"text": pa.string()})
    options = {"compression": "zstd", "compression_level": 3, "use_dictionary": False, "write_statistics": False}
    with pq.ParquetWriter(path, schema, **options) as writer:
        waiting = schema.empty_table()
        for batch in shard.batches:
            waiting = pa.concat_tables([waiting, pa.table(batch.cast(schema))])
            if whole := len(waiting) // rows * rows:
                writer.write_table(waiting[:whole], rows)
                waiting = waiting[whole:]
        if len(waiting):
            writer.write_table(waiting)


def _write_megatron(shard: Shard, tokens: Path, index: Path) -> None:
    dtype, code = ("<u2", 8) if load_tokenizer(shard.tokenizer).vocab_size < 65_500 else ("<i4", 4)
    bounds = _write_tokens(shard, tokens, np.dtype(dtype))
    with index.open("wb") as file:
        file.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, code, len(bounds) - 1, len(bounds)))
        file.write(np.diff(bounds).astype("<i4").data)
        file.write((bounds[:-1] * np.dtype(dtype).itemsize).astype("<i8").data)
        file.write(np.arange(len(bounds), dtype="<i8").data)  # each document is one sequence


def _write_olmo(shard: Shard, tokens: Path, boundaries: Path) -> None:
    """OLMo-core's `.npy` files have no NumPy header."""
    dtype = np.min_scalar_type(load_tokenizer(shard.tokenizer).vocab_size - 1)
    bounds = _write_tokens(shard, tokens, dtype).tolist()
    lines = "".join(map("{},{}\n".format, bounds, bounds[1:]))
    boundaries.write_bytes(gzip.compress(lines.encode(), compresslevel=1, mtime=0))


def _write_tokens(shard: Shard, path: Path, dtype: np.dtype) -> NDArray[np.int64]:
    """Write each document's tokens and an end-of-text token. Returns their bounds, [documents + 1]."""
    end, lengths = load_tokenizer(shard.tokenizer).end_of_text, [np.zeros(1, np.int64)]
    with path.open("wb") as file:
        for batch in shard.batches:
            tokens, offsets = tokenize(batch.column(0), shard.tokenizer)
            file.write(np.insert(tokens.astype(dtype, copy=False), offsets[1:], end).data)
            lengths.append(np.diff(offsets) + 1)
    return np.cumsum(np.concatenate(lengths))


FORMATS = {
    "parquet": Format(_write_parquet, (".parquet",), "rows"),
    "jsonl": Format(_write_jsonl, (".jsonl",), "rows"),
    "nanochat": Format(_write_nanochat, (".parquet",), "text", "shard_{:05}", validation=True),
    "megatron": Format(_write_megatron, (".bin", ".idx"), "tokens"),
    "olmo": Format(_write_olmo, (".npy", ".csv.gz"), "tokens"),
    "weights": Format(_write_parquet, (".parquet",), "weights"),
}


def check_format(name: str, tokenizer: str | None = None) -> Format:
    """Refuse a format that does not exist, or that needs an end-of-text token which `tokenizer` lacks."""
    if name not in FORMATS:
        raise QuadmixError(f"There is no output format {name!r}. Choose from {', '.join(FORMATS)}.")
    if tokenizer and FORMATS[name].content == "tokens":
        _ = load_tokenizer(tokenizer).end_of_text
    return FORMATS[name]
