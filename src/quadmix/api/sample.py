"""`quadmix sample`: apply a recipe to a corpus."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from quadmix.api.corpus import open_corpus
from quadmix.base.arrays import Floats
from quadmix.base.progress import log
from quadmix.base.sizes import parse_size
from quadmix.config.commands import SampleConfig
from quadmix.config.model import command
from quadmix.corpus.index import index_corpus
from quadmix.dataset.recipes import describe_for, with_budget
from quadmix.dataset.targets import choose_tokenizer, protect_sample
from quadmix.dataset.write import check_output, write_dataset
from quadmix.recipe.recipe import Recipe, as_recipe
from quadmix.results import SampleResult

_NOTABLE_MISS = 0.005  # in a domain's share


@command(SampleConfig)
def sample(config: SampleConfig) -> SampleResult:
    """Write the documents that `recipe` selects. Returns the dataset's manifest, with its `path`."""
    output, recipe = Path(config.output), _recipe(config)
    tokenizer = choose_tokenizer(recipe, config.tokenizer if "tokenizer" in config.given else None)
    spec, (recipe,), dedup = describe_for([recipe], config, config.given, output)
    check_output(output, config.format, tokenizer)
    protected = protect_sample(recipe, spec, config, tokenizer)
    with open_corpus(spec, config) as (spec, executor):
        index = index_corpus(spec, executor, tokenizer=tokenizer, avoid=protected.avoid, dedup=dedup)
        recipe, tokens = with_budget(recipe, index, None if config.tokens is None else parse_size(config.tokens))
        if tokens and config.tokens is None:
            log.info("Taking %s tokens, the most that meets the shares with no repeats.", f"{tokens:,}")
        manifest = write_dataset(
            index,
            replace(recipe, targets=protected.records),
            output,
            executor,
            tokens=tokens,
            format=config.format,
            by_domain=config.by_domain,
            seed=config.seed,
            decontaminated=config.decontaminate,
        )
    if recipe.shares is not None:
        _warn_of_missed_shares(recipe.shares, manifest)
    return SampleResult(manifest)


def _warn_of_missed_shares(shares: Floats, manifest: dict[str, Any]) -> None:
    for wanted, (name, counts) in zip(shares, manifest["domains"].items(), strict=True):
        if abs((share := counts["tokens_after"] / manifest["tokens"]) - wanted) > _NOTABLE_MISS:
            log.warning(
                "%r has %.1f%% of the tokens, not %.1f%%: documents are too long for this budget. Raise --tokens.",
                *(name, 100 * share, 100 * wanted),
            )


def _recipe(config: SampleConfig) -> Recipe:
    recipe = as_recipe(config.recipe)
    return replace(recipe, **{name: getattr(config, name) for name in config.given & {"max_repeats", "other_domains"}})
