"""Hive partitions: a folder called KEY=VALUE gives the rows below it a column."""

from collections.abc import Sequence
from urllib.parse import unquote

import pyarrow as pa

from quadmix.base.names import split_chain
from quadmix.corpus.columns import is_text, resolve
from quadmix.corpus.files import Partition

_NULL = "__HIVE_DEFAULT_PARTITION__"


def partition_of(path: str, roots: Sequence[str]) -> Partition:
    """The columns of a shard's folders, below the highest of `roots` that holds it."""
    root = min((root for root in roots if path.startswith(f"{root}/")), key=len, default=path)
    folders = (name.partition("=") for name in split_chain(path)[0][len(root) :].split("/")[:-1])
    values = {
        unquote(key): None if value == _NULL else unquote(value) for key, equals, value in folders if key and equals
    }
    return tuple(values.items())


def with_partition(batch: pa.RecordBatch, partition: Partition) -> pa.RecordBatch:
    """Values stay text, so that 007 is not 7. A row's own value wins over its folder's."""
    for key, value in partition:
        path, label = resolve(batch.schema, key), pa.scalar(value, pa.string())
        if path is None:
            batch = batch.append_column(key, pa.repeat(label, len(batch)))
        elif len(path) == 1 and (own := batch[path[0]]).null_count and (is_text(own.type) or own.type == pa.null()):
            batch = batch.set_column(batch.schema.names.index(path[0]), path[0], own.cast(pa.string()).fill_null(label))
    return batch
