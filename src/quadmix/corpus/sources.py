"""From what the user names to the shards. Whatever looks like data is either read or refused by name."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from quadmix.base.messages import first_few
from quadmix.base.names import split_chain, suffix
from quadmix.base.progress import log
from quadmix.corpus.companions import without_companions
from quadmix.corpus.files import is_remote
from quadmix.corpus.formats import FORMATS
from quadmix.corpus.listing import list_source
from quadmix.corpus.outputs import split_outputs, without_records
from quadmix.corpus.partitions import partition_of
from quadmix.corpus.sidefiles import without_side_files
from quadmix.errors import QuadmixError


def find_shards(sources: Sequence[str], text: str, exclude: Path | None) -> tuple[list[str], list[str]]:
    """The shards, and the folders below which a KEY=VALUE folder is a column. Files under `exclude` are not input."""
    if not sources:
        raise QuadmixError("No corpus was given. Name its files, folders, globs or URLs.")
    output = None if exclude is None else Path(exclude).resolve()
    shards: dict[str, str] = {}  # by real path, so that a file named twice is read once
    roots, named, foreign = [], [], []
    for source in sources:
        sizes, base = list_source(source)
        files = [file for file in sorted(sizes) if not (output and Path(_real(file)).is_relative_to(output))]
        if sizes and not files:
            raise QuadmixError(f"{source} lies inside the output folder {exclude}. Choose another output folder.")
        if base is None:
            named += files
        else:
            files = without_records(without_side_files(files))
            data = without_companions({file: sizes[file] for file in files}, text)
            files, outputs = split_outputs(data)
            foreign += outputs
            roots.append(base.rpartition("/")[0])
            if copies := sorted(set(data) - {*files, *outputs}):
                log.info("Not read, as quadmix made them from this corpus: %s.", first_few(copies))
        _check_formats(source, base, files)
        for file in files:
            shards.setdefault(_real(file), file)
    if foreign := [file for file in foreign if _real(file) not in shards]:
        raise QuadmixError(
            f"The corpus holds what quadmix wrote from other data: {first_few(foreign)}. To read it, name its folder "
            f"too: {shlex.quote(str(Path(foreign[0]).parent))}. Otherwise move it out, or put _ before its name."
        )
    if len(named) > 1:  # as a shell expands a glob
        roots.append(os.path.commonprefix(named).rpartition("/")[0])  # noqa: RUF071 (URLs too)
    found = sorted(shards.values())
    return found, sorted({root for root in roots if any(partition_of(file, [root]) for file in found if "=" in file)})


def _real(file: str) -> str:
    return file if is_remote(file) else os.path.realpath(file)


def _check_formats(source: str, base: str | None, files: list[str]) -> None:
    formats = f"files that end in {', '.join(FORMATS)}, plain or compressed with gzip or zstd"
    unread, shards = ([file for file in files if (suffix(file) in FORMATS) == read] for read in (False, True))
    if not shards:
        found = f", only {first_few(unread)}" * bool(unread and base is not None)
        raise QuadmixError(f"{source} {'is not a' if base is None else 'has no'} corpus file{found}. Give {formats}.")
    if unread:
        endings = {"".join(split_chain(file)[0].lower().rpartition(suffix(file))[1:]) for file in shards}
        globs = shlex.join(f"{base}/**/*{ending}{split_chain(source)[1]}" for ending in sorted(endings))
        raise QuadmixError(
            f"{source} holds data that cannot be read: {first_few(unread)}. Convert it to {formats}. To go on without "
            f"it, move it out, put _ before its name, or name only the shards, as in {globs}"
        )
