"""Moved to io/tables."""

from quadmix.io.tables import SHARD_FORMATS as FORMATS  # noqa: F401
from quadmix.io.tables import jsonl, parquet  # noqa: F401
from quadmix.io.tables.batches import declared_schema, read_all, read_rows, seeks  # noqa: F401
