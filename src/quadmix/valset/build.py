"""Building a set from a local path: an eval bundle, files of items, or a set that is tokenised already.

Items are read, split, sampled to the cap, tokenised and cut to the block size, in that order. A tokenised set keeps its
split, and is decoded only if another tokenizer is wanted.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from quadmix.base.messages import first_few
from quadmix.base.names import stem, suffix
from quadmix.base.progress import log
from quadmix.errors import QuadmixError
from quadmix.io.output import read_outputs
from quadmix.io.tables import FORMATS
from quadmix.tokenizer import Tokenizer
from quadmix.valset import rows, store
from quadmix.valset.bundle import CORE_CATEGORIES, bundle_items, bundle_tasks, is_bundle
from quadmix.valset.draw import cap_documents, draw
from quadmix.valset.encode import encode, fit_to_block, retokenise
from quadmix.valset.exchange import own_tokenizer, read_pt
from quadmix.valset.items import Item
from quadmix.valset.packing import pack
from quadmix.valset.parquet import is_export, parquet_texts, read_parquet
from quadmix.valset.split import keep_sides, split_of
from quadmix.valset.valset import ValSet

BUNDLE_CAP = 5000
FILE_CAP = 10_000
_SAVED_DATASET = re.compile(r"data-\d+-of-\d+\.arrow$")  # what `save_to_disk` writes, beside descriptions and caches
_TOKENISED = (store.SUFFIX, ".pt")
_DATA_SUFFIXES = {*FORMATS, *_TOKENISED, ".arrow", ".feather", ".xlsx", ".xls", ".xml", ".pkl", ".zip", ".tar", ".tgz"}


@dataclass(frozen=True)
class BuildSpec:
    tokenizer: Tokenizer
    cap: int | None  # None is the source's own default, and 0 is all
    block_size: int
    seed: int
    columns: Mapping[str, str] | None = None  # the user's names for the columns of a file of items

    def cap_or(self, default: int) -> int:
        return default if self.cap is None else self.cap


def from_path(path: Path, spec: BuildSpec) -> ValSet:
    if path.exists() and is_bundle(path):
        return from_bundle(path, spec)
    files = _files(path)
    if files[0].suffix.lower() in _TOKENISED:
        return adapt(_read_tokenised(files[0]), spec)
    if len(files) == 1 and is_export(files[0]):
        return adapt(read_parquet(files[0], spec.tokenizer, _set_name(path)), spec)
    return _from_files(files, path, spec)


def source_texts(path: Path, columns: Mapping[str, str] | None = None) -> Iterator[str]:
    """The text of every row of the set at `path`, without tokenising it."""
    if path.exists() and is_bundle(path):
        yield from (item.source for item in bundle_items(bundle_tasks(path)))
        return
    for file in _files(path):
        if file.suffix.lower() in _TOKENISED:
            if (valset := _read_tokenised(file)).protected is None:
                _warn_of_decoded_text(file.name)
                own_tokenizer(valset)  # in another, the text would be nonsense
            yield from valset.protected_texts()
        elif is_export(file):
            yield from parquet_texts(file)
        else:
            yield from (item.source for item in rows.read_items(file, stem(file.name), columns=columns))


@cache
def _warn_of_decoded_text(name: str) -> None:
    log.warning(
        "%s does not carry its source's rows, so only its own documents are kept out of the corpus. To keep out "
        "every item whole, give the source, or build the set from it again.",
        name,
    )


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise QuadmixError(
            f"{path} does not exist. A validation set is core, openhermes, a file, a folder or a Hub URL "
            "(hf://datasets/OWNER/NAME)."
        )
    files = [path]
    if path.is_dir():
        names = [file.name for file in sorted(path.iterdir()) if file.is_file()]
        files = [path / name for name in pick_files(names, path)]
        # A built set stands for its source and its other formats, which have its name.
        built = _set_name(files[0]) if files[0].suffix.lower() in _TOKENISED else None
        others = set() if _SAVED_DATASET.search(files[0].name) else set(_data_files(path)) - set(files)
        if unread := sorted(str(file) for file in others if (file.parent, _set_name(file)) != (path, built)):
            raise QuadmixError(
                f"{path} holds data that would not be read: {first_few(unread)}. A folder gives its one built set, or "
                f"else its own {', '.join(FORMATS)} files, without subfolders. Name each file or subfolder as a set of "
                "its own, or move out what is no part of the target."
            )
    if empty := [file for file in files if file.is_file() and not file.stat().st_size]:
        raise QuadmixError(f"{empty[0]} has no bytes, as after a failed copy. Replace or remove it.")
    return files


def _data_files(folder: Path) -> Iterator[Path]:
    """The files at any depth that look like data, except hidden ones and those in quadmix's output folders."""
    for entry in folder.iterdir():
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            if not read_outputs(entry) and not folder.resolve().is_relative_to(entry.resolve()):  # a link back
                yield from _data_files(entry)
        elif suffix(entry.name.removesuffix(".xz").removesuffix(".lz4")) in _DATA_SUFFIXES:
            yield entry


