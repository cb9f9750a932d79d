"""From the paths that the user names to the shards.

Companions, such as a README or checksums, and quadmix's own outputs are passed over. Any other file counts as data,
and is either read or refused by name.
"""

import json
import os
import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from quadmix.base.messages import first_few
from quadmix.base.names import codec, split_chain, suffix
from quadmix.base.progress import log
from quadmix.corpus.listing import list_source, partition_of
from quadmix.corpus.outputs import split_outputs, without_records
from quadmix.corpus.sidefiles import without_side_files
from quadmix.errors import QuadmixError
from quadmix.io.tables import SHARD_FORMATS
from quadmix.io.tables.files import is_remote, open_shard, reading, stat

_NAMES = re.compile(
    r"(.*\.)?(readme|licen[cs]e|copying|(md5|sha\d+)sums?|checksums?)([-_.].*)?"
    r"|notice|notes|change(log|s)|citation|authors|contributing|datasheet|(data|dataset)_?card|makefile|dockerfile"
    r"|requirements|version|dataset_(infos?|dict)|state|config|schema|manifest|meta(data)?|info|stats|statistics"
    r"|croissant|recipe|tokenizer(_config)?|vocab|merges|special_tokens_map"
)
_PROSE = {"", ".md", ".txt", ".rst", ".pdf", ".html", ".json"}  # the formats in which a name above counts
_SUFFIXES = {
    *(".md5", ".sha1", ".sha256", ".sha512", ".crc", ".asc", ".sig"),
    *(".yaml", ".yml", ".toml", ".ini", ".cfg", ".cff", ".bib", ".log", ".lock", ".idx", ".dvc", ".valset"),
    *(".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp", ".pyc"),
}
_SCRIPTS = {".py", ".sh", ".ipynb", ".sbatch", ".slurm"}
_MOST_OF_A_KIND = 8  # scripts or settings in one folder; more are a corpus of their own
_COUNTED = {*_SCRIPTS, ".yaml", ".yml", ".toml", ".bib"}
_DESCRIPTION_BYTES = 1 << 20
_STRING = re.compile(rb'"(?:[^"\\]|\\.)*+"')
_LONGEST_STRING = 200  # bytes, in a description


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
            data = _without_companions({file: sizes[file] for file in files}, text)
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
    formats = f"files that end in {', '.join(SHARD_FORMATS)}, plain or compressed with gzip or zstd"
    unread, shards = ([file for file in files if (suffix(file) in SHARD_FORMATS) == read] for read in (False, True))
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


def _without_companions(sizes: Mapping[str, int | None], text: str) -> list[str]:
    """`sizes` has the files under one source, and `text` is the text column."""
    folders = {file: split_chain(file)[0].rpartition("/")[0] for file in sizes}
    homes = {f"{folders[file]}/" for file in sizes if suffix(file) in SHARD_FORMATS}
    counts = Counter((folders[file], suffix(file)) for file in sizes)

    def is_companion(file: str) -> bool:
        kind, folder = suffix(file), folders[file]
        name = split_chain(file)[0].rpartition("/")[2].lower()
        named = kind in _PROSE and bool(_NAMES.fullmatch(name.removesuffix(kind)))
        if kind == ".json" and not codec(file):
            return sizes[file] != 0 and _is_description(file, named, text)
        if kind in SHARD_FORMATS or (kind in _COUNTED and counts[folder, kind] > _MOST_OF_A_KIND):
            return False
        if kind in _SCRIPTS:  # a loading script lies beside the shards or above them
            return folder.endswith("/scripts") or any(home.startswith(f"{folder}/") for home in homes)
        return named or kind in _SUFFIXES or sizes[file] == 0

    return [file for file in sizes if not is_companion(file)]


def _is_description(file: str, named: bool, text: str) -> bool:
    """Whether a .json file holds no documents. With a description's name, it needs two texts to count as data."""
    with reading(file, content=False), open_shard(stat(file)) as stream:
        head = stream.read(_DESCRIPTION_BYTES)
    key = text.rpartition(".")[2]
    texts = len(re.findall(rb'"%b"\s*:\s*"' % re.escape(key.encode()), head, re.IGNORECASE))
    if named or texts > 1:
        return texts <= 1
    try:
        value = json.loads(head)
    except (ValueError, RecursionError):  # several rows, or too large
        return False
    if not isinstance(value, dict) or max(map(len, _STRING.findall(head)), default=0) > _LONGEST_STRING:
        return False
    return not (texts and text.partition(".")[0].lower() in map(str.lower, value))
