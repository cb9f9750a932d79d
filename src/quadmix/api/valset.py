"""`quadmix valset build` and `quadmix valset info`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from quadmix.api.parts import load_part, load_tasks, with_targets_of_run
from quadmix.base.names import each_once
from quadmix.config.commands import BuildValsetConfig, ValsetConfig, ValsetInfoConfig
from quadmix.config.model import command
from quadmix.errors import QuadmixError
from quadmix.evaluate.export import write_bundle
from quadmix.results import ValsetResult
from quadmix.valset import describe
from quadmix.valset.export import export
from quadmix.valset.load import load_valset, stream_protected
from quadmix.valset.packing import pack


@command(BuildValsetConfig)
def build_valset(config: BuildValsetConfig) -> ValsetResult:
    """Build one set from `sets` and write it in each format. `path` is the first format's file or folder."""
    config = with_targets_of_run(config, "sets")
    sets, formats, folder = each_once(config.sets), each_once(config.format) or ["valset"], Path(config.output_dir)
    if config.input and "openhermes" not in map(str.lower, sets):
        raise QuadmixError(
            f"--input is the local source of openhermes. For your own set, run `valset build {config.input}`."
        )
    source: dict[str, Any] = {"tokenizer": config.tokenizer, "openhermes_file": config.input}
    options, tasks = _load_options(config) | source, load_tasks(sets, config, **source) if "bundle" in formats else []
    if config.part == "all" and formats != ["bundle"]:
        valset = load_valset(sets, **options)
    else:
        valset = load_part(sets, config, strategy=config.strategy, block_size=config.block_size, **source)
    name = valset.metadata["name"]
    if config.part != "all":  # so that a part never replaces the whole
        valset = valset.with_metadata(name=(name := f"{name}_{config.part.replace('-', '_')}"))
    summary = describe.summarise(valset) | {"faults": describe.faults(valset)}
    inputs = [Path(path).resolve() for path in sets + each_once(config.input) + each_once(config.eval_bundle)]
    paths, card = {}, None
    if tasks:
        paths["bundle"] = folder / f"{name}_bundle"
        write_bundle(tasks, paths["bundle"], inputs)
    if others := [kind for kind in formats if kind != "bundle"]:
        valset = replace(valset, protected=pack(stream_protected(sets, **options)))
        written, card = export(valset, summary, folder, others, inputs)
        paths |= written
    files = {kind: str(paths[kind]) for kind in formats}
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
