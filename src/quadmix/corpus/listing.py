"""The files that a file, folder or glob stands for.

The folders are walked here, because `os.walk`, `glob` and fsspec's `find` all pass over what they cannot read.
"""

import glob
import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from stat import S_ISDIR
from typing import NamedTuple
from urllib.parse import unquote

from quadmix.base.credentials import public
from quadmix.base.names import split_chain
from quadmix.errors import QuadmixError
from quadmix.io.tables.files import Partition, is_remote, locate, reading

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class Listing(NamedTuple):
    sizes: dict[str, int | None]  # by file
    base: str | None  # the folder that was named, or in which the glob starts; None if a file was named


class _Entry(NamedTuple):
    name: str
    path: str
    is_folder: bool
    size: int | None


def list_source(source: str) -> Listing:
    """`source` is a public URL or a path."""
    if is_remote(source := source.removeprefix("file://")):
        path, rest = split_chain(source)
        literal = not glob.has_magic(path.partition("?")[0] if "http" in path.partition("://")[0] else path)
    else:
        absolute = os.path.abspath(Path(source).expanduser())  # noqa: PTH100 (resolve() would lose a link's suffix)
        path, rest = Path(absolute).as_posix(), ""
        literal = os.path.lexists(path) or not glob.has_magic(path)
    with reading(source, content=False):
        if literal:
            if not _is_folder(path + rest):
                return Listing({path + rest: None}, None)
            base, pattern = path.removesuffix("/"), []
        else:
            names = path.split("/")
            first = next(number for number, name in enumerate(names) if glob.has_magic(name))
            base, pattern = "/".join(names[:first]), names[first:]
        sizes = dict(_walk(base, rest, list(filter(None, pattern))))
        if pattern and not sizes:
            raise FileNotFoundError
    return Listing(sizes, base)


def partition_of(path: str, roots: Sequence[str]) -> Partition:
    """A shard's columns from its KEY=VALUE folders, as in Hive, below the highest of `roots` that holds it."""
    root = min((root for root in roots if path.startswith(f"{root}/")), key=len, default=path)
    folders = (name.partition("=") for name in split_chain(path)[0][len(root) :].split("/")[:-1])
    values = {
        unquote(key): None if value == _HIVE_NULL else unquote(value)
        for key, equals, value in folders
        if key and equals
    }
    return tuple(values.items())


def _is_folder(path: str) -> bool:
    if not is_remote(path):
        _check_link(path)
        return S_ISDIR(Path(path).stat().st_mode)
    system, inner = locate(path)
    return split_chain(path)[0].endswith("/") or system.info(inner)["type"] == "directory"  # HTTP knows only files


def _walk(folder: str, rest: str, pattern: Sequence[str]) -> Iterator[tuple[str, int | None]]:
    """The files that match the names of a glob, with all that lies in a folder that matches. `rest` ends a chain."""
    deep = pattern[:1] == ["**"]
    wanted = pattern[deep:]
    for entry in _entries(folder, rest):
        if wanted:
            matches = fnmatchcase(entry.name, wanted[0]) and (entry.name[0] != "." or wanted[0][0] == ".")
        else:  # Spark and Hive hide names with an underscore, except those of partitions
            matches = entry.name[0] != "." and (entry.name[0] != "_" or (entry.is_folder and "=" in entry.name))
        descends = deep and bool(wanted) and entry.name[0] != "."
        if (matches or descends) and not is_remote(entry.path):
            _check_link(entry.path)
        if not entry.is_folder:
            if matches and len(wanted) <= 1:
                yield public(entry.path + rest), entry.size
            continue
        if matches:
            yield from _walk(entry.path, rest, wanted[1:])
        if descends:
            yield from _walk(entry.path, rest, pattern)


def _entries(folder: str, rest: str) -> list[_Entry]:
    with reading(folder + rest, content=False):
        return list(_remote_entries(folder, rest) if is_remote(f"{folder}/") else _local_entries(folder))


def _local_entries(folder: str) -> Iterator[_Entry]:
    here = Path(f"{folder}/").resolve()
    with os.scandir(f"{folder}/") as entries:
        for entry in entries:
            if not (entry.is_dir() and here.is_relative_to(Path(entry.path).resolve())):  # a link back would never end
                size = entry.stat().st_size if entry.is_file() else None
                yield _Entry(entry.name, f"{folder}/{entry.name}", entry.is_dir(), size)


def _remote_entries(folder: str, rest: str) -> Iterator[_Entry]:
    system, inner = locate(f"{folder}/{rest}")
    inner = inner.rstrip("/")
    for entry in system.ls(f"{inner}/" if inner.startswith("http") else inner, detail=True):
        name = entry["name"].rstrip("/")
        name = name.removeprefix(inner).lstrip("/") if name.startswith(inner) else name.rpartition("/")[2]
        if name.partition("?")[0]:  # not the folder itself, nor a web page's link that sorts it
            yield _Entry(name, f"{folder}/{name}", entry["type"] == "directory", entry.get("size"))


def _check_link(path: str) -> None:
    if Path(path).is_symlink() and not Path(path).exists():
        raise QuadmixError(
            f"{path} is a link to {Path(path).readlink()}, which does not exist. Mend or remove the link."
        )
