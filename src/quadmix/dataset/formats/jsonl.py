"""JSON Lines with the input's columns."""

import base64
import re
from decimal import Decimal
from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa

from quadmix.corpus.schemas import EXACT_NUMBER, conform, times_as_text
from quadmix.dataset.formats.format import Format, Shard

_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")


def write(shard: Shard, path: Path) -> None:
    schema = pa.schema(field.with_type(times_as_text(field.type)) for field in shard.schema)
    exact = [field for field in schema if str(EXACT_NUMBER) in str(field.type)]
    with path.open("wb", buffering=1 << 20) as file:
        for batch in shard.batches:
            for row in conform(batch, schema).to_pylist():
                for field in exact:
                    row[field.name] = _with_numbers(row[field.name], field.type)
                file.write(orjson.dumps(row, _plain, orjson.OPT_APPEND_NEWLINE))


def _plain(value: object) -> str | orjson.Fragment:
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


FORMAT = Format(write, (".jsonl",), "rows")
