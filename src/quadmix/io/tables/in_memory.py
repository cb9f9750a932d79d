"""A DataFrame, an Arrow table or a `datasets.Dataset` as input.

It is written to the cache as a file named by its content, so that workers, the index and a saved configuration can
treat it as any file. Giving the same table again costs one pass to hash it.
"""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from quadmix.base.messages import reason
from quadmix.errors import QuadmixError
from quadmix.io.storage import atomic, cache_dir

_GROUP_ROWS = 4096


def save_table(table: Any, name: str) -> str:
    """The path of a file called `name` that holds the table."""
    try:
        if not len(table):
            raise ValueError("it has no rows")
        if hasattr(table, "reset_index"):  # pandas. An index may hold the ids of runs.
            row_numbers = table.index.names == [None] and table.index.dtype.kind == "i"
            table = table.reset_index(drop=row_numbers or set(table.index.names) <= set(table.columns))
            table = table.rename(columns=str)
            try:
                table = pa.Table.from_pandas(table, preserve_index=False).replace_schema_metadata()
            except (pa.ArrowException, OverflowError):  # a column of mixed types, which JSON keeps
                return _save_json_lines(table, name)
        return _save_parquet(table, name)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise QuadmixError(f"The table given as {name} cannot be read ({reason(error)}). Check its columns.") from None


def _save_parquet(table: Any, name: str) -> str:
    digest, schema = hashlib.sha256(), next(_pieces(table)).schema
    with pa.ipc.new_stream(pa.PythonFile(SimpleNamespace(write=digest.update, closed=False), "w"), schema) as sink:
        for piece in _pieces(table):
            sink.write_table(piece)
    if not (path := _path(digest, f"{name}.parquet")).exists():
        with atomic(path) as partial, pq.ParquetWriter(partial, schema, compression="zstd") as writer:
            for piece in _pieces(table):
                writer.write_table(piece)
    return str(path)


def _pieces(table: Any) -> Iterator[pa.Table]:
    if hasattr(table, "with_format"):  # `iter` follows the indices that select, filter and shuffle leave
        return table.with_format("arrow").iter(_GROUP_ROWS)
    whole = pa.table(table)
    return (whole.slice(start, _GROUP_ROWS) for start in range(0, len(whole), _GROUP_ROWS))


def _save_json_lines(frame: Any, name: str) -> str:
    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    rows = frame.astype(object).where(frame.notna(), None).to_dict("records")
    data = b"".join(orjson.dumps(row, plain, orjson.OPT_APPEND_NEWLINE) for row in rows)
    if not (path := _path(hashlib.sha256(data), f"{name}.jsonl")).exists():
        with atomic(path) as partial:
            partial.write_bytes(data)
    return str(path)


def _path(digest: "hashlib._Hash", name: str) -> Path:
    return cache_dir().absolute() / "tables" / digest.hexdigest()[:20] / name
