from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import quadmix
from quadmix.base.messages import printable
from quadmix.cli import options
from quadmix.cli.output import call, print_table
from quadmix.config import defaults

app = typer.Typer()
_commands = typer.Typer(help="Build and examine validation sets.", no_args_is_help=True)
app.add_typer(_commands, name="valset")

Sets = Annotated[list[str], Argument(help="core, openhermes, a path or a Hub URL. Several are joined into one.")]


@_commands.command()
def build(
    sets: Sets,
    output_dir: Annotated[Path, Option("--output-dir", "-o", help="The folder to write.")] = Path("valsets"),
    format: Annotated[
        list[str] | None, Option(metavar="valset|pt|parquet", help="Repeat it for several. Default: valset.")
    ] = None,
    input: Annotated[Path | None, Option(help="A local file of conversations, as a source of openhermes.")] = None,
    eval_bundle: options.EvalBundle = None,
    num_samples_per_task: options.Cap = None,
    block_size: options.BlockSize = defaults.BLOCK_SIZE,
    strategy: options.Strategy = None,
    val_source: options.ValSource = None,
    tokenizer: options.Tokenizer = defaults.TOKENIZER,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Build a validation set and write it to a file."""
    call(quadmix.build_valset, locals(), _show)


@_commands.command()
def info(
    sets: Sets,
    examples: Annotated[int, Option(min=0, help="Documents to show per task.")] = 1,
    eval_bundle: options.EvalBundle = None,
    num_samples_per_task: options.Cap = None,
    block_size: options.BlockSize = defaults.BLOCK_SIZE,
    strategy: options.Strategy = None,
    val_source: options.ValSource = None,
    tokenizer: options.Tokenizer = defaults.TOKENIZER,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Show a set's counts, examples with the scored span marked, and faults."""
    call(quadmix.valset_info, locals(), _show)


def _show(result: dict[str, Any]) -> None:
    def row(name: str, part: dict[str, Any]) -> list[str]:
        counts = (f"{part[key]:,}" for key in ("documents", "held_out", "tokens", "scored_tokens"))
        return [name, *counts, f"{part['scored_share']:.1%}"]

    header = ["Docs", "Held out", "Tokens", "Scored", "Share"]
    groups = result["categories"] if list(result["categories"]) != list(result["tasks"]) else {}
    print_table("", ["Task", *header], [row(*task) for task in result["tasks"].items()])
    print_table("", ["Category", *header], [*(row(*group) for group in groups.items()), row("All", result)])
    lines = [f"{example['id']}: {example['text']}" for example in result.get("examples", [])]
    lines += [""] if lines else []
    lines += [f"Source: {result['source']}"]
    lines += [f"Tokenizer: {result['tokenizer']}; block size {result['block_size']}; {result['strategy']} loss"]
    lines += [f"Fault: {fault['message']}" for fault in result["faults"]]
    lines += [f"Wrote {path}" for path in (*result.get("files", {}).values(), result.get("card")) if path]
    typer.echo("\n".join(map(printable, lines)))
