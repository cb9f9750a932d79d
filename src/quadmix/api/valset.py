"""`quadmix valset build` and `quadmix valset info`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from quadmix.base.names import Names, each_once
from quadmix.config import defaults
from quadmix.errors import QuadmixError
from quadmix.io.storage import locked
from quadmix.valset import describe
from quadmix.valset.export import check_formats, export, write_card
from quadmix.valset.load import load_valset, stream_protected
from quadmix.valset.packing import pack


def build_valset(
    sets: Names = "core",
    *,
    output_dir: Path | str = "valsets",
    format: str | Sequence[str] = "valset",
    input: Path | None = None,
    eval_bundle: Path | None = None,
    num_samples_per_task: int | None = None,
    block_size: int = defaults.BLOCK_SIZE,
    strategy: str | None = None,
    val_source: str | None = None,
    val_column: Mapping[str, str] | None = None,
    tokenizer: str = defaults.TOKENIZER,
    seed: int = 0,
) -> dict[str, Any]:
    """Build one set from `sets` and write it in each format. `path` is the first format's file."""
    formats = [name.lower() for name in each_once(format)] or ["valset"]
    check_formats(formats)
    if input and "openhermes" not in map(str.lower, each_once(sets)):
        raise QuadmixError(f"--input is the local source of openhermes. For your own set, run `valset build {input}`.")
    options: dict[str, Any] = {
        "tokenizer": tokenizer,
        "eval_bundle": eval_bundle,
        "cap": num_samples_per_task,
        "seed": seed,
        "source": val_source,
        "openhermes_file": input,
        "columns": val_column,
    }
    valset = load_valset(sets, block_size=block_size, strategy=strategy, **options)
    valset = replace(valset, protected=pack(stream_protected(sets, **options)))
    summary = describe.summarise(valset) | {"faults": describe.faults(valset)}
    inputs = [Path(name).resolve() for name in each_once(sets) + each_once(input)]
    with locked(Path(output_dir)):
        paths = export(valset, Path(output_dir), formats, inputs)
        card = None if formats == ["valset"] else os.fspath(write_card(valset, summary, paths))
    files = {kind: os.fspath(path) for kind, path in paths.items()}
    return {"path": files[formats[0]], "files": files, "card": card} | summary


def valset_info(
    sets: Names = "core",
    *,
    examples: int = 1,
    eval_bundle: Path | None = None,
    num_samples_per_task: int | None = None,
    block_size: int = defaults.BLOCK_SIZE,
    strategy: str | None = None,
    val_source: str | None = None,
    val_column: Mapping[str, str] | None = None,
    tokenizer: str = defaults.TOKENIZER,
    seed: int = 0,
) -> dict[str, Any]:
    """Counts, `examples` documents per task with the scored span marked, and faults."""
    valset = load_valset(
        sets,
        tokenizer=tokenizer,
        eval_bundle=eval_bundle,
        cap=num_samples_per_task,
        block_size=block_size,
        seed=seed,
        source=val_source,
        strategy=strategy,
        columns=val_column,
    )
    names = each_once(sets)
    return (
        {"path": names[0] if len(names) == 1 and Path(names[0]).exists() else valset.metadata["source"]}
        | describe.summarise(valset)
        | {"examples": describe.examples(valset, examples), "faults": describe.faults(valset)}
    )
