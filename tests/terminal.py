"""The command line, run in this process."""

import io
from contextlib import redirect_stdout

from quadmix.cli import execute


def printed(words):
    with redirect_stdout(io.StringIO()) as stream:
        execute(list(map(str, words)))
    return stream.getvalue()
