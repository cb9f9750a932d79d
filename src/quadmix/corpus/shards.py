"""From the paths that the user names to the files that hold documents: tables, or text files of a document each.

Companions, such as a README or checksums, and quadmix's own outputs are passed over. Any other file counts as data,
and is either read or refused by name.
"""

import json
import os
import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from quadmix.base.messages import first_few
from quadmix.base.names import codec, split_chain, suffix
from quadmix.base.progress import log
from quadmix.corpus.listing import Listing, list_source, partition_of
from quadmix.corpus.outputs import split_outputs, without_records
from quadmix.corpus.sidefiles import without_side_files
from quadmix.errors import QuadmixError
from quadmix.io.tables import SHARD_FORMATS
from quadmix.io.tables.batches import Request, declared_schema, first_batch
from quadmix.io.tables.columns import resolve
from quadmix.io.tables.files import BadShard, Shard, is_remote, open_shard, reading, stat

_README = re.compile(r"(.*\.)?(readme|licen[cs]e|copying|(md5|sha\d+)sums?|checksums?)([-_.].*)?")
_NAMES = re.compile(
    _README.pattern
    + r"|notice|notes|change(log|s)|citation|authors|contributing|datasheet|(data|dataset)_?card|makefile|dockerfile"
    r"|requirements|version|dataset_(infos?|dict)|state|config|schema|manifest|meta(data)?|info|stats|statistics"
    r"|croissant|recipe|tokenizer(_config)?|vocab|merges|special_tokens_map"
)
_PROSE = {"", ".md", ".txt", ".rst", ".pdf", ".html", ".json"}  # the formats in which a name above counts
_SUFFIXES = {
    *(".md5", ".sha1", ".sha256", ".sha512", ".crc", ".asc", ".sig"),
    *(".yaml", ".yml", ".toml", ".ini", ".cfg", ".cff", ".bib", ".log", ".lock", ".idx", ".dvc", ".valset"),
    *(".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp", ".pyc"),
}
_TEXT = {  # a folder that is mostly of these is one of text files
    *(".txt", ".text", ".md", ".markdown", ".mdx", ".rst", ".tex", ".adoc", ".org", ".pod", ".html", ".htm", ".xml"),
    *(".py", ".pyi", ".c", ".h", ".cc", ".cpp", ".hpp", ".cu", ".cs", ".java", ".kt", ".scala", ".go", ".rs", ".swift"),
    *(".js", ".jsx", ".ts", ".tsx", ".css", ".vue", ".php", ".rb", ".pl", ".pm", ".lua", ".r", ".jl", ".m", ".sql"),
    *(".sh", ".hs", ".ml", ".ex", ".erl", ".clj", ".lisp", ".el", ".dart", ".zig", ".f90", ".lean", ".v", ".s", ".asm"),
}
_FORMATS = (
    f"files that end in {', '.join(SHARD_FORMATS)}, plain or compressed with gzip or zstd; or a folder of text files"
)
_DATASETS_CACHE = re.compile(r"cache-[0-9a-f]{16}(_.*)?\.arrow")  # `datasets` leaves these beside what it has loaded
_SCRIPTS = {".py", ".sh", ".ipynb", ".sbatch", ".slurm"}
_MOST_OF_A_KIND = 8  # scripts or settings in one folder; more are a corpus of their own
_COUNTED = {*_SCRIPTS, ".yaml", ".yml", ".toml", ".bib"}
_DESCRIPTION_BYTES = 1 << 20
_STRING = re.compile(rb'"(?:[^"\\]|\\.)*+"')
_LONGEST_STRING = 200  # bytes, in a description


class Files(NamedTuple):
    shards: list[str]  # tables and text files, sorted
    roots: list[str]  # the folders below which a KEY=VALUE folder is a column
    base: str  # the folder that holds them all


class MixedFolders(QuadmixError):
    """A folder whose subfolders hold different kinds of files, as separate sources do."""


def find_shards(paths: Sequence[str], texts: Sequence[str], exclude: Path | None) -> Files:
    """`texts` are the names that the text column may have. Files under `exclude` are not input."""
    return _gather({path: _list(path, exclude) for path in paths}, texts)


