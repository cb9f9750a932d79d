"""Helpers for names and paths: lists of them, comparison without letter case, and format and codec suffixes."""

import os
import re
import unicodedata
from collections.abc import Sequence
from posixpath import splitext
from typing import Any, Protocol, runtime_checkable

from quadmix.base.messages import CHAIN


@runtime_checkable
class ArrowTable(Protocol):
    """An Arrow table, or a DataFrame of pandas or Polars."""

    @property
    def columns(self) -> Any: ...
    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


@runtime_checkable
class Dataset(Protocol):
    """A `datasets.Dataset`."""

    def with_format(self, type: Any) -> Any: ...
    def select(self, indices: Any) -> Any: ...


Name = str | os.PathLike[str] | ArrowTable | Dataset  # a table in memory is a file by the time that its name is read
Names = Name | Sequence[Name]

_CODECS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
_PAGE_CODEC = re.compile(r"(?<=\.parquet)\.(?:snappy|lz4|br|brotli)$")  # of the pages inside the file


def as_list(names: Names | None) -> list[str]:
    if isinstance(names, str | os.PathLike):
        names = [names]
    return [] if names is None else [os.fspath(name) for name in names]  # type: ignore[arg-type, union-attr]


def each_once(names: Names | None) -> list[str]:
    return list(dict.fromkeys(as_list(names)))


def folded(name: str) -> str:
    """Equal for names that differ only in letter case, Unicode form or the space around them."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def split_chain(path: str) -> tuple[str, str]:
    """A chained URL up to the end of the file's own path, and the rest: `zip://a.csv` and `::s3://bucket/a.zip`."""
    link = CHAIN.search(path, path.index("://")) if "://" in path else None
    return (path[: link.start()], path[link.start() :]) if link else (path, "")


def codec(path: str) -> str | None:
    """The compression that a file's name announces, as Arrow calls it."""
    return _CODECS.get(splitext(split_chain(path)[0])[1].lower())


def suffix(path: str) -> str:
    """The format's suffix: `.jsonl` for `a.jsonl.gz`."""
    name, last = splitext(_PAGE_CODEC.sub("", split_chain(path)[0].lower()))  # pathlib is too slow for a million files
    return splitext(name)[1] if last in _CODECS else last


def stem(name: str) -> str:
    """A file's name without its format and compression."""
    return splitext(splitext(name)[0] if codec(name) else name)[0]
