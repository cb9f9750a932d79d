"""The entry points: from the names that a user gives to one set that is ready to score, or to its protected texts.

A name is `core` or `openhermes` (see `named`), a Hub URL or a path (see `build`). Several sets are joined into one.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from quadmix.base.names import Names, each_once
from quadmix.config import defaults
from quadmix.errors import QuadmixError
from quadmix.tokenizer import load_tokenizer
from quadmix.valset import rows
from quadmix.valset.build import FILE_CAP, BuildSpec, from_path, pick_files, source_texts
from quadmix.valset.download import HubPath, hub_file, hub_listing, parse_hub_url
from quadmix.valset.named import FILE_STEMS, core_texts, load_named
from quadmix.valset.packing import pack
from quadmix.valset.split import Split, keep_sides
from quadmix.valset.valset import ValSet, offsets_of


def load_valset(
    names: Names,
    *,
    tokenizer: str = defaults.TOKENIZER,
    eval_bundle: Path | None = None,
    cap: int | None = None,
    block_size: int = defaults.BLOCK_SIZE,
    seed: int = 0,
    source: str | None = None,
    strategy: str | None = None,
    openhermes_file: Path | None = None,
    columns: Mapping[str, str] | None = None,
) -> ValSet:
    """Each name is `core`, `openhermes`, a path or a Hub URL. `cap` is per task; None is each set's own, 0 is all."""
    spec = BuildSpec(load_tokenizer(tokenizer), cap, block_size, seed, columns)
    local = {"core": eval_bundle and Path(eval_bundle), "openhermes": openhermes_file and Path(openhermes_file)}
    sets = []
    for name in each_once(names):
        if name.lower() in FILE_STEMS:
            sets.append(load_named(name.lower(), spec, source, local[name.lower()]))
        elif "://" in name:
            with hub_file(file := _hub_path(name)) as path:
                sets.append(from_path(path, spec).with_metadata(source=str(file)))
        else:
            sets.append(from_path(Path(name).expanduser(), spec))
    return join(sets).with_strategy(strategy) if strategy else join(sets)


def load_uncapped(names: Names, **options: Any) -> ValSet:
    """Every test item. OpenHermes is training data, so only its sample counts."""
    sets = [load_valset(name, cap=None if name.lower() == "openhermes" else 0, **options) for name in each_once(names)]
    return join(sets)


def protected_texts(names: Names, **options: Any) -> list[str]:
    """What a corpus must not overlap: the `Item.source` of every row. The options are those of `load_valset`."""
    return list(stream_protected(names, **options))


def stream_protected(names: Names, *, cap: int | None = None, **options: Any) -> Iterator[str]:
    """OpenHermes is training data, so only its sample counts, which a `cap` can enlarge. No other set is capped."""
    source = options.get("source")
    for name in each_once(names):
        if name.lower() == "core":
            yield from core_texts(source, Path(bundle) if (bundle := options.get("eval_bundle")) else None)
        elif name.lower() == "openhermes":
            sample: dict[str, Any] = options | {"block_size": defaults.BLOCK_SIZE}
            larger = cap == 0 or (cap or 0) > FILE_CAP
            yield from load_valset(name, cap=cap if larger else None, **sample).protected_texts()
        elif "://" in name:
            with hub_file(_hub_path(name)) as path:
                yield from source_texts(path, options.get("columns"))
        else:
            yield from source_texts(Path(name).expanduser(), options.get("columns"))


def _hub_path(url: str) -> HubPath:
    file = parse_hub_url(url)
    if not (rows.is_readable(file.path) or file.path.lower().endswith((".pt", ".valset", ".zip"))):
        found = pick_files(hub_listing(file), url)
        if len(found) > 1:
            raise QuadmixError(f"{url} holds several files ({', '.join(found[:10])}). Add one's name to the URL.")
        file = replace(file, path=found[0])
    return file


def join(sets: list[ValSet]) -> ValSet:
    """Sets in one tokenizer as one. A task that several have takes its set's name, or else its number, in front.

    Each keeps its held-out items, and the search loses what overlaps those of another set.
    """
    if len(sets) == 1:
        return sets[0]
    uses = Counter(task for valset in sets for task in valset.tasks)
    names = [valset.metadata["name"] for valset in sets]
    prefixes = names if len(set(names)) == len(names) else [str(index + 1) for index in range(len(sets))]
    tasks: list[str] = []
    available: dict[str, int] = {}
    task, ids = [], []
    for prefix, valset in zip(prefixes, sets, strict=True):
        renamed = {name: f"{prefix}:{name}" if uses[name] > 1 else name for name in valset.tasks}
        shared = np.array([uses[name] > 1 for name in valset.tasks])[valset.task]
        ids.append(np.where(shared, f"{prefix}:" + valset.item_id, valset.item_id))
        task.append(valset.task + len(tasks))
        tasks += renamed.values()
        available |= {renamed.get(name, name): n for name, n in valset.metadata.get("available", {}).items()}

    def joined(field: str) -> np.ndarray:
        return np.concatenate([getattr(valset, field) for valset in sets])

    def each(key: str, default: object = 0) -> list:
        return [valset.metadata.get(key, default) for valset in sets]

    strategies = set(each("strategy"))
    texts = (text for valset in sets for text in valset.texts())
    origin = np.repeat(np.arange(len(sets)), list(map(len, sets)))
    split = keep_sides(texts, Split(*map(joined, Split._fields)), np.concatenate(task), origin)
    protected = None
    if any(valset.protected for valset in sets):
        protected = b"".join(valset.protected or pack(valset.texts()) for valset in sets)
    return ValSet(
        tokens=joined("tokens"),
        scored=joined("scored"),
        offsets=offsets_of(np.concatenate([np.diff(valset.offsets) for valset in sets])),
        task=np.concatenate(task),
        tasks=tuple(tasks),
        categories=tuple(category for valset in sets for category in valset.categories),
        metadata={key: sets[0].metadata[key] for key in ("tokenizer", "tokenizer_fingerprint")}
        | {
            "name": "+".join(names),
            "source": " + ".join(each("source")),
            "strategy": each("strategy")[0] if len(strategies) == 1 else "continuation",
            "block_size": max(each("block_size")),
            "available": available,
            "dropped": sum(each("dropped")),
            "cut": sum(each("cut")),
            "empty_tasks": [name for listed in each("empty_tasks", []) for name in listed],
            "tokenised_elsewhere": any(each("tokenised_elsewhere")),
            "assistant_turns": all(each("assistant_turns")),
        },
        answer=joined("answer" if len(strategies) == 1 else "scored"),
        **split._asdict(),
        item_id=np.concatenate(ids),
        options=joined("options"),
        solution=joined("solution"),
        protected=protected,
    )
