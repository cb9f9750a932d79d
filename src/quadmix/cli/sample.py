from pathlib import Path
from typing import Annotated, Any

import typer

import quadmix
from quadmix.base.messages import listed
from quadmix.base.sizes import format_size
from quadmix.cli import options
from quadmix.cli.output import call, print_table

app = typer.Typer()


@app.command()
def sample(
    corpus: options.Corpus,
    recipe: Annotated[Path, typer.Option(metavar="FILE", help="A recipe.json, or an optimal_parameters.json.")],
    output: options.Output,
    tokens: options.Tokens = None,
    format: options.Format = "parquet",
    max_repeats: Annotated[float | None, typer.Option(min=1, help="Most copies. Default: the recipe's.")] = None,
    other_domains: Annotated[
        str | None, typer.Option(metavar="drop|random", help="What the domains get that the recipe does not name.")
    ] = None,
    text: options.Text = None,
    domain: options.Domain = None,
    quality: options.Quality = None,
    preset: options.Preset = None,
    max_shards: options.MaxShards = None,
    skip_bad_shards: options.SkipBadShards = False,
    val_set: options.ValSets = None,
    decontaminate: options.Decontaminate = True,
    val_source: options.ValSource = None,
    eval_bundle: options.EvalBundle = None,
    tokenizer: Annotated[str | None, typer.Option(help="A Hub model, folder or file. Default: the recipe's.")] = None,
    seed: options.Seed = 0,
    workers: options.Workers = None,
    ray: options.Ray = None,
    as_json: options.Json = False,
) -> None:
    """Apply a recipe to a corpus, and write the dataset.

    Columns and tokenizer are the recipe's. Documents that overlap its targets, or a --val-set, are left out.
    """
    call(quadmix.sample, locals(), _show)


def _show(result: dict[str, Any]) -> None:
    domains, after = result["domains"], result["tokens"]
    before = sum(counts["tokens_before"] for counts in domains.values())
    rows = [
        (
            name,
            format_size(counts["tokens_before"]),
            f"{counts['tokens_before'] / before:.1%}",
            format_size(counts["tokens_after"]),
            f"{counts['tokens_after'] / after:.1%}",
        )
        for name, counts in domains.items()
    ]
    print_table("Tokens by domain", ("Domain", "Corpus", "Share", "Output", "Share"), rows)
    if targets := result["decontamination"]["targets"]:
        typer.echo(f"Left out for overlapping {listed(targets)}: {result['contaminated']:,} documents")
    else:
        typer.echo("Overlap with benchmarks was not checked. --val-set names a set to keep out.")
    typer.echo(f"{result['documents']:,} documents and {after:,} tokens, as {result['format']}, in {result['path']}")
