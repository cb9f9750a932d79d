"""Which files make a corpus, and which of their columns hold the text, the domain and the scores.

A corpus may be made of named sources, each with columns of its own. Its readers see one layout: a shard carries what
renames its text column and says where its rows came from. `describe.py` builds a spec from the user's options.
"""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from typing import Any
from unicodedata import normalize
from zlib import crc32

import msgspec

from quadmix.base.credentials import public
from quadmix.base.messages import without_secrets
from quadmix.base.names import split_chain, suffix
from quadmix.corpus.listing import partition_of
from quadmix.corpus.presets import PRESETS
from quadmix.corpus.table import COPIES
from quadmix.errors import QuadmixError
from quadmix.io.storage import fingerprint
from quadmix.io.tables import SHARD_FORMATS
from quadmix.io.tables.files import FILE_COLUMN, SOURCE_COLUMN, Shard, stat_all

VERSION = 3
MISSING_DOMAIN = "(missing)"
ONLY_DOMAIN = "all"
DOMAIN_COLUMN = "quadmix_domain"  # in an annotated corpus of sources: the domains that they had
FILES_PER_SHARD = 512  # text files, on average


@dataclass(frozen=True)
class Criterion:
    name: str
    column: str  # empty in a source that has no such score
    low: bool = False  # lower is better


@dataclass(frozen=True)
class Skipped:
    path: str
    reason: str


@dataclass(frozen=True)
class Source:
    """Files that share a layout. A corpus without named sources is one source with no name."""

    name: str = ""
    shards: tuple[str, ...] = ()
    base: str = ""  # the folder that holds them
    text: str = "text"
    domain: str | None = None
    quality: tuple[Criterion, ...] = ()
    preset: str | None = None  # set if that preset renames the domain column's labels
    optional: tuple[str, ...] = ()  # columns that were named for all sources, and that this one seems to lack

    @property
    def columns(self) -> list[str]:
        names = [self.text, self.domain, *(criterion.column for criterion in self.quality)]
        return [name for name in names if name and name != COPIES]

    @property
    def required(self) -> list[str]:
        return [column for column in self.columns if column not in self.optional]

    def domain_names(self, labels: Iterable[str | None]) -> list[str]:
        """The domain of each label: SOURCE/LABEL in a named source, and the source itself where there is no label."""
        rename = PRESETS[self.preset].rename if self.preset else str
        names = (label and rename(normalize("NFC", label)) for label in labels)
        unlabelled = self.name or (MISSING_DOMAIN if self.domain else ONLY_DOMAIN)
        return [unlabelled if not name else f"{self.name}/{name}" if self.name else name for name in names]


@dataclass(frozen=True)
class CorpusSpec:
    shards: tuple[str, ...]  # tables and text files: absolute paths, or URLs without their secrets
    text: str = "text"
    domain: str | None = None  # None with named sources, which each have their own
    quality: tuple[Criterion, ...] = ()  # of all sources
    preset: str | None = None  # set if that preset renames the domain column's labels
    skipped: tuple[Skipped, ...] = ()  # bad shards, which are not among `shards`
    roots: tuple[str, ...] = ()  # folders, below which a folder called KEY=VALUE is a column
    base: str = ""  # the folder that holds the shards
    sources: tuple[Source, ...] = ()
    version: int = VERSION

    def stat(self) -> list[Shard]:
        """The shards as they are now, ready to be read. Text files come in groups."""
        found, shards = {shard.path: shard for shard in stat_all(self.shards)}, []
        for source in self.sources or [Source("", self.shards, self.base, self.text)]:
            text = None if source.text == self.text else source.text
            for paths in group_files([path for path in source.shards if path in found], source.base, self.roots):
                files = [replace(found[path], name=_below(source.base, path)) for path in paths]
                origin = ((SOURCE_COLUMN, source.name), (FILE_COLUMN, files[0].name)) if source.name else ()
                partition = partition_of(paths[0], self.roots) + origin
                shard = replace(files[0], partition=partition, source=source.name, text=text)
                if suffix(shard.path) not in SHARD_FORMATS:
                    stamp = fingerprint([(file.path, file.name, file.stamp) for file in files])
                    shard = replace(shard, size=sum(f.size or 0 for f in files), stamp=stamp, members=tuple(files))
                shards.append(shard)
        return shards

    def layout(self, name: str) -> Source:
        """The columns of the source `name` as they are read: the corpus's text column, and each of its criteria."""
        if not self.sources:
            return Source(text=self.text, domain=self.domain, quality=self.quality, preset=self.preset)
        source = next(source for source in self.sources if source.name == name)
        own = {criterion.name: criterion.column for criterion in source.quality}
        quality = tuple(replace(criterion, column=own.get(criterion.name, "")) for criterion in self.quality)
        return replace(source, shards=(), text=self.text, quality=quality)

    @property
    def skipped_shards(self) -> list[dict[str, str]]:
        """As results and manifests list them."""
        return [asdict(entry) for entry in self.skipped]

    def to_json(self) -> dict[str, Any]:
        return msgspec.json.decode(msgspec.json.encode(self))

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "CorpusSpec":
        if saved["version"] > VERSION:
            raise QuadmixError("This corpus description was written by a newer quadmix. Upgrade quadmix.")
        spec = msgspec.convert(saved | {"version": VERSION}, cls)
        skipped = tuple(Skipped(public(entry.path), without_secrets(entry.reason)) for entry in spec.skipped)
        return replace(spec, shards=tuple(map(public, spec.shards)), skipped=skipped)  # version 1 saved secrets


def group_files(paths: Iterable[str], base: str, roots: Iterable[str]) -> list[list[str]]:
    """The files of each shard: one table, or consecutive text files of one partition.

    A group ends where a name's hash says so. Adding a file thus changes one group, and the others keep their index.
    """
    groups: list[list[str]] = []
    roots = tuple(roots)
    for (is_table, _), alike in groupby(paths, lambda path: (suffix(path) in SHARD_FORMATS, partition_of(path, roots))):
        ended = True
        for path in alike:
            if ended:
                groups.append([])
            groups[-1].append(path)
            ended = is_table or crc32(_below(base, path).encode()) % FILES_PER_SHARD == 0
    return groups


def _below(base: str, path: str) -> str:
    return split_chain(path)[0].removeprefix(f"{base}/")
