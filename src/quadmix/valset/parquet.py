"""The Parquet export: a set as text, with its split, its options and the texts that it protects."""

from base64 import b64decode, b64encode
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from quadmix.base.messages import reason
from quadmix.errors import QuadmixError
from quadmix.tokenizer import Tokenizer, load_tokenizer
from quadmix.valset.draw import Drawn
from quadmix.valset.encode import decode, encode
from quadmix.valset.items import pair
from quadmix.valset.packing import expand, pack, shorten, unpack
from quadmix.valset.split import Split
from quadmix.valset.store import MARK, VERSION, check_version
from quadmix.valset.valset import ValSet

_HELD_OUT_IDS = "quadmix_held_out_ids"
_SCHEMA = pa.schema(
    dict.fromkeys(("id", "task", "category", "context", "delimiter", "continuation"), pa.string())
    | {"held_out": pa.bool_(), "excluded": pa.bool_(), "passage_id": pa.string()}
    | {"option_texts": pa.list_(pa.struct({"context": pa.string(), "continuation": pa.string()}))}
    | {"solution": pa.string(), "protected": pa.list_(pa.string())}
)


def write_parquet(valset: ValSet, path: Path) -> None:
    items = decode(valset, load_tokenizer(valset.metadata["tokenizer"]))
    # There are more protected texts than rows, and too many for the footer, so each row takes a share.
    protected = np.array_split(np.array(list(valset.protected_texts()), dtype=object), len(items))
    columns = {
        "id": valset.ids(),
        "task": [item.task for item in items],
        "category": [valset.categories[task] for task in valset.task],
        "context": [item.context for item in items],
        "delimiter": [""] * len(items),
        "continuation": [item.continuation for item in items],
        "held_out": valset.held_out,
        "excluded": valset.excluded,
        "passage_id": [f"{passage:016x}" for passage in valset.passage.tolist()],
        "option_texts": list(map(shorten, valset.options)),
        "solution": valset.solution,
        "protected": [share.tolist() for share in protected],
    }
    with pq.ParquetWriter(path, _SCHEMA, compression="zstd") as writer:
        writer.write_table(pa.table(columns, _SCHEMA))
        writer.add_key_value_metadata({_HELD_OUT_IDS: b64encode(pack([valset.held_out_ids]))})
        writer.add_key_value_metadata({MARK: str(VERSION)})


def is_export(path: Path) -> bool:
    """Whether this is our export as written. One of version 1, or one saved again, is a file of items like any."""
    try:
        footer = pq.read_metadata(path).metadata or {}
    except (OSError, ValueError):
        return False
    check_version(int(footer.get(MARK.encode(), 0)), path)
    return _HELD_OUT_IDS.encode() in footer


def read_parquet(path: Path, tokenizer: Tokenizer, name: str) -> ValSet:
    """Not yet cut to a block."""
    rows = _read(path, [column for column in _SCHEMA.names if column != "protected"]).to_pylist()
    items = [
        pair(row["context"], row["delimiter"], row["continuation"])._replace(task=row["task"], id=row["id"])
        for row in rows
    ]
    sides = (np.array([row[side] for row in rows], dtype=bool) for side in ("held_out", "excluded"))
    split = Split(np.array([int(row["passage_id"], 16) for row in rows], dtype=np.uint64), *sides)
    (held_out_ids,) = unpack(b64decode(pq.read_metadata(path).metadata[_HELD_OUT_IDS.encode()]), path)
    drawn = Drawn(items, split, dict(Counter(item.task for item in items)), 0, held_out_ids)
    categories = {row["task"]: row["category"] for row in rows}
    options = (expand([tuple(option.values()) for option in row["option_texts"]]) for row in rows)
    valset = encode(drawn, tokenizer, categories, {"name": name, "source": str(path)})
    valset = replace(valset, solution=np.array([row["solution"] for row in rows], dtype=object))
    return replace(valset, options=np.fromiter(options, object), protected=pack(parquet_texts(path)))


def parquet_texts(path: Path) -> Iterator[str]:
    """The texts that the export protects."""
    for share in _read(path, ["protected"])["protected"]:
        yield from share.as_py()


def _read(path: Path, columns: list[str]) -> pa.Table:
    try:
        with pq.ParquetFile(path) as file:
            return file.read(columns)
    except (OSError, ValueError) as error:
        raise QuadmixError(f"{path} is damaged ({reason(error)}). Build the set again.") from None
