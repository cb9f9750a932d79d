"""Helpers for names and paths: lists of them, comparison without letter case, and format and codec suffixes."""

import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import PurePosixPath

from quadmix.base.messages import CHAIN

Names = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_CODECS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
_PAGE_CODEC = re.compile(r"(?<=\.parquet)\.(?:snappy|lz4|br|brotli)$")  # of the pages inside the file


def as_list(names: Names | None) -> list[str]:
    if isinstance(names, str | os.PathLike):
        names = [names]
    return [] if names is None else [os.fspath(name) for name in names]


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
    return _CODECS.get(PurePosixPath(split_chain(path)[0]).suffix.lower())


def suffix(path: str) -> str:
    """The format's suffix: `.jsonl` for `a.jsonl.gz`."""
    name = PurePosixPath(_PAGE_CODEC.sub("", split_chain(path)[0].lower()))
    return (name.with_suffix("") if codec(path) else name).suffix
