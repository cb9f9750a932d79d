from pathlib import Path
from typing import Annotated

import typer

import quadmix
from quadmix.cli import options
from quadmix.cli.output import emit
from quadmix.cli.summary import show_run

app = typer.Typer()


@app.command()
def report(
    run: Annotated[Path, typer.Argument(help="A finished run's folder.")], as_json: options.Json = False
) -> None:
    """Write RUN/report.html again and print its short version. The corpus is not needed."""
    emit(quadmix.report(run), as_json, show_run)
