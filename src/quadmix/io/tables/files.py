"""Opening a corpus's files, on this machine or behind an fsspec URL, and naming the file in every error.

A job reads its corpus several times, so remote shards of up to 8 GB in all are downloaded once, into the cache.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from quadmix.base import credentials
from quadmix.base.messages import without_secrets
from quadmix.errors import QuadmixError
from quadmix.io.storage import atomic, cache_dir, fingerprint
from quadmix.io.tables.compression import HEAD_BYTES, decompressed, zstd

# Whichever of these a file system reports; together they change when the file does.
_VERSION_FIELDS = ["ETag", "etag", "blob_id", "md5Hash", "generation", "LastModified", "last_modified", "mtime"]
_VERSION_FIELDS += ["Last-Modified", "Content-MD5"]  # over HTTP
_COPY_LIMIT = 8 * 10**9  # bytes

SOURCE_COLUMN, FILE_COLUMN = "quadmix_source", "quadmix_file"  # where a row came from

Partition = tuple[tuple[str, str | None], ...]  # columns and their values


@dataclass(frozen=True)
class Shard:
    path: str  # absolute, or a URL without its secrets
    size: int
    stamp: str  # changes when the file does
    copy: str | None = None  # where a remote file is kept once fetched
    partition: Partition = ()
    source: str = ""  # its name, in a corpus of named sources
    name: str = ""  # the path below its source's folder
    text: str | None = None  # the file's own text column, where the corpus has another name for it
    members: tuple["Shard", ...] = ()  # text files, a row each; `path` is then the first one's

    def origin(self, row: int) -> tuple[str, int]:
        """The file that holds a row of the shard, and the row's number there."""
        return (self.members[row].path, 0) if self.members else (self.path, row)


class BadShard(QuadmixError):
    """A file whose own bytes are at fault: it is corrupt, cut short or past a limit."""

    def __init__(self, fault: str) -> None:
        super().__init__(fault)
        self.fault = self.args[0]  # names the file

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
    except Exception as error:  # each fsspec back end has error types of its own
        words, remote = _printable(without_secrets(str(error))[:300]).strip(), is_remote(path)
        fault = f"{path} cannot be read ({words or type(error).__name__})"
        cause = None if remote else error  # a traceback would quote the URL with its secrets
        remedy = f"the URL, the network and your credentials. {credentials.ADVICE}"
        if isinstance(error, FileNotFoundError):  # which is also how fsspec reports a refused password
            advice = f", or access is denied. Check {remedy}" if remote else ". Check the path"
            raise QuadmixError(f"{path} does not exist{advice}.") from None
        if content and _blames_content(error):
            raise BadShard(fault) from cause
        raise QuadmixError(f"{fault}. Check {remedy if remote else 'the disk and your permissions'}.") from cause


def _printable(text: str) -> str:
    """A parser's message may quote the file's bytes."""
    return "".join(character if character.isprintable() else " " for character in text)


def _blames_content(error: Exception) -> bool:
    """Arrow reports a broken stream as a bare OSError. The system's have a number, and a network's a subclass."""
    bare = type(error) is OSError and error.errno is None
    return bare or isinstance(error, pa.ArrowException | ValueError | EOFError | zstd.ZstdError)


def locate(url: str) -> tuple[Any, str]:
    """The file system of a URL, and the path within it."""
    import fsspec

    try:
        return fsspec.core.url_to_fs(credentials.private(url))
    except (ImportError, ValueError) as error:
        raise QuadmixError(f"{url} needs a file system that fsspec cannot load: {error}") from None


def forget_listings(sources: Sequence[str]) -> None:
    """fsspec keeps listings for the life of a process, which in a notebook would hide new and changed files."""
    for url in filter(is_remote, sources):
        with reading(url, content=False):
            locate(url)[0].invalidate_cache()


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
        replace(shard, copy=str(copies / fingerprint(shard.path, shard.stamp))) if is_remote(shard.path) else shard
        for shard in shards
    ]


@contextmanager
def open_shard(shard: Shard) -> Iterator[pa.NativeFile]:
    """The file's bytes, decompressed."""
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
        head = file.read(HEAD_BYTES)
        file.seek(0)
        yield decompressed(file, head, shard.path)


def _fetch(shard: Shard, copy: Path) -> None:
    system, inner = locate(shard.path)
    with atomic(copy) as partial:
        system.get_file(inner, str(partial))
        if shard.size is not None and partial.stat().st_size != shard.size:
            raise OSError(f"{partial.stat().st_size} of {shard.size} bytes arrived")
