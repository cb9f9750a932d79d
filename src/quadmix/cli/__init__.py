"""The command line. It parses, calls one function of `quadmix.commands` and prints; heavy imports wait until then."""

import logging
import sys
from importlib import import_module

import typer

from quadmix.errors import QuadmixError

_COMMAND_MODULES = ("demo", "run", "sample", "valset", "score", "rescore", "report", "fit", "inspect", "annotate")

app = typer.Typer(
    help="Pick the data a language model is pretrained on.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _name in _COMMAND_MODULES:
    app.add_typer(import_module(f"quadmix.cli.{_name}").app)


def main() -> None:
    log = logging.getLogger("quadmix")
    log.addHandler(logging.StreamHandler(sys.stderr))
    log.setLevel(logging.INFO)
    try:
        app()
    except (QuadmixError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
