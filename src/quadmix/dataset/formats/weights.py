"""Each document's rank and copies, without its text."""

from dataclasses import replace

from quadmix.dataset.formats import parquet

FORMAT = replace(parquet.FORMAT, content="weights")
