"""`quadmix sample`: apply a recipe to a corpus."""

from dataclasses import replace
from pathlib import Path

from quadmix.base.sizes import parse_size
from quadmix.config.commands import SampleConfig
from quadmix.config.model import command
from quadmix.corpus.damage import without_bad_shards
from quadmix.corpus.index import index_corpus
from quadmix.corpus.spec import describe_corpus
from quadmix.dataset.columns import dedup_of, with_recipe_columns
from quadmix.dataset.targets import choose_tokenizer, protect_sample
from quadmix.dataset.write import check_output, write_dataset
from quadmix.execution import open_executor
from quadmix.recipe.recipe import Recipe, load_recipe
from quadmix.results import SampleResult


@command(SampleConfig)
def sample(config: SampleConfig) -> SampleResult:
    """Write the documents that `recipe` selects. Returns the dataset's manifest, with its `path`."""
    output, recipe = Path(config.output), _recipe(config)
    tokenizer = choose_tokenizer(recipe, config.tokenizer if "tokenizer" in config.given else None)
    spec = with_recipe_columns(describe_corpus(config.corpus, **config.layout(), exclude=output), recipe, config.text)
    dedup = config.dedup if "dedup" in config.given else dedup_of(recipe, config.dedup)
    check_output(output, config.format, tokenizer)
    # What can be refused without the index is refused before the corpus is read.
    recipe.match(recipe.domains, [criterion.name for criterion in spec.quality])
    protected = protect_sample(recipe, vars(config), tokenizer)
    with open_executor(config.workers, config.ray) as executor:
        if config.skip_bad_shards:
            spec = without_bad_shards(spec, executor)
        index = index_corpus(spec, executor, tokenizer=tokenizer, avoid=protected.avoid, dedup=dedup)
        manifest = write_dataset(
            index,
            replace(recipe, targets=protected.records),
            output,
            executor,
            tokens=None if config.tokens is None else parse_size(config.tokens),
            format=config.format,
            seed=config.seed,
            decontaminated=config.decontaminate,
        )
    return SampleResult(manifest)


def _recipe(config: SampleConfig) -> Recipe:
    if not isinstance(recipe := config.recipe, Recipe):
        recipe = load_recipe(Path(recipe)) if isinstance(recipe, str) else Recipe.from_json(recipe)
    return replace(recipe, **{name: getattr(config, name) for name in config.given & {"max_repeats", "other_domains"}})
