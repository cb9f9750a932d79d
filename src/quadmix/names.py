"""Names as people give them: one or several, in any letter case, and with a format's and a codec's suffix."""

import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

Names = str | Path | Sequence[str | Path]

_CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}


def as_list(names: Names | None) -> list[str]:
    if isinstance(names, str | os.PathLike):
        names = [names]
    return [] if names is None else [os.fspath(name) for name in names]


def each_once(names: Names | None) -> list[str]:
    return list(dict.fromkeys(as_list(names)))


def folded(name: str) -> str:
    """Equal for names that differ only in letter case, Unicode form or the space around them."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def codec(path: str) -> str | None:
    """The compression that a file's name announces, as Arrow calls it."""
    return _CODECS.get(PurePosixPath(path).suffix.lower())


def suffix(path: str) -> str:
    """The format's suffix: `.jsonl` for `a.jsonl.gz`."""
    name = PurePosixPath(path.lower())
    return (name.with_suffix("") if codec(path) else name).suffix
