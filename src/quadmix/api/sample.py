"""`quadmix sample`: apply a recipe to a corpus."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from quadmix.base.names import Names
from quadmix.base.sizes import parse_size
from quadmix.corpus.damage import without_bad_shards
from quadmix.corpus.index import index_corpus
from quadmix.corpus.spec import describe_corpus
from quadmix.dataset.columns import with_recipe_columns
from quadmix.dataset.targets import choose_tokenizer, protect_sample
from quadmix.dataset.write import check_output, write_dataset
from quadmix.execution import open_executor
from quadmix.recipe.recipe import Recipe, load_recipe


def sample(
    corpus: Names,
    *,
    recipe: Recipe | str | Path,
    output: str | Path,
    tokens: int | str | None = None,
    format: str = "parquet",
    max_repeats: float | None = None,
    other_domains: str | None = None,
    text: str | None = None,
    domain: str | None = None,
    quality: Sequence[str] | None = None,
    preset: str | None = None,
    max_shards: int | None = None,
    skip_bad_shards: bool = False,
    val_set: Names | None = None,
    decontaminate: bool = True,
    val_source: str | None = None,
    val_column: Mapping[str, str] | None = None,
    eval_bundle: Path | None = None,
    tokenizer: str | None = None,
    seed: int = 0,
    workers: int | None = None,
    ray: str | None = None,
) -> dict[str, Any]:
    """Write the documents that `recipe` selects. Returns the dataset's manifest, with its `path`."""
    output, budget = Path(output), None if tokens is None else parse_size(tokens)
    recipe = recipe if isinstance(recipe, Recipe) else load_recipe(Path(recipe))
    if max_repeats is not None:
        recipe = replace(recipe, max_repeats=max_repeats)
    if other_domains is not None:
        recipe = replace(recipe, other_domains=other_domains)
    tokenizer = choose_tokenizer(recipe, tokenizer)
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
    sets = {"val_set": val_set, "eval_bundle": eval_bundle, "val_source": val_source, "seed": seed}
    protected = protect_sample(recipe, sets | {"val_column": val_column, "decontaminate": decontaminate}, tokenizer)
    recipe = replace(recipe, targets=protected.records)
    with open_executor(workers, ray) as executor:
        if skip_bad_shards:
            spec = without_bad_shards(spec, executor)
        index = index_corpus(spec, executor, tokenizer=tokenizer, avoid=protected.avoid)
        return write_dataset(
            index, recipe, output, executor, tokens=budget, format=format, seed=seed, decontaminated=decontaminate
        )
