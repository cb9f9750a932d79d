"""The one reader of tables: a register of file formats that serves corpora, targets and run tables.

Corpora are read as Arrow batches (`batches.py`). Targets and run tables are read as Python rows (`open_table`), since
their values may be of mixed types. Arrow is imported only for the files that need it, which keeps `fit` quick to start.
"""

import io
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.resources.abc import Traversable
from typing import Any, NamedTuple

from quadmix.base.names import suffix
from quadmix.io.tables import rows
from quadmix.io.tables.compression import HEAD_BYTES, decompressed, zstd
from quadmix.io.tables.rows import IsHeader, Table


class TableFormat(NamedTuple):
    batches: str  # the module of this package with its `blocks`, and its `schema` if the file declares one
    rows: Callable[[io.BufferedReader, IsHeader], Table] | None = None  # None: the rows come from the batches
    seeks: bool = True  # whether `blocks` can start at a mark, in a file that is not compressed


FORMATS = {
    **dict.fromkeys((".parquet", ".pq"), TableFormat("parquet")),
    **dict.fromkeys((".jsonl", ".ndjson"), TableFormat("jsonl", rows.json_lines)),
    ".json": TableFormat("jsonl", rows.json_values),
    **dict.fromkeys((".csv", ".tsv"), TableFormat("delimited", rows.delimited)),
    **dict.fromkeys((".arrow", ".feather"), TableFormat("arrow", seeks=False)),
    ".txt": TableFormat("text", rows.text_lines),
}
SHARD_FORMATS = [name for name in FORMATS if name != ".txt"]  # in a corpus, any other file is one document


@contextmanager
def open_table(file: Traversable, is_header: IsHeader, kind: str | None = None) -> Iterator[Table]:
    """Stream a file, which may lie in a zip, as Python rows. `kind` is a suffix that overrides the file's own.

    A fault is an OSError or a ValueError, to which the caller adds the file's name.
    """
    try:
        with file.open("rb") as raw:
            packed: Any = io.BufferedReader(raw, 1 << 16)
            stream = decompressed(packed, packed.peek()[:HEAD_BYTES], file.name)
            if parse := FORMATS[kind or suffix(file.name)].rows:
                yield parse(stream if stream is packed else io.BufferedReader(stream, 1 << 16), is_header)
            else:
                from quadmix.io.tables.batches import python_rows

                yield Table(enumerate(python_rows(file.name, stream), 1))
    except (EOFError, zipfile.BadZipFile, zlib.error, zstd.ZstdError) as error:
        raise ValueError(error) from None
