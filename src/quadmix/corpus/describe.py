"""From the user's options to a `CorpusSpec`: list each source's files, then settle its columns.

An option that is given for all sources applies to those that have the column. Finding out which they are reads the
footer or the first rows of one shard of each source.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from unicodedata import normalize
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from quadmix.base.credentials import public
from quadmix.base.messages import listed, nearest
from quadmix.base.names import Names, as_list, each_once, split_chain, stem, suffix
from quadmix.base.progress import log
from quadmix.corpus import sidefiles
from quadmix.corpus.presets import PRESETS, Preset
from quadmix.corpus.shards import Files, columns_in, find_by_folder, find_shards, real_path
from quadmix.corpus.spec import CorpusSpec, Criterion, Source, group_files
from quadmix.errors import QuadmixError
from quadmix.io import input_limits
from quadmix.io.tables import SHARD_FORMATS
from quadmix.io.tables.columns import leaves, no_such_column, resolve
from quadmix.io.tables.files import BadShard, Shard, forget_listings, is_remote, locate, reading

QUICK_SHARDS = 2
_SHARDS_TO_PROBE = 8  # before a source counts as unreadable, or a column as misspelt

Quality = Sequence[str] | Mapping[str, str] | str | None  # COLUMN[:low] for each score, or by the criterion's name
BySource = Mapping[str, Mapping[str, Any]]  # the keys of `SourceOptions`, by the source's name


def describe_corpus(
    corpus: Names | None,
    *,
    text: Names | None = None,
    domain: str | None = None,
    quality: Quality = (),
    preset: str | None = None,
    sources: BySource | None = None,
    recorded: Mapping[str, Any] | None = None,
    **files: Any,
) -> CorpusSpec:
    """`find_corpus`, whose keywords `files` are, and then `with_columns`."""
    texts = [*as_list(text), *(entry["text"] for entry in (recorded or {}).get("sources", {}).values())]
    spec = find_corpus(corpus, text=texts, sources=sources, **files)
    columns = {"text": text, "domain": domain, "quality": quality, "preset": preset}
    return with_columns(spec, columns, sources, recorded)


def find_corpus(
    corpus: Names | None,
    *,
    text: Names | None = None,
    sources: BySource | None = None,
    by_folder: bool = False,
    max_shards: int | None = None,
    seed: int = 0,
    quick: bool = False,
    exclude: Path | None = None,
) -> CorpusSpec:
    """The files, with no columns yet. `max_shards` is for each source. Files under `exclude` are not input."""
    sources, given = sources or {}, _public_paths(corpus)
    paths = {name: _public_paths(entry["path"]) for name, entry in sources.items() if entry.get("path")}
    if not (given or paths):
        raise QuadmixError("CORPUS is needed. Name its files, folders, globs or URLs, or give --source NAME=PATH.")
    texts = each_once(
        [*as_list(text), "text", *(name for own in sources.values() for name in as_list(own.get("text")))]
    )

    def source_of(name: str, own: list[str], found: Files | None = None) -> tuple[Source, list[str]]:
        urls = {path: url for path in own if path in PRESETS and (url := PRESETS[path].url)}
        remote = urls or any(is_remote(path.removeprefix("file://")) for path in own)
        most = QUICK_SHARDS if quick and max_shards is None and remote else max_shards
        if found is None:
            own = [path for path in own if path not in urls]
            forget_listings([*own, *urls.values()])
            own += [
                path for url in urls.values() for path in ([url] if most is None else _some_folders(url, most, seed))
            ]
            found = find_shards(own, texts, exclude)
        shards = found.shards
        if most is not None and most < len(groups := group_files(shards, found.base, found.roots)):
            log.info("Using a sample of %d shards%s. --max-shards sets how many.", most, name and f" of {name}")
            shards = [path for group in _sample(groups, most, seed) for path in group]
        return Source(name, tuple(shards), found.base, preset=next(iter(urls), None)), found.roots

    if not (by_folder or sources):
        source, roots = source_of("", given)
        return CorpusSpec(source.shards, preset=source.preset, roots=tuple(roots), base=source.base)
    if by_folder and len(given) == 1:
        forget_listings(given)
        found = [source_of(_name(name), given, own) for name, own in find_by_folder(given[0], texts, exclude).items()]
    else:  # as a shell expands sources/*
        found = [source_of(_name(path), [path]) for path in given]
    found += [source_of(name, own) for name, own in paths.items()]
    named = sorted((source for source, _ in found), key=lambda source: source.name)
    _check_sources(named, sources)
    roots = sorted({root for _, own in found for root in own})
    return CorpusSpec(tuple(path for own in named for path in own.shards), roots=tuple(roots), sources=tuple(named))


def _public_paths(given: Names | None) -> list[str]:
    paths = list(map(public, each_once(given)))
    if len(set(paths)) < len(paths):
        raise QuadmixError(
            f"{Counter(paths).most_common(1)[0][0]} is given twice, with different queries or passwords, which are "
            "no part of a shard's name. Give it once, or download the files first."
        )
    return paths


def _name(path: str) -> str:
    """A source's name from its path: that of the last folder or file before any wildcard; for KEY=VALUE, the value."""
    path = split_chain(path)[0]
    path = path.partition("*")[0].rpartition("/")[0] if "*" in path else path
    name = Path(path).name if Path(path).name not in ("", "..") else Path(path).resolve().name
    name = stem(name) if suffix(name) in SHARD_FORMATS else name
    return normalize("NFC", unquote(name.rpartition("=")[2]).replace("/", "_") or name)


