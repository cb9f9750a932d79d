"""Which files make a corpus, and which of their columns hold the text, the domain and the scores."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from quadmix import input_limits
from quadmix.corpus import sidefiles
from quadmix.corpus.files import files_under, forget_listings, is_remote, locate, reading
from quadmix.corpus.formats import FORMATS
from quadmix.corpus.outputs import without_outputs
from quadmix.corpus.presets import PRESETS, Preset
from quadmix.errors import QuadmixError
from quadmix.names import Names, as_list, codec, suffix
from quadmix.progress import log

VERSION = 1
QUICK_SHARDS = 2
_UNREAD = (".xz", ".zip", ".7z", ".lz4", ".br")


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
    shards: tuple[str, ...]  # absolute paths or URLs, sorted
    text: str = "text"
    domain: str | None = None
    quality: tuple[Criterion, ...] = ()
    preset: str | None = None  # set if that preset renames the domain column's labels
    skipped: tuple[Skipped, ...] = ()  # bad shards, which are not among `shards`
    version: int = VERSION

    @property
    def columns(self) -> list[str]:
        return [self.text, *([self.domain] if self.domain else []), *(criterion.column for criterion in self.quality)]

    @property
    def skipped_shards(self) -> list[dict[str, str]]:
        """As results and manifests list them."""
        return [asdict(entry) for entry in self.skipped]

    def to_json(self) -> dict[str, Any]:
        quality = [asdict(entry) for entry in self.quality]
        return asdict(self) | {"shards": list(self.shards), "quality": quality, "skipped": self.skipped_shards}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "CorpusSpec":
        if saved["version"] > VERSION:
            raise QuadmixError("This corpus description was written by a newer quadmix. Upgrade quadmix.")
        quality = tuple(Criterion(**entry) for entry in saved["quality"])
        skipped = tuple(Skipped(**entry) for entry in saved["skipped"])
        return cls(tuple(saved["shards"]), saved["text"], saved["domain"], quality, saved["preset"], skipped)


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
    sources = as_list(corpus)
    if max_shards is not None and max_shards < 1:
        raise QuadmixError(f"--max-shards is {max_shards}. Give 1 or more.")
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

    shards = _find_shards(sources, exclude)
    if max_shards is not None and max_shards < len(shards):
        log.info("Using a sample of %d shards. --max-shards sets how many.", max_shards)
        shards = _sample(shards, max_shards, seed)
    return with_columns(shards, text=text, domain=domain, quality=quality, preset=preset)


def with_columns(
    shards: Sequence[str], *, text: str | None, domain: str | None, quality: Sequence[str] | None, preset: str | None
) -> CorpusSpec:
    layout = PRESETS[preset] if preset else Preset({})
    domain = domain or layout.domain
    criteria = _criteria(as_list(quality), layout.quality)
    renames = domain is not None and domain == layout.domain
    return CorpusSpec(tuple(shards), text or "text", domain, criteria, preset if renames else None)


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


def _find_shards(sources: Sequence[str], exclude: Path | None) -> list[str]:
    if not sources:
        raise QuadmixError("No corpus was given. Name its files, folders, globs or URLs.")
    output = None if exclude is None else Path(exclude).resolve()
    shards: dict[str, str] = {}  # by real path, so that a file named twice is read once
    for source in sources:
        files, named = files_under(source)
        real = {file: file if is_remote(file) else os.path.realpath(file) for file in files}
        found = [file for file in files if suffix(file) in FORMATS]
        if packed := [file for file in files if file.endswith(_UNREAD) and suffix(Path(file).stem) in FORMATS]:
            raise QuadmixError(f"{packed[0]} is compressed in a way that cannot be read. Use gzip or zstd.")
        if output and found and not (found := [file for file in found if not Path(real[file]).is_relative_to(output)]):
            raise QuadmixError(f"{source} lies inside the output folder {exclude}. Choose another output folder.")
        if not named:
            found = _likely_shards(sidefiles.without_side_files(found))
        if not found:
            raise QuadmixError(
                f"{source} {'is not a' if named else 'has no'} corpus file. "
                f"Give files that end in {', '.join(FORMATS)}; text formats may add .gz or .zst."
            )
        for file in sorted(found):
            shards.setdefault(real[file], file)
    return sorted(shards.values())


def _likely_shards(files: list[str]) -> list[str]:
    """Beside other shards, a plain .json is a description, and what quadmix wrote is derived from them."""
    originals = without_outputs(files)
    kept = [file for file in originals if suffix(file) != ".json" or codec(file)] or originals
    if others := sorted(set(files) - set(kept)):
        log.info("Not read as shards: %d files, such as %s. Name a file to have it read.", len(others), others[0])
    return kept


def _some_folders(url: str, count: int, seed: int) -> list[str]:
    """Sample a named corpus's folders first, since listing all its files would take minutes."""
    with reading(url, content=False):
        system, path = locate(url)
        entries = system.ls(path, detail=True)
    folders = sorted(system.unstrip_protocol(entry["name"]) for entry in entries if entry["type"] == "directory")
    return _sample(folders, count, seed) or [url]


def _sample(names: list[str], count: int, seed: int) -> list[str]:
    """A larger sample with the same seed contains the smaller, so its index is reused."""
    return [names[place] for place in np.sort(np.random.default_rng(seed).permutation(len(names))[:count])]
