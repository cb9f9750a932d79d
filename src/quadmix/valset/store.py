"""The `.valset` file: a set's arrays as safetensors, without padding, and its names in a JSON header.

Masks are stored as bits, and the fields that version 2 added as zstd. Nothing is pickled.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import orjson
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from quadmix.errors import QuadmixError
from quadmix.io.storage import atomic
from quadmix.valset.packing import expand, pack, shorten, unpack
from quadmix.valset.valset import ValSet

SUFFIX = ".valset"
VERSION = 2
MARK = "quadmix_valset"  # the key of our metadata, in every format that a set is written in
_PLAIN = ("tokens", "offsets", "task", "held_out", "passage")
_MASKS = ("scored", "answer")
EXTRAS = ("excluded", "options", "held_out_ids", "solution", "protected")  # since version 2; the last two may be absent


def packed_extras(valset: ValSet) -> dict[str, bytes]:
    extras = {
        "excluded": pack([np.flatnonzero(valset.excluded).tolist()]),
        "options": pack(map(shorten, valset.options)),
        "held_out_ids": pack([valset.held_out_ids]),
        "solution": pack(valset.solution) if any(valset.solution) else None,
        "protected": valset.protected,
    }
    return {name: packed for name, packed in extras.items() if packed is not None}


def with_extras(valset: ValSet, version: int, packed: Mapping[str, bytes], path: Path) -> ValSet:
    if version == 1:
        return valset.with_metadata(split_by_passage=True)
    (excluded,), (held_out_ids,) = unpack(packed["excluded"], path), unpack(packed["held_out_ids"], path)
    return replace(
        valset,
        excluded=np.isin(np.arange(len(valset)), excluded),
        options=np.fromiter(map(expand, unpack(packed["options"], path)), object, len(valset)),
        held_out_ids=held_out_ids,
        solution=np.fromiter(unpack(packed["solution"], path), object) if "solution" in packed else valset.solution,
        protected=packed.get("protected"),
    )


def save_valset(valset: ValSet, path: Path) -> None:
    arrays = {name: np.ascontiguousarray(getattr(valset, name)) for name in _PLAIN}
    arrays |= {name: np.packbits(getattr(valset, name)) for name in _MASKS}
    arrays["item_id"] = np.frombuffer(orjson.dumps(valset.ids()), dtype=np.uint8)
    arrays |= {name: np.frombuffer(packed, dtype=np.uint8) for name, packed in packed_extras(valset).items()}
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
            valset = ValSet(
                **arrays,
                item_id=np.array(orjson.loads(file.get_tensor("item_id").tobytes()), dtype=object),
                tasks=tuple(header["tasks"]),
                categories=tuple(header["categories"]),
                metadata=header["metadata"],
            )
            extras = {name: file.get_tensor(name).tobytes() for name in {*EXTRAS} & {*file.keys()}}
            return with_extras(valset, header["version"], extras, path)
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise QuadmixError(f"{path} is not a whole validation set ({error}). Build the set again.") from None