def _check_sources(found: Sequence[Source], described: Iterable[str]) -> None:
    names = [source.name for source in found]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise QuadmixError(f"Two sources are called {twice[0]!r}. Name each with --source NAME=PATH.")
    if unknown := [name for name in described if name not in names]:
        raise QuadmixError(
            f"The source {unknown[0]!r} has no path, and is none of {listed(names, 30)}.{nearest(unknown[0], names)} "
            "Give it a path, or give --by-folder and name it after its folder."
        )
    owners: dict[str, str] = {}
    for source in found:
        for path in source.shards:
            if (owner := owners.setdefault(real_path(path), source.name)) != source.name:
                raise QuadmixError(f"{path} is in both {owner!r} and {source.name!r}. Give each file to one source.")


def with_columns(
    spec: CorpusSpec,
    given: Mapping[str, Any],
    sources: BySource | None = None,
    recorded: Mapping[str, Any] | None = None,
) -> CorpusSpec:
    """`given` has the options text, domain, quality and preset. `recorded` are the columns in a recipe.

    A source's own entry wins over `given`, that over the recipe, and any option over a preset.
    """
    given, recorded = {key: value for key, value in given.items() if value}, recorded or {}
    texts = as_list(given.get("text", recorded.get("text"))) or ["text"]
    if not spec.sources:
        source = _with_options(Source(preset=spec.preset), given | {"text": texts})
        text = _probe(spec.stat(), texts)[0] if texts[1:] else texts[0]
        return replace(spec, text=text, domain=source.domain, quality=source.quality, preset=source.preset)

    saved, shards, settled = recorded.get("sources", {}), spec.stat(), []
    shared = {"text": [*texts, *(entry["text"] for entry in saved.values())], "quality": recorded.get("quality")}
    for source in spec.sources:
        own = {key: value for key, value in (sources or {}).get(source.name, {}).items() if value is not None}
        options = shared | saved.get(source.name, {}) | given | own
        source = _with_options(source, options)
        text, schema = _probe([shard for shard in shards if shard.source == source.name], as_list(options["text"]))
        named = _with_options(Source(), own).columns[1:]  # these it must have, as those that it had for the recipe
        if before := saved.get(source.name):
            named += [name for name in _with_options(Source(), before).columns if name not in before["optional"]]
        lacking = [name for name in source.columns[1:] if name not in named and not _has(source, schema, name)]
        settled.append(replace(source, text=text, optional=tuple(lacking)))
    _check_some_source_has(_with_options(Source(), given if saved else shared | given).columns[1:], settled, shards)

    tables = {source.text for source in settled if any(suffix(path) in SHARD_FORMATS for path in source.shards)}
    text = tables.pop() if len(tables) == 1 else "text" if "." in texts[0] else texts[0]
    return replace(spec, text=text, quality=_all_criteria(settled), sources=tuple(settled))


