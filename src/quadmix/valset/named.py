"""The named sets, `core` and `openhermes`.

Each has several sources, local and remote, which are tried in turn. What is built from one is cached under a key of the
source's state and the options, so a later call reads one file and needs no connection.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from quadmix.base.progress import log
from quadmix.errors import QuadmixError
from quadmix.io.storage import atomic, cache_dir, fingerprint
from quadmix.valset import build, items
from quadmix.valset.build import BuildSpec
from quadmix.valset.bundle import bundle_files
from quadmix.valset.download import HubPath, bundle_file, bundle_url, hub_file
from quadmix.valset.exchange import read_pt
from quadmix.valset.packing import pack, unpack
from quadmix.valset.rows import read_items
from quadmix.valset.store import SUFFIX, VERSION, read_valset, save_valset
from quadmix.valset.valset import ValSet

T = TypeVar("T")
_Builder = Callable[[Path, BuildSpec], ValSet]

# The stems of the published files' names.
FILE_STEMS = {"core": "core_22tasks", "openhermes": "openhermes_10k_assistant"}
_RULES = 2  # raise it when a change to extraction, the draw or the split makes cached sets stale
_REMEDIES = {
    "core": "Check the connection and HF_ENDPOINT, or get eval_bundle.zip elsewhere and give it as --eval-bundle.",
    "openhermes": "Check the connection and HF_ENDPOINT, or get openhermes2_5.json elsewhere, run "
    "`quadmix valset build openhermes --input FILE`, and give the file that it writes as --val-set.",
}


@dataclass(frozen=True)
class _Source:
    name: str
    kind: str  # local, download or hub
    fetch: Callable[[], AbstractContextManager[Path]]
    build: _Builder
    files: Callable[[], list[Path]] = list  # the local files whose change makes a cached set stale
    required: bool = False  # the user named it, so other data must not quietly take its place
    limit: int = 0  # the most items per task that a published copy has


def load_named(name: str, spec: BuildSpec, first: str | None, local: Path | None) -> ValSet:
    """`local` is the eval bundle, or the OpenHermes file. Sources of the kind `first` are tried first."""
    serve = partial(_serve, name=name, spec=spec)
    return _try_sources(name, first, local, serve, lambda source: _cached(source, spec).is_file())


def core_texts(first: str | None, bundle: Path | None) -> list[str]:
    """The text of every row of `core`, from the best source that a set has been built from, or can be."""

    def has_served(source: _Source) -> bool:
        return any(_stem(source).parent.glob(f"{_stem(source).name}*"))

    return _try_sources("core", first, bundle, _serve_texts, has_served)


def _try_sources(
    name: str, first: str | None, local: Path | None, serve: Callable[[_Source], T], cached: Callable[[_Source], bool]
) -> T:
    if local and not local.exists():
        raise QuadmixError(f"{local} does not exist. Check the path, or leave it out to download {name}.")
    sources = sorted(_core(local) if name == "core" else _openhermes(local), key=lambda source: source.kind != first)

    def rank(source: _Source) -> bool:
        """A remote source that failed last time is not asked again while a later one's set is in the cache."""
        return source.kind not in ("local", first) and not cached(source)

    if any(source.kind != "local" and not rank(source) for source in sources):
        sources.sort(key=rank)
    failures = []
    for source in sources:
        try:
            served = serve(source)
        except QuadmixError as error:
            if source.required:
                raise
            failures.append(f"\n- {source.name}: {error}")
            if source.kind != "local" or Path(source.name).exists():
                log.warning("%s: %s failed. %s", name, source.name, error)
            continue
        if local and source.kind != "local" and first is None:
            log.warning("%s was not read, as the Hub comes first. Give --val-source local to use it.", local)
        return served
    raise QuadmixError(f"No source could supply {name}. Tried:{''.join(failures)}\n{_REMEDIES[name]}")


