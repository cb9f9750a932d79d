"""`quadmix compare`: the verdict and the report for the user's own recipes, with no search and no dataset."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from quadmix.api.corpus import open_corpus
from quadmix.config.commands import CompareConfig, RunConfig
from quadmix.config.model import command
from quadmix.config.saving import SavedCommand, command_line, to_yaml
from quadmix.dataset.recipes import describe_for
from quadmix.dataset.targets import choose_tokenizer
from quadmix.errors import QuadmixError
from quadmix.experiment.base import with_base
from quadmix.experiment.engine import make_engine
from quadmix.experiment.estimate import dry_run
from quadmix.experiment.folder import RECIPE, RunFolder
from quadmix.experiment.given import read_given
from quadmix.experiment.pipeline import compare_stages
from quadmix.experiment.prepare import prepare
from quadmix.experiment.reading import at_commits_of
from quadmix.results import CompareResult


@command(CompareConfig)
def compare(config: CompareConfig) -> CompareResult:
    """Train proxies on each of `recipe` and on random data, and say which is ahead. Call it again to resume."""
    folder, given = RunFolder(Path(config.output).absolute()), read_given(config.recipe)
    if any((folder.path / name).exists() for name in (RECIPE, "pools/search")):
        raise QuadmixError(f"{config.output} holds a run, whose result this would replace. Give another folder to -o.")
    config = with_base(config)
    recipes = [arm.recipe for arm in given.values()]
    tokenized = next((recipe for recipe in recipes if recipe.tokenizer), recipes[0])
    tokenizer = choose_tokenizer(tokenized, config.tokenizer if "tokenizer" in config.given else None)
    with at_commits_of(folder):
        corpus, recipes, dedup = describe_for(recipes, config, config.given, folder.path, config.quick)
        given = {name: replace(given[name], recipe=recipe) for name, recipe in zip(given, recipes, strict=True)}
        shared = {entry.name: getattr(config, entry.name) for entry in fields(RunConfig) if hasattr(config, entry.name)}
        found: dict[str, Any] = {"tokenizer": tokenizer, "dedup": dedup}
        settings = RunConfig(**shared | found)
        with open_corpus(corpus, settings) as (corpus, executor):
            engine = make_engine(settings, executor)
            prepared = prepare(corpus, settings, folder, executor, engine, compared=given)
            if config.dry_run:
                return CompareResult(dry_run(prepared))
            changes: dict[str, Any] = {"recipe": {name: arm.source for name, arm in given.items()}}
            changes["device"] = engine.trains_on
            line, yaml = command_line("compare", config, **changes), to_yaml("compare", config, **changes | found)
            return CompareResult(compare_stages(prepared, SavedCommand([line], yaml)))
