from pathlib import Path
from typing import Any

import typer

import quadmix
from quadmix.cli import options
from quadmix.cli.output import call
from quadmix.cli.summary import show_run
from quadmix.config import defaults

app = typer.Typer()

_NEXT = """
To try it on your own text:
  quadmix annotate YOUR_CORPUS --val-set core -o annotated
  quadmix run annotated --domain cluster --quality target_similarity --quality word_share --quick -o run"""


@app.command()
def demo(
    output: options.Output = Path(defaults.DEMO_FOLDER),
    tokenizer: options.Tokenizer = defaults.TOKENIZER,
    seed: options.Seed = 0,
    workers: options.Workers = None,
    as_json: options.Json = False,
) -> None:
    """The whole job in a minute or two, on Python's own library. Only the tokenizer is downloaded."""
    call(quadmix.demo, locals(), _show)


def _show(result: dict[str, Any]) -> None:
    show_run(result, verdict_last=True)
    typer.echo(_NEXT)
