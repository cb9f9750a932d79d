"""`quadmix sample`: apply a recipe to a corpus."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from quadmix import defaults
from quadmix.corpus.damage import without_bad_shards
from quadmix.corpus.index import index_corpus
from quadmix.corpus.spec import describe_corpus
from quadmix.dataset.columns import with_recipe_columns
from quadmix.dataset.write import check_output, write_dataset
from quadmix.execution import open_executor
from quadmix.names import Names
from quadmix.recipe.recipe import Recipe, load_recipe
from quadmix.sizes import parse_size


def sample(
    corpus: Names,
    *,
    recipe: Recipe | str | Path,
    output: str | Path,
    tokens: int | str | None = None,
    format: str = "parquet",
    max_repeats: float | None = None,
    text: str | None = None,
    domain: str | None = None,
    quality: Sequence[str] | None = None,
    preset: str | None = None,
    max_shards: int | None = None,
    skip_bad_shards: bool = False,
    val_set: Names | None = None,
    val_source: str | None = None,
    eval_bundle: Path | None = None,
    tokenizer: str = defaults.TOKENIZER,
    seed: int = 0,
    workers: int | None = None,
    ray: str | None = None,
) -> dict[str, Any]:
    """Write the documents that `recipe` selects. Returns the dataset's manifest, with its `path`."""
    output, budget = Path(output), None if tokens is None else parse_size(tokens)
    recipe = recipe if isinstance(recipe, Recipe) else load_recipe(Path(recipe))
    if max_repeats is not None:
        recipe = replace(recipe, max_repeats=max_repeats)
    spec = describe_corpus(
        corpus,
        text=text,
        domain=domain,
        quality=quality,
        preset=preset,
        max_shards=max_shards,
        seed=seed,
        exclude=output,
    )
    spec = with_recipe_columns(spec, recipe, text)
    check_output(output, format, tokenizer)
    # What can be refused without the index is refused before the corpus is read.
    recipe.match(recipe.domains, [criterion.name for criterion in spec.quality])
    avoid: Sequence[str] = ()
    if val_set:
        from quadmix.valset.load import load_uncapped

        avoid = load_uncapped(
            val_set, tokenizer=tokenizer, eval_bundle=eval_bundle, source=val_source, seed=seed
        ).texts()
    with open_executor(workers, ray) as executor:
        if skip_bad_shards:
            spec = without_bad_shards(spec, executor)
        index = index_corpus(spec, executor, tokenizer=tokenizer, avoid=avoid)
        return write_dataset(index, recipe, output, executor, tokens=budget, format=format, seed=seed)
