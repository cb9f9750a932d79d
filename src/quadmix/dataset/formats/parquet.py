"""Parquet with the input's columns."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from quadmix.dataset.formats.format import Format, Shard


def write(shard: Shard, path: Path) -> None:
    labels = [field.name for field in shard.schema if field.name != shard.text and not pa.types.is_floating(field.type)]
    options = {"compression": "zstd", "compression_level": 1, "use_dictionary": labels, "write_statistics": False}
    with pq.ParquetWriter(path, shard.schema, **options) as writer:
        for batch in shard.batches:
            writer.write_batch(batch)


FORMAT = Format(write, (".parquet",), "rows")