def pick_files(names: Sequence[str], folder: object) -> list[str]:
    """The one tokenised set among `names`, or else every file of items."""
    names = [name for name in names if not Path(name).name.startswith(".")]
    if any(Path(name).name == "state.json" for name in names) and (saved := list(filter(_SAVED_DATASET.search, names))):
        return saved
    for ending in _TOKENISED:
        if found := [name for name in names if name.lower().endswith(ending)]:
            if len(found) > 1:
                raise QuadmixError(f"{folder} holds several sets ({', '.join(found)}). Name one of them.")
            return found
    if found := [name for name in names if rows.is_readable(name)]:
        return found
    raise QuadmixError(f"{folder} holds no core.yaml, set or file of items. Name a file, or an eval bundle.")


def _set_name(path: Path) -> str:
    return (path.resolve().name if path.is_dir() else stem(path.name)).removesuffix("_tokenized")


def from_bundle(path: Path, spec: BuildSpec) -> ValSet:
    tasks = bundle_tasks(path)
    categories = {task.label: task.category for task in tasks}
    valset = from_items(bundle_items(tasks, sources=False), path, spec, BUNDLE_CAP, categories)
    if missing := [task.label for task in tasks if task.label not in valset.tasks]:
        log.warning("These tasks have no item to score, and are left out: %s.", ", ".join(missing))
    return valset.with_metadata(empty_tasks=missing)


def _from_files(files: list[Path], source: Path, spec: BuildSpec) -> ValSet:
    """Rows without a task column go under their file's name."""
    categories: dict[str, str] = {}
    # With several files, a task's rows may lie in any of them, so an id needs the file too.
    items = (
        item._replace(id=f"{file.name}:{item.id}") if len(files) > 1 else item
        for file in files
        for item in rows.read_items(file, stem(file.name), categories=categories, columns=spec.columns, sources=False)
    )
    valset = from_items(items, source, spec, FILE_CAP, categories)
    if spec.cap is None and max(valset.metadata["available"].values()) > FILE_CAP:
        log.info("%s is capped at %d items per task. Give --num-samples-per-task 0 for all.", source, FILE_CAP)
    return valset


def from_items(
    items: Iterable[Item], path: Path, spec: BuildSpec, cap: int, categories: Mapping[str, str], sample: bool = False
) -> ValSet:
    """`cap` is the default, and `categories` may fill as `items` is read. A `sample` protects only what it draws."""
    cap = spec.cap_or(cap)
    drawn = draw(items, cap, spec.seed)
    metadata = {"name": _set_name(path), "source": str(path), "cap": cap, "seed": spec.seed}
    valset = encode(drawn, spec.tokenizer, CORE_CATEGORIES | dict(categories), metadata)
    valset = valset.with_metadata(assistant_turns=all(item.assistant_turn for item in drawn.items))
    if sample:
        valset = replace(valset, protected=pack(item.source for item in drawn.items), held_out_ids=None)
    return fit_to_block(valset, spec.block_size)


def _read_tokenised(path: Path) -> ValSet:
    name = _set_name(path)
    if path.suffix.lower() == ".pt":
        return read_pt(path, name)
    valset = store.read_valset(path)
    return replace(valset, metadata={"name": name, "source": str(path), "strategy": "continuation"} | valset.metadata)


def adapt(valset: ValSet, spec: BuildSpec, afresh: bool = False) -> ValSet:
    """A tokenised set as `spec` wants it. Its tokens are kept only if they are the wanted tokenizer's."""
    if valset.metadata.get("split_by_passage"):  # as version 1 was, so its sides may share n-grams
        texts = map(own_tokenizer(valset).text, np.split(valset.tokens, valset.offsets[1:-1]))
        valset = replace(valset, **keep_sides(texts, split_of(valset), valset.task)._asdict())
        valset = valset.with_metadata(split_by_passage=False)
    if spec.cap:
        valset = valset.take(cap_documents(valset, spec.cap, spec.seed))
        valset = valset.with_metadata(cap=spec.cap, seed=spec.seed)
    tokenizer = spec.tokenizer
    if afresh or valset.metadata.get("tokenizer_fingerprint") != tokenizer.fingerprint:
        old = own_tokenizer(valset)
        if afresh or old.fingerprint != tokenizer.fingerprint:
            log.info("%s is tokenised afresh, with %s.", valset.metadata["source"], tokenizer.name)
            valset = retokenise(valset, old, tokenizer)
    valset = replace(valset, tokens=valset.tokens.astype(tokenizer.dtype, copy=False))
    valset = valset.with_metadata(tokenizer=tokenizer.name, tokenizer_fingerprint=tokenizer.fingerprint)
    return fit_to_block(valset, spec.block_size)
