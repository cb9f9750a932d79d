"""The product's own file format for a set: safetensors, without padding."""

from pathlib import Path

import numpy as np
import orjson
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from quadmix.errors import QuadmixError
from quadmix.storage import atomic
from quadmix.valset.valset import ValSet

SUFFIX = ".valset"
VERSION = 1
MARK = "quadmix_valset"  # the key of our metadata, in every format that a set is written in
_PLAIN = ("tokens", "offsets", "task", "held_out", "passage")
_MASKS = ("scored", "answer")


def save_valset(valset: ValSet, path: Path) -> None:
    arrays = {name: np.ascontiguousarray(getattr(valset, name)) for name in _PLAIN}
    arrays |= {name: np.packbits(getattr(valset, name)) for name in _MASKS}
    arrays["item_id"] = np.frombuffer(orjson.dumps(valset.ids()), dtype=np.uint8)
    header = {"version": VERSION, "tasks": valset.tasks, "categories": valset.categories, "metadata": valset.metadata}
    with atomic(path) as partial:
        partial.write_bytes(save(arrays, {MARK: orjson.dumps(header).decode()}))


def check_version(version: int, path: Path) -> None:
    if version > VERSION:
        raise QuadmixError(f"{path} was written by a newer quadmix. Upgrade quadmix, or build the set again.")


def read_valset(path: Path) -> ValSet:
    try:
        with safe_open(path, "numpy") as file:
            header = orjson.loads(file.metadata()[MARK])
            check_version(header["version"], path)
            arrays = {name: file.get_tensor(name) for name in _PLAIN}
            for name in _MASKS:
                arrays[name] = np.unpackbits(file.get_tensor(name), count=len(arrays["tokens"])).view(bool)
            return ValSet(
                **arrays,
                item_id=np.array(orjson.loads(file.get_tensor("item_id").tobytes()), dtype=object),
                tasks=tuple(header["tasks"]),
                categories=tuple(header["categories"]),
                metadata=header["metadata"],
            )
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise QuadmixError(f"{path} is not a whole validation set ({error}). Build the set again.") from None