def find_by_folder(path: str, texts: Sequence[str], exclude: Path | None) -> dict[str, Files]:
    """`find_shards` for each subfolder that holds data, by its name."""
    sizes, base = _list(path, exclude)
    if base is None:
        raise QuadmixError(f"--by-folder needs a folder with a subfolder for each source, and {path} is a file.")
    data = _without_companions(sizes, texts)
    kept = {file for files in split_outputs(data) for file in files}
    _log_copies(copies := set(data) - kept)
    if loose := sorted(file for file in kept if not _subfolder(file, base) and suffix(file) not in _SCRIPTS):
        raise QuadmixError(
            f"With --by-folder each subfolder of {path} is a source, but these files lie in none: {first_few(loose)}. "
            "Move them into one, put _ before their names, or name each source with --source NAME=PATH."
        )
    folders: dict[str, dict[str, int | None]] = {name: {} for file in sorted(kept) if (name := _subfolder(file, base))}
    for file in sizes.keys() - copies:
        folders.get(_subfolder(file, base), {})[file] = sizes[file]
    if not folders:
        raise QuadmixError(f"{path} has no subfolder with corpus files. Give {_FORMATS}.")
    return {name: _gather({f"{base}/{name}": Listing(own, f"{base}/{name}")}, texts) for name, own in folders.items()}


def _list(path: str, exclude: Path | None) -> Listing:
    sizes, base = list_source(path)
    output = exclude and f"{Path(exclude).resolve()}{os.sep}"
    files = [file for file in sizes if not (output and real_path(file).startswith(output))]
    if sizes and not files:
        raise QuadmixError(f"{path} lies inside the output folder {exclude}. Choose another output folder.")
    files = files if base is None else without_records(without_side_files(files))
    return Listing({file: sizes[file] for file in files}, base)


def _gather(listings: Mapping[str, Listing], texts: Sequence[str]) -> Files:
    shards: dict[str, str] = {}  # by real path, so that a file named twice is read once
    named = [file for sizes, base in listings.values() if base is None for file in sizes]
    bases, foreign = [base for _, base in listings.values() if base is not None], []
    for path, (sizes, base) in listings.items():
        files = sorted(sizes)
        if base is not None:
            data = _without_companions({file: sizes[file] for file in files}, texts)
            files, outputs = split_outputs(data)
            foreign += outputs
            _log_copies(set(data) - {*files, *outputs})
            files = _text_files(sizes, base, files, texts) or _tables(path, base, files)
        elif suffix(files[0]) not in _TEXT or len(named) == 1:  # a lone text file would be a corpus of one document
            _tables(path, base, files)
        for file in files:
            shards.setdefault(real_path(file), file)
    if foreign := [file for file in foreign if real_path(file) not in shards]:
        raise QuadmixError(
            f"The corpus holds what quadmix wrote from other data: {first_few(foreign)}. To read it, name its folder "
            f"too: {shlex.quote(str(Path(foreign[0]).parent))}. Otherwise move it out, or put _ before its name."
        )
    found = sorted(shards.values())
    roots = {base.rpartition("/")[0] for base in bases} | ({_common_folder(named)} if len(named) > 1 else set())
    roots = {root for root in roots if any(partition_of(file, [root]) for file in found if "=" in file)}
    return Files(found, sorted(roots), _common_folder([*named, *(f"{base}/" for base in bases)]))


def real_path(file: str) -> str:
    return file if is_remote(file) else os.path.realpath(file)


def _common_folder(paths: Sequence[str]) -> str:
    return os.path.commonprefix([split_chain(path)[0] for path in paths]).rpartition("/")[0]  # noqa: RUF071 (URLs too)


def _subfolder(file: str, base: str) -> str:
    """The folder in `base` that the file lies in. Empty for a file in `base` itself."""
    name, divider, _ = split_chain(file)[0][len(base) + 1 :].partition("/")
    return name if divider else ""


def _log_copies(copies: set[str]) -> None:
    if copies:
        log.info("Not read, as quadmix made them from this corpus: %s.", first_few(sorted(copies)))


