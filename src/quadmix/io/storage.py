"""Atomic writes, folder locks, JSON and fingerprints.

A file is written under a hidden name, synced and then renamed, so it is either whole or absent. A fingerprint is a hash
of all that a file was made from, and serves as its cache key.
"""

import codecs
import errno
import hashlib
import os
import platform
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import orjson
from platformdirs import user_cache_path

from quadmix.errors import DiskFull, QuadmixError

_LOCK = ".quadmix-lock"
_PARTIAL = re.compile(r"\..+\.(?P<machine>[0-9a-f]{6})-(?P<process>\d{1,9})-[0-9a-f]{8}\.partial")
_SECONDS_TO_ABANDON = 24 * 3600
_FULL = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT)]


def cache_dir() -> Path:
    if chosen := os.environ.get("QUADMIX_CACHE"):
        return Path(chosen).expanduser()
    return user_cache_path("quadmix", appauthor=False, opinion=False)


@contextmanager
def atomic(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a hidden path to write to. It becomes `path` only if the block succeeds.

    The bytes reach the disk before the name does, or a machine that loses power could leave an empty file. Scratch
    that no later command reads need not be `durable`.
    """
    partial = path.with_name(f".{path.name}.{_machine()}-{os.getpid()}-{uuid.uuid4().hex[:8]}.partial")
    try:
        with naming_full_disk(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
            _remove_abandoned(path.parent)
            yield partial
            if durable:
                _sync(partial, os.O_RDWR)
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def naming_full_disk(path: Path) -> Iterator[None]:
    """Arrow, safetensors and PyTorch each raise their own error for a full disk, but all quote the system's words."""
    try:
        yield
    except DiskFull:
        raise
    except Exception as error:
        cause: BaseException | None = error
        while cause and not any(words in str(cause) for words in _FULL):
            cause = cause.__cause__ or cause.__context__
        if cause is None:
            raise
        elsewhere = "set QUADMIX_CACHE to" if path.absolute().is_relative_to(cache_dir().absolute()) else "write to"
        raise DiskFull(
            f"The disk that holds {path} is full. Free some space and run the command again, which keeps finished "
            f"work; or {elsewhere} a folder on another disk."
        ) from error


def sync_folder(folder: Path) -> None:
    """Make the renames and removals so far outlast a loss of power, where the file system can."""
    with suppress(OSError):
        _sync(folder, os.O_RDONLY)


def _sync(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def locked(folder: Path, wait: bool = False) -> Iterator[None]:
    """Make the folder and hold it against other commands. The system lets go for a command that is killed."""
    from filelock import FileLock, Timeout

    try:
        with naming_full_disk(folder):
            folder.mkdir(parents=True, exist_ok=True)
            held = FileLock(folder / _LOCK).acquire(blocking=wait)
    except Timeout:
        raise QuadmixError(f"Another command is working in {folder}. Wait for it, or choose another folder.") from None
    with held:
        try:
            yield
        finally:
            with suppress(OSError):  # filelock does not count a lock on a file that has lost its name
                (folder / _LOCK).unlink()


def remove_partials(folder: Path) -> None:
    """Remove half-written files. The caller must hold the folder, so that nobody else is writing them."""
    for path in folder.glob(".*.partial"):
        if _PARTIAL.fullmatch(path.name):
            path.unlink(missing_ok=True)


def remove_tree(folder: Path) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(folder)


@cache  # one listing for any number of files
def _remove_abandoned(folder: Path) -> None:
    """Others may be writing here too. A partial file goes if its process has ended, or after a day untouched."""
    for path in folder.glob(".*.partial"):
        with suppress(OSError):
            if (writer := _PARTIAL.fullmatch(path.name)) and (
                (writer["machine"] == _machine() and _has_ended(int(writer["process"])))
                or time.time() - path.stat().st_mtime > _SECONDS_TO_ABANDON
            ):
                path.unlink()


@cache
def _machine() -> str:
    """Processes with the same value see each other's ids. Containers may share a host name, but not a namespace."""
    namespace = Path("/proc/self/ns/pid")
    return fingerprint(platform.node(), namespace.exists() and namespace.stat().st_ino)[:6]


def _has_ended(process: int) -> bool:
    try:
        if os.name == "posix":  # elsewhere, signal 0 is more than a question
            os.kill(process, 0)
    except ProcessLookupError:
        return True
    return False


def save_array(path: Path, array: Any) -> None:
    """Given a real file, `np.save` does not notice when a full disk refuses its last bytes."""
    import numpy as np

    with atomic(path) as partial, partial.open("wb") as file:
        np.save(SimpleNamespace(write=file.write), array)


def holds_array(path: Path) -> bool:
    """Whether the file is there and is not cut short. Only its header is read."""
    import numpy as np

    try:
        np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError):
        return False
    return True


def to_json(value: Any, options: int = orjson.OPT_INDENT_2) -> bytes:
    """JSON of plain values, dataclasses, NumPy values and paths. NaN becomes null."""
    return orjson.dumps(value, default=os.fspath, option=orjson.OPT_SERIALIZE_NUMPY | options)


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as partial:
        partial.write_bytes(to_json(value) + b"\n")


def read_json(path: Path) -> Any:
    try:
        return orjson.loads(path.read_bytes().removeprefix(codecs.BOM_UTF8))
    except FileNotFoundError:
        raise QuadmixError(f"{path} does not exist. Check the path.") from None
    except (OSError, ValueError) as error:
        raise QuadmixError(f"{path} cannot be read as UTF-8 JSON ({error}). Mend or replace it.") from None


def fingerprint(*parts: Any) -> str:
    """A short key that changes when any of the JSON-able `parts` does."""
    return hashlib.sha256(to_json(parts, orjson.OPT_SORT_KEYS)).hexdigest()[:20]
