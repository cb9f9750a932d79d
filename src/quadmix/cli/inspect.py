from typing import Any

import typer

import quadmix
from quadmix.base.messages import printable
from quadmix.base.sizes import format_size
from quadmix.cli import options
from quadmix.cli.output import call, figure, print_table
from quadmix.config import defaults

app = typer.Typer()

_ROWS_SHOWN = 60


@app.command()
def inspect(
    corpus: options.Corpus,
    text: options.Text = None,
    domain: options.Domain = None,
    quality: options.Quality = None,
    preset: options.Preset = None,
    max_shards: options.MaxShards = None,
    skip_bad_shards: options.SkipBadShards = False,
    tokenizer: options.Tokenizer = defaults.TOKENIZER,
    seed: options.Seed = 0,
    workers: options.Workers = None,
    ray: options.Ray = None,
    as_json: options.Json = False,
) -> None:
    """Show a corpus's columns, domains, tokens and scores, and the flags to use."""
    call(quadmix.inspect, locals(), _show)


def _show(result: dict[str, Any]) -> None:
    columns = [
        (entry["name"], entry["type"], f"{entry['null_share']:.0%}", entry["distinct"] or "", entry["could_be"] or "")
        for entry in result["columns"]
    ]
    _table("Columns, from the first rows", ("Column", "Type", "Null", "Distinct", "Could be"), columns)
    for entry in [entry for entry in result["columns"] if entry["lacking_shards"]][:_ROWS_SHOWN]:
        count, example = f"{entry['lacking_shards']:,} of {result['shards']:,}", entry["lacking_example"]
        typer.echo(printable(f"{count} shards lack the column {entry['name']!r}, such as {example}."))
    domains = [
        (name, f"{entry['documents']:,}", format_size(entry["tokens"]), f"{entry['share']:.1%}")
        for name, entry in sorted(result["domains"].items(), key=lambda item: -item[1]["tokens"])
    ]
    _table("Domains", ("Domain", "Documents", "Tokens", "Share"), domains)
    scores = [
        (
            name + ":low" * (entry["better"] == "low"),
            *(figure(entry["percentiles"][percentile], ".3g") for percentile in ("1", "50", "99")),
            figure(entry["largest_tie"], ".0%"),
            f"{entry['missing']:,}",
        )
        for name, entry in result["scores"].items()
    ]
    _table("Scores", ("Score", "1%", "Median", "99%", "Largest tie", "Missing"), scores)
    typer.echo(f"Shards: {result['shards']:,}. Documents: {result['documents']:,}. Tokens: {result['tokens']:,}.")
    if not scores:
        typer.echo("No score column was named or found, so a recipe can only weigh domains. Give one with --quality.")
    if result["flags"]:
        advice = " (a guess from the columns; add :low to a score where lower is better)" * result["guessed"]
        typer.echo(f"Flags{advice}:\n  {printable(result['flags'])}")


def _table(title: str, header: tuple[str, ...], rows: list[Any]) -> None:
    if rows:
        title += f" ({_ROWS_SHOWN} of {len(rows):,}; --json has all)" * (len(rows) > _ROWS_SHOWN)
        print_table(title, header, rows[:_ROWS_SHOWN])