def _text_files(sizes: Mapping[str, int | None], base: str, data: list[str], texts: Sequence[str]) -> list[str]:
    """The documents of a folder whose data is mostly text files, with no table of documents. Otherwise none."""
    tables = [file for file in data if suffix(file) in SHARD_FORMATS]
    if 2 * sum(suffix(file) in _TEXT for file in data) <= len(data) or any(_may_be_shard(t, texts) for t in tables):
        return []
    if tables:
        log.info("Not read, as tables with no text column among text files: %s.", first_few(tables))
    # Names that mark a companion beside shards, such as notes.md or setup.py, are documents here.
    others = (file for file in sizes.keys() - data if suffix(file) in _TEXT and sizes[file] != 0)
    others = (file for file in others if _subfolder(file, base) or not _README.fullmatch(_file_name(file)))
    return sorted({*data, *others} - {*tables})


def _may_be_shard(table: str, texts: Sequence[str]) -> bool:
    """Code comes with JSON and CSV files of its own."""
    if suffix(table) not in (".json", ".csv", ".tsv"):
        return True
    with suppress(BadShard):
        return any(resolve(columns_in(stat(table), text), text) for text in texts)
    return False


def columns_in(shard: Shard, text: str) -> pa.Schema:
    """For a format that declares no columns, those of the first rows."""
    if (declared := declared_schema(Request(shard, text, peek=True))) is not None:
        return declared.remove_metadata()
    batch = first_batch(Request(shard, text))
    return batch.schema if batch else pa.schema([])


def _tables(path: str, base: str | None, files: list[str]) -> list[str]:
    """`files`, if all of them are tables."""
    unread, shards = ([file for file in files if (suffix(file) in SHARD_FORMATS) == read] for read in (False, True))
    if shards and not unread:
        return files
    if not shards:
        found = f", only {first_few(unread)}" * bool(unread and base is not None)
        raise QuadmixError(f"{path} {'is not a' if base is None else 'has no'} corpus file{found}. Give {_FORMATS}.")
    endings = {"".join(split_chain(file)[0].lower().rpartition(suffix(file))[1:]) for file in shards}
    globs = shlex.join(f"{base}/**/*{ending}{split_chain(path)[1]}" for ending in sorted(endings))
    others, tables = ({_subfolder(file, str(base)) for file in group} for group in (unread, shards))
    apart = others.isdisjoint(tables) and "" not in others | tables
    by_folder = "If each subfolder is a dataset of its own, give --by-folder. " * apart
    raise (MixedFolders if apart else QuadmixError)(
        f"{path} holds other data beside its tables: {first_few(unread)}. {by_folder}A corpus is {_FORMATS}. To go on "
        f"without the other data, move it out, put _ before its name, or name only the shards, as in {globs}"
    )


def _file_name(file: str) -> str:
    return split_chain(file)[0].rpartition("/")[2].lower()


def _without_companions(sizes: Mapping[str, int | None], texts: Sequence[str]) -> list[str]:
    """`sizes` has the files under one path."""
    folders = {file: split_chain(file)[0].rpartition("/")[0] for file in sizes}
    homes = {f"{folders[file]}/" for file in sizes if suffix(file) in SHARD_FORMATS}
    counts = Counter((folders[file], suffix(file)) for file in sizes)

    def is_companion(file: str) -> bool:
        kind, folder = suffix(file), folders[file]
        name = _file_name(file)
        if _DATASETS_CACHE.fullmatch(name):
            return True
        named = kind in _PROSE and bool(_NAMES.fullmatch(name.removesuffix(kind)))
        if kind == ".json" and not codec(file):
            return sizes[file] != 0 and all(_is_description(file, named, text) for text in texts)
        if kind in SHARD_FORMATS or (kind in _COUNTED and counts[folder, kind] > _MOST_OF_A_KIND):
            return False
        if kind in _SCRIPTS:  # a loading script lies beside the shards or above them
            return folder.endswith("/scripts") or any(home.startswith(f"{folder}/") for home in homes)
        return named or kind in _SUFFIXES or sizes[file] == 0

    return [file for file in sizes if not is_companion(file)]


def _is_description(file: str, named: bool, text: str) -> bool:
    """Whether a .json file holds no documents. With a description's name, it needs two texts to count as data."""
    with reading(file, content=False), open_shard(stat(file), peek=True) as stream:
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
