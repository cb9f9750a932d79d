"""Opening a corpus's files, on this machine or behind an fsspec URL, and naming the file in every error.

A run reads its corpus twice, so remote shards are downloaded once, into the cache, up to QUADMIX_COPY_LIMIT in all.
The others are streamed.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import pyarrow as pa
from numpy.typing import ArrayLike

from quadmix.base import credentials
from quadmix.base.messages import without_secrets
from quadmix.errors import QuadmixError
from quadmix.io import hub, ranges
from quadmix.io.storage import atomic, cache_dir, fingerprint
from quadmix.io.tables.compression import HEAD_BYTES, decompressed, zstd

# Whichever of these a file system reports; together they change when the file does.
_VERSION_FIELDS = ["ETag", "etag", "blob_id", "md5Hash", "generation", "LastModified", "last_modified", "mtime"]
_VERSION_FIELDS += ["Last-Modified", "Content-MD5"]  # over HTTP
COPY_LIMIT, _DEFAULT_COPY_LIMIT = "QUADMIX_COPY_LIMIT", "8GB"
_BYTES = re.compile(r"(\d+(?:\.\d+)?) *(?:([kmgt])b?)?", re.IGNORECASE)
WHOLE = (0, 2**62)  # the byte range of any file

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
    commit: str | None = None  # at which a file on the Hub is read

    @property
    def streamed_bytes(self) -> int:
        """What every pass over it fetches."""
        return sum(file.size for file in self.members or [self] if is_remote(file.path) and not file.copy)

    @property
    def unfetched_bytes(self) -> int:
        """What the next pass over it fetches. An unknown size counts as 1."""
        remote = (file for file in self.members or [self] if is_remote(file.path))
        return sum(file.size or 1 for file in remote if not (file.copy and Path(file.copy).exists()))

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
    if hub.is_hub(url):
        return hub.HubFiles(), url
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
            status = os.stat(path)  # noqa: PTH116 (making a Path takes longer than the call)
            return Shard(path, status.st_size, f"{status.st_size}:{status.st_mtime_ns}")
        system, inner = locate(path)
        info = system.info(inner)
        stamp = str([info["size"], *(str(info.get(field)) for field in _VERSION_FIELDS)])
        shard = Shard(path, info["size"], stamp, commit=info["commit"] if hub.is_hub(path) else None)
        return _with_copy(shard) if info["size"] is None else shard  # such a file cannot be read in ranges


def stat_all(paths: Sequence[str]) -> list[Shard]:
    """Remote shards get a place in the cache while there is room, and keep one that they have."""
    shards, room = [stat(path) for path in paths], _copy_limit()
    for number, shard in enumerate(shards):
        if is_remote(shard.path):
            copied = _with_copy(shard)
            if (shard.size or 0) <= room or Path(str(copied.copy)).exists():
                shards[number], room = copied, room - (shard.size or 0)
    return shards


def _with_copy(shard: Shard) -> Shard:
    return replace(shard, copy=str(cache_dir().absolute() / "shards" / fingerprint(shard.path, shard.stamp)))


def _copy_limit() -> float:
    if not (match := _BYTES.fullmatch(given := os.environ.get(COPY_LIMIT, "").strip() or _DEFAULT_COPY_LIMIT)):
        raise QuadmixError(f"{COPY_LIMIT} is {given!r}, which is not a size. Give one such as 500GB or 2TB, or 0.")
    return float(match[1]) * 1000 ** " kmgt".index((match[2] or " ").lower())


class _Streamed(pa.PythonFile):
    reader: ranges.RangeReader


def expect(stream: Any, byte_ranges: Callable[[], ArrayLike]) -> None:
    """Tell a streamed file which [start, stop) will be read, so that it fetches them in few requests."""
    if isinstance(stream, _Streamed):
        stream.reader.expect(byte_ranges())


@contextmanager
def open_shard(shard: Shard, span: ArrayLike = WHOLE, peek: bool = False) -> Iterator[pa.NativeFile]:
    """The file's bytes, decompressed. The reader wants the range `span` of them, or with `peek` only its start."""
    with open_raw(shard, peek) as file:
        expect(file, lambda: span)
        head = file.read(HEAD_BYTES)
        file.seek(0)
        if (stream := decompressed(file, head, shard.path)) is not file:
            expect(file, lambda: WHOLE)
        yield stream


@contextmanager
def open_raw(shard: Shard, peek: bool = False) -> Iterator[pa.NativeFile]:
    if shard.size == 0:  # as a failed copy leaves it; even an empty table has a header, a footer or a frame
        raise EOFError("it has no bytes")
    with ExitStack() as stack:
        if not is_remote(shard.path):
            if stat(shard.path).stamp != shard.stamp:
                raise QuadmixError(f"{shard.path} changed while it was in use. Run the command again.")
            file = pa.OSFile(shard.path)
        elif shard.copy:
            if not Path(shard.copy).exists():
                with reading(shard.path, content=False):
                    _download(shard, Path(shard.copy))
            file = pa.OSFile(shard.copy)
        else:
            reader = ranges.RangeReader((shard.path, shard.stamp), shard.size, _fetcher(shard, stack), peek)
            file = _Streamed(reader, "r")
            file.reader = reader
        yield stack.enter_context(file)


def _fetcher(shard: Shard, stack: ExitStack) -> Callable[[int, int], bytes]:
    """A function that fetches a range of bytes in one request."""

    @cache
    def opened() -> Any:
        system, inner = locate(shard.path)
        return stack.enter_context(system.open(inner, "rb", cache_type="none"))

    def fetch(start: int, stop: int) -> bytes:
        with reading(shard.path, content=False):
            if shard.commit:
                data = hub.read_range(shard.path, shard.commit, start, stop)
            else:
                opened().seek(start)
                data = opened().read(stop - start)
            if len(data) != stop - start:
                raise OSError(f"{len(data)} bytes arrived for {stop - start}")
            return data

    return fetch


def _download(shard: Shard, copy: Path) -> None:
    from filelock import FileLock

    with FileLock(copy.with_name(f".{copy.name}.lock")):  # the jobs of a shard's parts all want it at once
        if copy.exists():
            return
        with atomic(copy) as target:
            if shard.commit:
                with target.open("wb") as file:
                    for start in range(0, shard.size, ranges.REQUEST_BYTES):
                        stop = min(start + ranges.REQUEST_BYTES, shard.size)
                        file.write(hub.read_range(shard.path, shard.commit, start, stop))
            else:  # a web server need not serve ranges
                system, inner = locate(shard.path)
                system.get_file(inner, str(target))
            if shard.size is not None and target.stat().st_size != shard.size:
                raise OSError(f"{target.stat().st_size} of {shard.size} bytes arrived")
