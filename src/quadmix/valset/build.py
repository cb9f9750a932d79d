"""A set from something on this machine: a bundle, files of items, or a set that is tokenised already."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from quadmix.errors import QuadmixError
from quadmix.progress import log
from quadmix.tokenizer import Tokenizer
from quadmix.valset import rows, store
from quadmix.valset.bundle import CORE_CATEGORIES, bundle_items, bundle_tasks, is_bundle
from quadmix.valset.draw import cap_documents, draw
from quadmix.valset.encode import encode, fit_to_block, retokenise
from quadmix.valset.exchange import own_tokenizer, read_pt
from quadmix.valset.items import Item
from quadmix.valset.valset import ValSet

BUNDLE_CAP = 5000
FILE_CAP = 10_000
_TOKENISED = (store.SUFFIX, ".pt")


@dataclass(frozen=True)
class Settings:
    tokenizer: Tokenizer
    cap: int | None  # None is the source's own default, and 0 is all
    block_size: int
    seed: int

    def cap_or(self, default: int) -> int:
        return default if self.cap is None else self.cap


def from_path(path: Path, settings: Settings) -> ValSet:
    if not path.exists():
        raise QuadmixError(
            f"{path} does not exist. A validation set is core, openhermes, a file, a folder or a Hub URL "
            "(hf://datasets/OWNER/NAME)."
        )
    if is_bundle(path):
        return from_bundle(path, settings)
    if path.is_dir():
        names = pick_files([file.name for file in sorted(path.iterdir()) if file.is_file()], path)
        if not names[0].lower().endswith(_TOKENISED):
            return from_files([path / name for name in names], path, settings)
        path = path / names[0]
    if path.suffix.lower() in _TOKENISED:
        return adapt(read_tokenised(path, set_name(path)), settings)
    return from_files([path], path, settings)


def pick_files(names: Sequence[str], folder: object) -> list[str]:
    """The one tokenised set among `names`, or else every file of items."""
    names = [name for name in names if not Path(name).name.startswith(".")]
    for suffix in _TOKENISED:
        if found := [name for name in names if name.lower().endswith(suffix)]:
            if len(found) > 1:
                raise QuadmixError(f"{folder} holds several sets ({', '.join(found)}). Name one of them.")
            return found
    if found := [name for name in names if rows.is_readable(name)]:
        return found
    raise QuadmixError(f"{folder} holds no core.yaml, set or file of items. Name a file, or an eval bundle.")


def set_name(path: Path) -> str:
    return (path.resolve().name if path.is_dir() else rows.stem(path.name)).removesuffix("_tokenized")


def from_bundle(path: Path, settings: Settings) -> ValSet:
    tasks = bundle_tasks(path)
    categories = {task.label: task.category for task in tasks}
    valset = from_items(bundle_items(tasks), path, settings, BUNDLE_CAP, categories)
    if missing := [task.label for task in tasks if task.label not in valset.tasks]:
        log.warning("These tasks have no item to score, and are left out: %s.", ", ".join(missing))
    return valset.with_metadata(empty_tasks=missing)


def from_files(files: list[Path], source: Path, settings: Settings) -> ValSet:
    """Rows without a task column go under their file's name."""
    if empty := [file for file in files if file.is_file() and not file.stat().st_size]:
        raise QuadmixError(f"{empty[0]} has no bytes, as after a failed copy. Replace or remove it.")
    categories: dict[str, str] = {}
    # With several files, a task's rows may lie in any of them, so an id needs the file too.
    items = chain.from_iterable(
        (
            item._replace(id=f"{file.name}:{item.id}") if len(files) > 1 else item
            for item in rows.read_items(file, rows.stem(file.name), categories=categories)
        )
        for file in files
    )
    valset = from_items(items, source, settings, FILE_CAP, categories)
    if settings.cap is None and max(valset.metadata["available"].values()) > FILE_CAP:
        log.info("%s is capped at %d items per task. Give --num-samples-per-task 0 for all.", source, FILE_CAP)
    return valset


def from_items(
    items: Iterable[Item], source: Path, settings: Settings, default_cap: int, categories: Mapping[str, str]
) -> ValSet:
    """`categories` may fill as `items` is read."""
    cap = settings.cap_or(default_cap)
    drawn = draw(items, cap, settings.seed)
    metadata = {"name": set_name(source), "source": str(source), "cap": cap, "seed": settings.seed}
    valset = encode(drawn, settings.tokenizer, CORE_CATEGORIES | dict(categories), metadata)
    valset = valset.with_metadata(assistant_turns=all(item.assistant_turn for item in drawn.items))
    return fit_to_block(valset, settings.block_size)


def read_tokenised(path: Path, name: str) -> ValSet:
    if path.suffix.lower() == ".pt":
        return read_pt(path, name)
    valset = store.read_valset(path)
    return replace(valset, metadata={"name": name, "source": str(path), "strategy": "continuation"} | valset.metadata)


def adapt(valset: ValSet, settings: Settings, afresh: bool = False) -> ValSet:
    """A tokenised set under these settings. Its tokens are kept only if they are the wanted tokenizer's."""
    if settings.cap:
        valset = valset.take(cap_documents(valset.task, valset.tasks, valset.held_out, settings.cap, settings.seed))
        valset = valset.with_metadata(cap=settings.cap, seed=settings.seed)
    tokenizer = settings.tokenizer
    if afresh or valset.metadata.get("tokenizer_fingerprint") != tokenizer.fingerprint:
        old = own_tokenizer(valset, valset.metadata["tokenizer"])
        if afresh or old.fingerprint != tokenizer.fingerprint:
            log.info("%s is tokenised afresh, with %s.", valset.metadata["source"], tokenizer.name)
            valset = retokenise(valset, old, tokenizer)
    valset = replace(valset, tokens=valset.tokens.astype(tokenizer.dtype, copy=False))
    valset = valset.with_metadata(tokenizer=tokenizer.name, tokenizer_fingerprint=tokenizer.fingerprint)
    return fit_to_block(valset, settings.block_size)