def _serve(source: _Source, name: str, spec: BuildSpec) -> ValSet:
    cached = _cached(source, spec)
    with suppress(QuadmixError, FileNotFoundError):  # a damaged entry is built again
        valset = read_valset(cached)
        log.info("%s: from %s (cached)", name, source.name)
        return valset.with_metadata(source=source.name, tokenizer=spec.tokenizer.name)
    with source.fetch() as path:
        if source.limit and not 0 < spec.cap_or(source.limit) <= source.limit:
            log.warning("The published copy has at most %d items per task. More need --val-source local.", source.limit)
        valset = source.build(path, spec).with_metadata(name=name, source=source.name)
    log.info("%s: from %s", name, source.name)
    try:
        save_valset(valset, cached)
    except OSError as error:
        log.warning("%s is not cached (%s). Set QUADMIX_CACHE to a folder that can be written.", name, error)
    return valset


def _serve_texts(source: _Source) -> list[str]:
    if source.limit:
        log.warning(
            "The published copy of core has at most %d items per task, and only those are kept out of the corpus. "
            "Give --eval-bundle for all.",
            source.limit,
        )
    cached = _stem(source).with_suffix(".jsonl.zst")
    with suppress(QuadmixError, OSError):
        if texts := list(unpack(cached.read_bytes(), cached)):
            return texts
    with source.fetch() as path:
        texts = list(build.source_texts(path))
    with suppress(OSError), atomic(cached) as file:  # loading the set warns of a cache that cannot be written
        file.write_bytes(pack(texts))
    return texts


def _cached(source: _Source, spec: BuildSpec) -> Path:
    options = spec.tokenizer.fingerprint, spec.cap, spec.block_size, spec.seed
    return Path(f"{_stem(source)}-{fingerprint(options)}{SUFFIX}")


def _stem(source: _Source) -> Path:
    """The start of the path of everything that is cached from this source as it is now."""
    states = [(file.resolve(), file.stat().st_size, file.stat().st_mtime_ns) for file in source.files()]
    return cache_dir() / "valsets" / fingerprint(VERSION, _RULES, states or source.name)


def _core(bundle: Path | None) -> list[_Source]:
    published = f"liujin99/quadmix-core-22tasks/{FILE_STEMS['core']}"
    return [
        _local(bundle or Path("eval_bundle"), build.from_bundle, bundle_files, required=bundle is not None),
        _Source(bundle_url(), "download", bundle_file, build.from_bundle),
        _hub(f"{published}.parquet", _core_from_text, build.BUNDLE_CAP),
        _hub(f"{published}_tokenized.pt", _core_from_tokens, build.BUNDLE_CAP),
    ]


def _openhermes(file: Path | None) -> list[_Source]:
    published = f"liujin99/quadmix-openhermes-10k/{FILE_STEMS['openhermes']}_tokenized.pt"
    return [
        _hub(published, _openhermes_from_tokens, build.FILE_CAP),
        *([_local(file, _openhermes_from_chats, lambda file: [file], required=True)] if file else []),
        _hub("teknium/OpenHermes-2.5/openhermes2_5.json", _openhermes_from_chats),
    ]


def _local(path: Path, make: _Builder, files: Callable[[Path], list[Path]], required: bool) -> _Source:
    return _Source(str(path), "local", lambda: nullcontext(path), make, lambda: files(path), required)


def _hub(path: str, make: _Builder, limit: int = 0) -> _Source:
    file = HubPath(*path.rsplit("/", 1))
    return _Source(str(file), "hub", lambda: hub_file(file), make, limit=limit)


def _core_from_text(path: Path, spec: BuildSpec) -> ValSet:
    # The published LSAT answers keep the bracket of their label "A.)".
    mended = (
        item._replace(continuation=item.continuation.removeprefix(" )")) if item.task == "agi_eval_lsat_ar" else item
        for item in read_items(path, "core", sources=False)
    )
    return build.from_items(mended, path, spec, build.BUNDLE_CAP, {})


def _core_from_tokens(path: Path, spec: BuildSpec) -> ValSet:
    return build.adapt(read_pt(path, "core"), spec, afresh=True)


def _openhermes_from_tokens(path: Path, spec: BuildSpec) -> ValSet:
    valset = build.adapt(read_pt(path, "openhermes"), spec)
    return replace(valset, task=np.zeros_like(valset.task), tasks=("openhermes",), categories=("openhermes",))


def _openhermes_from_chats(path: Path, spec: BuildSpec) -> ValSet:
    chats = read_items(path, "openhermes", items.chat)
    return build.from_items(chats, path, spec, build.FILE_CAP, {}, sample=True)
