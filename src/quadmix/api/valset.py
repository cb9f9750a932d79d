"""`quadmix valset build` and `quadmix valset info`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from quadmix.base.names import each_once
from quadmix.config.commands import BuildValsetConfig, ValsetConfig, ValsetInfoConfig
from quadmix.config.model import command
from quadmix.errors import QuadmixError
from quadmix.results import ValsetResult
from quadmix.valset import describe
from quadmix.valset.export import export
from quadmix.valset.load import load_valset, stream_protected
from quadmix.valset.packing import pack


@command(BuildValsetConfig)
def build_valset(config: BuildValsetConfig) -> ValsetResult:
    """Build one set from `sets` and write it in each format. `path` is the first format's file."""
    sets, formats, folder = each_once(config.sets), each_once(config.format) or ["valset"], Path(config.output_dir)
    if config.input and "openhermes" not in map(str.lower, sets):
        raise QuadmixError(
            f"--input is the local source of openhermes. For your own set, run `valset build {config.input}`."
        )
    options: dict[str, Any] = {**_load_options(config), "openhermes_file": config.input}
    valset = replace(load_valset(sets, **options), protected=pack(stream_protected(sets, **options)))
    summary = describe.summarise(valset) | {"faults": describe.faults(valset)}
    inputs = [Path(name).resolve() for name in sets + each_once(config.input)]
    paths, card = export(valset, summary, folder, formats, inputs)
    files = {kind: str(path) for kind, path in paths.items()}
    return ValsetResult(path=files[formats[0]], files=files, card=card and str(card), **summary)


@command(ValsetInfoConfig)
def valset_info(config: ValsetInfoConfig) -> ValsetResult:
    """Counts, `examples` items per task with the scored span marked, and faults."""
    sets = each_once(config.sets)
    valset = load_valset(sets, **_load_options(config))
    return ValsetResult(
        path=sets[0] if len(sets) == 1 and Path(sets[0]).exists() else valset.metadata["source"],
        **describe.summarise(valset),
        examples=describe.examples(valset, config.examples),
        faults=describe.faults(valset),
    )


def _load_options(config: ValsetConfig) -> dict[str, Any]:
    return config.loading() | config.scoring() | {"tokenizer": config.tokenizer, "seed": config.seed}
