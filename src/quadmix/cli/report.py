from pathlib import Path
from typing import Annotated

import typer

import quadmix
from quadmix.cli import options
from quadmix.cli.output import call
from quadmix.cli.summary import show_run

app = typer.Typer()


@app.command()
def report(
    run: Annotated[Path, typer.Argument(help="A finished run's folder.")], as_json: options.Json = False
) -> None:
    """Write RUN/report.html again and print its short version. The corpus is not needed."""
    call(quadmix.report, locals(), show_run)
