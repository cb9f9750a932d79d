"""Finding a corpus's files and opening them, on this machine or behind an fsspec URL."""

import glob
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from quadmix.errors import QuadmixError
from quadmix.names import codec
from quadmix.storage import atomic, cache_dir, fingerprint

# Whichever of these a file system reports; together they change when the file does.
_VERSION_FIELDS = ("ETag", "etag", "blob_id", "md5Hash", "generation", "LastModified", "last_modified", "mtime")
_COPY_LIMIT = 8 * 10**9  # bytes


@dataclass(frozen=True)
class Shard:
    path: str  # absolute, or a URL
    size: int
    stamp: str  # changes when the file does
    copy: str | None = None  # where a remote file is kept once fetched


class BadShard(QuadmixError):
    """A file whose own bytes are at fault: it is corrupt, cut short or past a limit."""

    def __init__(self, fault: str) -> None:
        super().__init__(fault)
        self.fault = fault  # names the file

    def __str__(self) -> str:
        return f"{self.fault}. Mend or remove the file, or give --skip-bad-shards to go on without its documents."


def is_remote(path: str) -> bool:
    return "://" in path


@contextmanager
def reading(path: str, content: bool = True) -> Iterator[None]:
    """Name the file in whatever its file system or parser raises. Without `content`, no parser is at work."""
    try:
        yield
    except (QuadmixError, MemoryError):
        raise
    except FileNotFoundError:
        raise QuadmixError(f"{path} does not exist. Check the path.") from None
    except Exception as error:  # each fsspec back end has error types of its own
        fault = f"{path} cannot be read ({_printable(str(error)[:300]).strip() or type(error).__name__})"
        if content and _blames_content(error):
            raise BadShard(fault) from error
        remedy = "the URL, the network and your credentials" if is_remote(path) else "the disk and your permissions"
        raise QuadmixError(f"{fault}. Check {remedy}.") from error


def _printable(text: str) -> str:
    """A parser's message may quote the file's bytes."""
    return "".join(character if character.isprintable() else " " for character in text)


def _blames_content(error: Exception) -> bool:
    """Arrow reports a broken stream as a bare OSError. The system's have a number, and a network's a subclass."""
    bare = type(error) is OSError and error.errno is None
    return bare or isinstance(error, pa.ArrowException | ValueError | EOFError)


def locate(url: str) -> tuple[Any, str]:
    """The file system of a URL, and the path within it."""
    import fsspec

    try:
        return fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise QuadmixError(f"{url} needs a file system that fsspec cannot load: {error}") from error


def forget_listings(sources: Sequence[str]) -> None:
    """fsspec keeps listings for the life of a process, which in a notebook would hide new and changed files."""
    for url in filter(is_remote, sources):
        with reading(url, content=False):
            locate(url)[0].invalidate_cache()


def files_under(source: str) -> tuple[list[str], bool]:
    """The files that a file, folder or glob stands for, and whether it named a file itself."""
    source = source.removeprefix("file://")
    with reading(source, content=False):
        return _remote_files(source) if is_remote(source) else _local_files(Path(source).expanduser())


def _local_files(source: Path) -> tuple[list[str], bool]:
    name = os.path.abspath(source)  # noqa: PTH100 (resolve() would lose the suffix of a linked file)
    if source.is_file():
        return [name], True
    matches = [name] if source.is_dir() else glob.glob(name, recursive=True)  # noqa: PTH207
    if not matches:
        raise FileNotFoundError
    found = [match for match in matches if not Path(match).is_dir()]
    for folder in set(matches) - set(found):
        for parent, folders, names in os.walk(folder, followlinks=True):
            here = Path(parent).resolve()  # a link back to a parent would never end
            folders[:] = [
                child for child in folders if _is_visible(child) and not here.is_relative_to((here / child).resolve())
            ]
            found += [str(Path(parent, child)) for child in names if _is_visible(child)]
    return found, False


def _remote_files(url: str) -> tuple[list[str], bool]:
    system, path = locate(url)
    found = []
    for match in system.glob(path) if glob.has_magic(path) else [path]:
        if system.info(match)["type"] != "directory":
            if match == path:
                return [url], True
            found.append(match)
        else:
            found += [name for name in system.find(match) if all(map(_is_visible, name[len(match) :].split("/")))]
    return [system.unstrip_protocol(name) for name in found], False


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "_"))


def stat(path: str) -> Shard:
    with reading(path, content=False):
        if not is_remote(path):
            status = Path(path).stat()
            return Shard(path, status.st_size, f"{status.st_size}:{status.st_mtime_ns}")
        system, inner = locate(path)
        info = system.info(inner)
        return Shard(path, info["size"], str([info["size"], *(str(info.get(field)) for field in _VERSION_FIELDS)]))


def stat_all(paths: Sequence[str]) -> list[Shard]:
    """A job reads its corpus several times, so a small remote one is kept in the cache."""
    shards = [stat(path) for path in paths]
    if sum(shard.size or 0 for shard in shards if is_remote(shard.path)) > _COPY_LIMIT:
        return shards
    copies = cache_dir().absolute() / "shards"
    return [
        Shard(shard.path, shard.size, shard.stamp, str(copies / fingerprint(shard))) if is_remote(shard.path) else shard
        for shard in shards
    ]


@contextmanager
def open_shard(shard: Shard) -> Iterator[pa.NativeFile]:
    """The file's bytes, decompressed if its name says so."""
    if shard.size == 0:  # as a failed copy leaves it; even an empty table has a header, a footer or a frame
        raise EOFError("it has no bytes")
    if not is_remote(shard.path):
        if stat(shard.path).stamp != shard.stamp:
            raise QuadmixError(f"{shard.path} changed while it was in use. Run the command again.")
        file = pa.OSFile(shard.path)
    elif shard.copy:
        if not Path(shard.copy).exists():
            with reading(shard.path, content=False):
                _fetch(shard, Path(shard.copy))
        file = pa.OSFile(shard.copy)
    else:
        system, inner = locate(shard.path)
        file = pa.PythonFile(system.open(inner, "rb"), "r")
    with file:
        yield pa.CompressedInputStream(file, codec(shard.path)) if codec(shard.path) else file


def _fetch(shard: Shard, copy: Path) -> None:
    system, inner = locate(shard.path)
    with atomic(copy) as partial:
        system.get_file(inner, str(partial))
        if shard.size is not None and partial.stat().st_size != shard.size:
            raise OSError(f"{partial.stat().st_size} of {shard.size} bytes arrived")
