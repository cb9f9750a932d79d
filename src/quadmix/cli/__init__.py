"""The command line. It parses, calls one function of `quadmix.api` and prints; heavy imports wait until then."""

import atexit
import gc
import logging
import os
import signal
import sys
import threading
from contextlib import suppress
from importlib import import_module

import typer

from quadmix.base.messages import without_secrets
from quadmix.errors import QuadmixError

_COMMAND_MODULES = ("demo", "run", "sample", "valset", "score", "rescore", "report", "fit", "inspect", "annotate")
_SECONDS_TO_STOP = 2

app = typer.Typer(
    help="Pick the data a language model is pretrained on.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _name in _COMMAND_MODULES:
    app.add_typer(import_module(f"quadmix.cli.{_name}").app)


def main() -> None:
    gc.set_threshold(100_000)  # imports make many objects and little garbage
    atexit.register(gc.freeze)  # nor is any worth collecting at exit
    log = logging.getLogger("quadmix")
    log.addHandler(logging.StreamHandler(sys.stderr))
    log.setLevel(logging.INFO)
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _stop)
    try:
        app()
    except (QuadmixError, OSError) as error:
        sys.exit(without_secrets(f"error: {error}"))
    except MemoryError:
        sys.exit("error: The machine ran out of memory. Run the command again with fewer --workers.")


def _stop(number: int, _: object) -> None:
    """Unwind, which ends the workers and removes partial files. A job that holds this up is safe to cut off."""
    deadline = threading.Timer(_SECONDS_TO_STOP, os._exit, [128 + number])
    deadline.daemon = True
    deadline.start()
    with suppress(OSError):  # not `print`, which the signal may have interrupted
        os.write(2, b"\nStopped. Run the same command again to resume.\n")
    sys.exit(128 + number)
