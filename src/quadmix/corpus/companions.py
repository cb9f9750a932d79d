"""Telling the files that only describe a corpus from its data. A file that is in doubt counts as data."""

import json
import re
from collections import Counter
from collections.abc import Mapping

from quadmix.base.names import codec, split_chain, suffix
from quadmix.corpus.files import open_shard, reading, stat
from quadmix.corpus.formats import FORMATS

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


def without_companions(sizes: Mapping[str, int | None], text: str) -> list[str]:
    """`sizes` has the files under one source, and `text` is the text column."""
    folders = {file: split_chain(file)[0].rpartition("/")[0] for file in sizes}
    homes = {f"{folders[file]}/" for file in sizes if suffix(file) in FORMATS}
    counts = Counter((folders[file], suffix(file)) for file in sizes)

    def is_companion(file: str) -> bool:
        kind, folder = suffix(file), folders[file]
        name = split_chain(file)[0].rpartition("/")[2].lower()
        named = kind in _PROSE and bool(_NAMES.fullmatch(name.removesuffix(kind)))
        if kind == ".json" and not codec(file):
            return sizes[file] != 0 and _is_description(file, named, text)
        if kind in FORMATS or (kind in _COUNTED and counts[folder, kind] > _MOST_OF_A_KIND):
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
