"""Files that are either whole or absent, and the keys that say what they were made from."""

import hashlib
import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import orjson

from quadmix.errors import QuadmixError


def cache_dir() -> Path:
    if chosen := os.environ.get("QUADMIX_CACHE"):
        return Path(chosen).expanduser()
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Caches" / "quadmix"
    return Path(os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or Path.home() / ".cache", "quadmix")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a hidden path to write to. It becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def to_json(value: Any, options: int = orjson.OPT_INDENT_2) -> bytes:
    """JSON of plain values, dataclasses, NumPy values and paths. NaN becomes null."""
    return orjson.dumps(value, default=os.fspath, option=orjson.OPT_SERIALIZE_NUMPY | options)


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as partial:
        partial.write_bytes(to_json(value) + b"\n")


def read_json(path: Path) -> Any:
    try:
        return orjson.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise QuadmixError(f"{path} does not exist. Check the path.") from None
    except (OSError, ValueError) as error:
        raise QuadmixError(f"{path} cannot be read as UTF-8 JSON ({error}). Mend or replace it.") from None


def fingerprint(*parts: Any) -> str:
    """A short key that changes when any of the JSON-able `parts` does."""
    return hashlib.sha256(to_json(parts, orjson.OPT_SORT_KEYS)).hexdigest()[:20]
