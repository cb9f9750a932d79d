"""nanochat's shards: Parquet with one text column."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from quadmix.dataset.formats.format import Format, Shard

_GROUP_ROWS = 1024
_RANKS = 8


def write(shard: Shard, path: Path) -> None:
    # Ranks stride over row groups, so a small shard gets small groups.
    rows = int(np.clip(shard.documents // _RANKS, 1, _GROUP_ROWS))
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


FORMAT = Format(write, (".parquet",), "text", "shard_{:05}", validation=True)
