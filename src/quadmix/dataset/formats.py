"""The output formats: for each, a function that writes one shard from a stream of Arrow batches.

To add one, put it in `FORMATS` here and its name in `config.options.FORMATS`. Shuffling, checksums and resuming are
shared, and no format holds more than a batch in memory.
"""

import base64
import gzip
import re
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from quadmix.base.sizes import format_size
from quadmix.corpus.scan import tokenize
from quadmix.dataset.nanochat import write_row_groups
from quadmix.io.tables.schemas import EXACT_NUMBER, conform, times_as_text
from quadmix.tokenizer import load_tokenizer

_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")


@dataclass(frozen=True)
class OutputShard:
    batches: Iterable[pa.RecordBatch]
    schema: pa.Schema
    documents: int
    text: str  # the text column's name
    tokenizer: str


@dataclass(frozen=True)
class OutputFormat:
    write: Callable[..., None]  # takes the shard, then a path for each suffix
    suffixes: tuple[str, ...]
    # "tokens" gets the text column alone. "pieces" gets it split for nanochat, which validates on the last shard.
    content: Literal["rows", "pieces", "tokens", "weights"]
    stem: str = "train-{:05}"  # `datasets` then takes these files, and no others, as the train split


def _write_parquet(shard: OutputShard, path: Path) -> None:
    labels = [field.name for field in shard.schema if field.name != shard.text and not pa.types.is_floating(field.type)]
    options = {"compression": "zstd", "compression_level": 1, "use_dictionary": labels, "write_statistics": False}
    with pq.ParquetWriter(path, shard.schema, **options) as writer:
        for batch in shard.batches:
            writer.write_batch(batch)


def _write_jsonl(shard: OutputShard, path: Path) -> None:
    schema = pa.schema(field.with_type(times_as_text(field.type)) for field in shard.schema)
    exact = [field for field in schema if str(EXACT_NUMBER) in str(field.type)]
    with path.open("wb", buffering=1 << 20) as file:
        for batch in shard.batches:
            for row in conform(batch, schema).to_pylist():
                for field in exact:
                    row[field.name] = _with_numbers(row[field.name], field.type)
                file.write(orjson.dumps(row, _json_value, orjson.OPT_APPEND_NEWLINE))


def _json_value(value: object) -> str | orjson.Fragment:
    if isinstance(value, Decimal) and value.as_tuple().exponent == 0:
        return orjson.Fragment(str(value))
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _with_numbers(value: Any, kind: pa.DataType) -> Any:
    """`value` with the numbers that were kept as their digits written as numbers again."""
    if isinstance(value, str):
        return orjson.Fragment(value) if kind == EXACT_NUMBER and _NUMBER.fullmatch(value) else value
    if isinstance(value, dict):
        return {name: _with_numbers(child, kind.field(name).type) for name, child in value.items()}
    if isinstance(value, tuple):  # a map's entry
        return [_with_numbers(child, field.type) for child, field in zip(value, kind, strict=True)]
    if isinstance(value, list) and kind.num_fields:
        return [_with_numbers(item, kind.field(0).type) for item in value]
    return value


def _write_nanochat(shard: OutputShard, path: Path) -> None:
    write_row_groups(shard.batches, shard.documents, path)


def _write_tokens(shard: OutputShard, path: Path, dtype: np.dtype) -> NDArray[np.int64]:
    """Write each document's tokens and an end-of-text token. Returns their bounds, [documents + 1]."""
    end, lengths = load_tokenizer(shard.tokenizer).end_of_text, [np.zeros(1, np.int64)]
    with path.open("wb") as file:
        for batch in shard.batches:
            if pa.types.is_large_list((column := batch.column(0)).type):  # ids already, as a proxy's data is
                tokens, offsets = column.flatten().to_numpy(), column.offsets.to_numpy() - column.offsets[0].as_py()
            else:
                tokens, offsets = tokenize(column, shard.tokenizer)
            file.write(np.insert(tokens.astype(dtype, copy=False), offsets[1:], end).data)
            lengths.append(np.diff(offsets) + 1)
    return np.cumsum(np.concatenate(lengths))


def _write_megatron(shard: OutputShard, tokens: Path, index: Path) -> None:
    dtype, code = ("<u2", 8) if load_tokenizer(shard.tokenizer).vocab_size < 65_500 else ("<i4", 4)
    bounds = _write_tokens(shard, tokens, np.dtype(dtype))
    with index.open("wb") as file:
        file.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, code, len(bounds) - 1, len(bounds)))
        file.write(np.diff(bounds).astype("<i4").data)
        file.write((bounds[:-1] * np.dtype(dtype).itemsize).astype("<i8").data)
        file.write(np.arange(len(bounds), dtype="<i8").data)  # each document is one sequence


def _write_olmo(shard: OutputShard, tokens: Path, boundaries: Path) -> None:
    """OLMo-core's `.npy` files have no NumPy header."""
    dtype = np.min_scalar_type(load_tokenizer(shard.tokenizer).vocab_size - 1)
    bounds = _write_tokens(shard, tokens, dtype).tolist()
    lines = "".join(map("{},{}\n".format, bounds, bounds[1:]))
    boundaries.write_bytes(gzip.compress(lines.encode(), compresslevel=1, mtime=0))


def _write_datatrove(shard: OutputShard, tokens: Path, index: Path, metadata: Path) -> None:
    dtype = np.dtype("<u2" if load_tokenizer(shard.tokenizer).vocab_size <= 1 << 16 else "<u4")
    ends = _write_tokens(shard, tokens, dtype)[1:]
    index.write_bytes(ends.astype("<u8").data)
    # nanotron passes the name to AutoTokenizer, which takes a folder but no file.
    name = str(path.parent) if (path := Path(shard.tokenizer)).name == "tokenizer.json" else shard.tokenizer
    metadata.write_bytes(f"{name}|{dtype.itemsize}\n{ends[-1]}\n{format_size(ends[-1])} tokens".encode())


FORMATS = {
    "parquet": OutputFormat(_write_parquet, (".parquet",), "rows"),
    "jsonl": OutputFormat(_write_jsonl, (".jsonl",), "rows"),
    "nanochat": OutputFormat(_write_nanochat, (".parquet",), "pieces", "shard_{:05}"),
    "megatron": OutputFormat(_write_megatron, (".bin", ".idx"), "tokens"),
    "olmo": OutputFormat(_write_olmo, (".npy", ".csv.gz"), "tokens"),
    "datatrove": OutputFormat(_write_datatrove, (".ds", ".ds.index", ".ds.metadata"), "tokens"),
    "weights": OutputFormat(_write_parquet, (".parquet",), "weights"),
}
