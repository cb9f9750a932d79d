from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import quadmix
from quadmix.cli import options
from quadmix.cli.output import call, print_table
from quadmix.config import defaults

app = typer.Typer()


@app.command()
def score(
    models: Annotated[list[str], Argument(help="Folders or Hub models. Later ones are compared with the first.")],
    val_set: options.ValSets = None,
    task: Annotated[list[str] | None, Option(help="Score only this task. Repeat it for several.")] = None,
    part: Annotated[str, Option(metavar="all|search|held-out", help="The part of the set to score.")] = "all",
    per_document: Annotated[Path | None, Option(metavar="CSV", help="Write each document's loss here.")] = None,
    eval_bundle: options.EvalBundle = None,
    num_samples_per_task: options.Cap = None,
    block_size: options.BlockSize = defaults.BLOCK_SIZE,
    strategy: options.Strategy = None,
    val_source: options.ValSource = None,
    tokenizer: Annotated[str | None, Option(help="The tokenizer of a model that has none of its own.")] = None,
    device: options.Device = "auto",
    dtype: Annotated[str, Option(metavar="float32|bfloat16", help="bfloat16 halves a model's memory.")] = "float32",
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Measure models' loss on a validation set, per task and category."""
    call(quadmix.score, locals(), _show)


def _show(result: dict[str, Any]) -> None:
    for model in result["models"]:
        _print(model["model"], model | {"loss": model["val_loss"]}, sign="")
    for gap in result["differences"]:
        _print(f"{gap['model']} less {gap['baseline']}", gap, sign="+")
    typer.echo("± is one standard error. Lower is better.")
    if any(gap["loss"] is None for gap in result["differences"]):
        typer.echo("Models with different tokenizers compare only in bits per byte.")


def _print(title: str, figures: dict[str, Any], sign: str) -> None:
    def estimate(value: float | None, error: float | None) -> str:
        return "" if value is None else f"{value:{sign}.4f}" + ("" if error is None else f" ± {error:.4f}")

    def row(name: str, part: dict[str, Any]) -> list[str]:
        loss = estimate(part["loss"], part["standard_error"])
        bits = estimate(part["bits_per_byte"], part["bits_per_byte_standard_error"])
        return [name, f"{part['documents']:,}", loss, bits]

    rows = [row(*task) for task in figures["tasks"].items()]
    if list(figures["categories"]) != list(figures["tasks"]):
        rows += [[""], *(row(*category) for category in figures["categories"].items())]
    print_table(title, ["Task", "Docs", "Loss (nats)", "Bits per byte"], [*rows, [""], row("All", figures)])
