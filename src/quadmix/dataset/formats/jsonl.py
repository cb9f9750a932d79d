"""JSON Lines with the input's columns."""

import base64
from pathlib import Path

import orjson
import pyarrow as pa

from quadmix.dataset.formats.format import Format, Shard


def write(shard: Shard, path: Path) -> None:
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


FORMAT = Format(write, (".jsonl",), "rows")