def _with_options(source: Source, options: Mapping[str, Any]) -> Source:
    if (preset := options.get("preset") or source.preset) and preset not in PRESETS:
        raise QuadmixError(f"There is no preset {preset!r}. Choose from {', '.join(PRESETS)}.")
    layout = PRESETS[preset] if preset else Preset({})
    domain = options.get("domain") or layout.domain
    renames = domain is not None and domain == layout.domain
    quality = _criteria(options.get("quality"), layout.quality)
    return replace(source, domain=domain, quality=quality, preset=preset if renames else None)


def _probe(shards: Sequence[Shard], texts: Sequence[str]) -> tuple[str, pa.Schema]:
    """The first of `texts` that the first readable shard has, and its columns. A bad shard is reported later."""
    for shard in shards[:_SHARDS_TO_PROBE]:
        schema = None
        for text in texts:  # a CSV file's header is found by it
            with suppress(BadShard):
                if resolve(schema := columns_in(shard, text), text):
                    return text, schema
        if schema:
            raise no_such_column(shard.path, " or ".join(each_once(texts)), schema)
    return texts[0], pa.schema([])


def _has(source: Source, schema: pa.Schema, column: str) -> bool:
    if sidefiles.is_side(column):
        return "/documents/" in source.shards[0]
    return resolve(schema, column) is not None


def _check_some_source_has(columns: Sequence[str], sources: Sequence[Source], shards: Sequence[Shard]) -> None:
    """JSON rows may leave a field out, so more shards are read before a column counts as misspelt."""
    for column in columns:
        takers = [source for source in sources if column in source.columns]
        if takers and all(column in source.optional for source in takers):
            schemas = [
                _probe([shard], [source.text])[1]
                for source in takers
                for shard in [shard for shard in shards if shard.source == source.name][:_SHARDS_TO_PROBE]
            ]
            if not any(resolve(schema, column) for schema in schemas):
                names = each_once([name for schema in schemas for name, _ in leaves(schema)])
                raise QuadmixError(
                    f"No source has a column {column!r}. They have {listed(names, 30)}. Name one of these with "
                    "--domain or --quality."
                )


def _all_criteria(sources: Sequence[Source]) -> tuple[Criterion, ...]:
    criteria: dict[str, Criterion] = {}
    for source in sources:
        for criterion in source.quality:
            if criteria.setdefault(criterion.name, criterion).low != criterion.low:
                raise QuadmixError(
                    f"In {source.name!r}, the score {criterion.name!r} points the other way than in another source. "
                    "Give it one direction, or a name of its own there, as in `quality: {NAME: COLUMN}`."
                )
    _check_count(len(criteria))
    return tuple(criteria.values())


def _criteria(options: Quality, known: dict[str, str]) -> tuple[Criterion, ...]:
    """`known` are the preset's criteria, which an option may name by criterion or by column."""
    given = list(options.items()) if isinstance(options, Mapping) else [("", option) for option in as_list(options)]
    _check_count(len(given))
    names = {column: name for name, column in known.items()}
    criteria: list[Criterion] = []
    for name, option in given or known.items():
        column, _, direction = option.rpartition(":")
        if not column or direction.lower() not in ("low", "high"):
            column, direction = option, "high"
        column = known.get(column, column)
        name = name or names.get(column) or sidefiles.short_name(column)
        if name in (criterion.name for criterion in criteria):
            raise QuadmixError(f"--quality names {name!r} twice. Give each score once.")
        criteria.append(Criterion(name, column, direction.lower() == "low"))
    return tuple(criteria)


def _check_count(criteria: int) -> None:
    if criteria > input_limits.CRITERIA:
        raise QuadmixError(f"--quality names {criteria:,} scores. Give up to {input_limits.CRITERIA}.")


def _some_folders(url: str, count: int, seed: int) -> list[str]:
    """Sample a named corpus's folders first, since listing all its files would take minutes."""
    with reading(url, content=False):
        system, path = locate(url)
        entries = system.ls(path, detail=True)
    folders = sorted(system.unstrip_protocol(entry["name"]) for entry in entries if entry["type"] == "directory")
    return _sample(folders, count, seed) or [url]


def _sample(names: list[Any], count: int, seed: int) -> list[Any]:
    """A larger sample with the same seed contains the smaller, so its index is reused."""
    return [names[index] for index in np.sort(np.random.default_rng(seed).permutation(len(names))[:count])]
