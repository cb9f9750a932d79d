"""Which files make a corpus, and which of their columns hold the text, the domain and the scores."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from quadmix.base.credentials import public
from quadmix.base.messages import without_secrets
from quadmix.base.names import Names, as_list, each_once
from quadmix.base.progress import log
from quadmix.corpus import sidefiles
from quadmix.corpus.listing import partition_of
from quadmix.corpus.presets import PRESETS, Preset
from quadmix.corpus.shards import find_shards
from quadmix.corpus.table import COPIES
from quadmix.errors import QuadmixError
from quadmix.io import input_limits
from quadmix.io.tables.files import Shard, forget_listings, is_remote, locate, reading, stat_all

VERSION = 2
QUICK_SHARDS = 2


@dataclass(frozen=True)
class Criterion:
    name: str
    column: str
    low: bool = False  # lower is better


@dataclass(frozen=True)
class Skipped:
    path: str
    reason: str


@dataclass(frozen=True)
class CorpusSpec:
    shards: tuple[str, ...]  # absolute paths or URLs without their secrets, sorted
    text: str = "text"
    domain: str | None = None
    quality: tuple[Criterion, ...] = ()
    preset: str | None = None  # set if that preset renames the domain column's labels
    skipped: tuple[Skipped, ...] = ()  # bad shards, which are not among `shards`
    roots: tuple[str, ...] = ()  # folders, below which a folder called KEY=VALUE is a column
    version: int = VERSION

    def stat(self) -> list[Shard]:
        """The shards as they are now, ready to be read."""
        return [replace(shard, partition=partition_of(shard.path, self.roots)) for shard in stat_all(self.shards)]

    @property
    def columns(self) -> list[str]:
        scores = (criterion.column for criterion in self.quality if criterion.column != COPIES)
        return [self.text, *([self.domain] if self.domain else []), *scores]

    @property
    def skipped_shards(self) -> list[dict[str, str]]:
        """As results and manifests list them."""
        return [asdict(entry) for entry in self.skipped]

    def to_json(self) -> dict[str, Any]:
        quality = [asdict(entry) for entry in self.quality]
        paths = {"shards": list(self.shards), "roots": list(self.roots)}
        return asdict(self) | paths | {"quality": quality, "skipped": self.skipped_shards}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "CorpusSpec":
        if saved["version"] > VERSION:
            raise QuadmixError("This corpus description was written by a newer quadmix. Upgrade quadmix.")
        quality = tuple(Criterion(**entry) for entry in saved["quality"])
        skipped = tuple(Skipped(public(entry["path"]), without_secrets(entry["reason"])) for entry in saved["skipped"])
        shards, roots = tuple(map(public, saved["shards"])), tuple(saved.get("roots", ()))  # version 1 saved secrets
        return cls(shards, saved["text"], saved["domain"], quality, saved["preset"], skipped, roots)


def describe_corpus(
    corpus: Names,
    *,
    text: str | None = None,
    domain: str | None = None,
    quality: Sequence[str] | None = (),
    preset: str | None = None,
    max_shards: int | None = None,
    seed: int = 0,
    quick: bool = False,
    exclude: Path | None = None,
) -> CorpusSpec:
    """List the shards and settle the columns. Options win over the preset. Files under `exclude` are not input."""
    sources = _public_sources(each_once(corpus))
    if preset is not None and preset not in PRESETS:
        raise QuadmixError(f"There is no preset {preset!r}. Choose from {', '.join(PRESETS)}.")
    urls = {name: url for name in sources if name in PRESETS and (url := PRESETS[name].url)}
    preset = preset or next(iter(urls), None)
    if quick and max_shards is None and (urls or any(is_remote(source.removeprefix("file://")) for source in sources)):
        max_shards = QUICK_SHARDS
    sources = [source for source in sources if source not in urls]
    forget_listings([*sources, *urls.values()])
    for url in urls.values():
        sources += [url] if max_shards is None else _some_folders(url, max_shards, seed)

    shards, roots = find_shards(sources, text or "text", exclude)
    if max_shards is not None and max_shards < len(shards):
        log.info("Using a sample of %d shards. --max-shards sets how many.", max_shards)
        shards = _sample(shards, max_shards, seed)
    spec = CorpusSpec(tuple(shards), roots=tuple(roots))
    return with_columns(spec, text=text, domain=domain, quality=quality, preset=preset)


def _public_sources(given: list[str]) -> list[str]:
    sources = list(map(public, given))
    if len(set(sources)) < len(sources):
        raise QuadmixError(
            f"{Counter(sources).most_common(1)[0][0]} is given twice, with different queries or passwords, which are "
            "no part of a shard's name. Give it once, or download the files first."
        )
    return sources


def with_columns(
    spec: CorpusSpec, *, text: str | None, domain: str | None, quality: Sequence[str] | None, preset: str | None
) -> CorpusSpec:
    layout = PRESETS[preset] if preset else Preset({})
    domain = domain or layout.domain
    criteria = _criteria(as_list(quality), layout.quality)
    renames = domain is not None and domain == layout.domain
    return replace(spec, text=text or "text", domain=domain, quality=criteria, preset=preset if renames else None)


def _criteria(options: Sequence[str], known: dict[str, str]) -> tuple[Criterion, ...]:
    """`known` are the preset's criteria, which an option may name by criterion or by column."""
    if len(options) > input_limits.CRITERIA:
        raise QuadmixError(f"--quality names {len(options):,} scores. Give up to {input_limits.CRITERIA}.")
    names = {column: name for name, column in known.items()}
    criteria: list[Criterion] = []
    for option in options or known:
        column, _, direction = option.rpartition(":")
        if not column or direction.lower() not in ("low", "high"):
            column, direction = option, "high"
        column = known.get(column, column)
        name = names.get(column) or sidefiles.short_name(column)
        if name in (criterion.name for criterion in criteria):
            raise QuadmixError(f"--quality names {name!r} twice. Give each score once.")
        criteria.append(Criterion(name, column, direction.lower() == "low"))
    return tuple(criteria)


def _some_folders(url: str, count: int, seed: int) -> list[str]:
    """Sample a named corpus's folders first, since listing all its files would take minutes."""
    with reading(url, content=False):
        system, path = locate(url)
        entries = system.ls(path, detail=True)
    folders = sorted(system.unstrip_protocol(entry["name"]) for entry in entries if entry["type"] == "directory")
    return _sample(folders, count, seed) or [url]


def _sample(names: list[str], count: int, seed: int) -> list[str]:
    """A larger sample with the same seed contains the smaller, so its index is reused."""
    return [names[index] for index in np.sort(np.random.default_rng(seed).permutation(len(names))[:count])]
