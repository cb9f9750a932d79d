"""Logs and progress bars, all on stderr."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

from quadmix.base.messages import without_secrets


def _mask_secrets(record: logging.LogRecord) -> bool:
    record.msg, record.args = without_secrets(record.getMessage()), None
    return True


log = logging.getLogger("quadmix")
log.addFilter(_mask_secrets)
stderr = Console(stderr=True)

_SECONDS_BETWEEN_LINES = 20


@contextmanager
def progress(description: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yield `advance(amount)`. A terminal gets a bar with the time left; a log file gets a line now and then."""
    shown = stderr.is_terminal and log.isEnabledFor(logging.INFO)
    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    with Progress(*columns, console=stderr, disable=not shown, transient=True, speed_estimate_period=3600) as bar:
        task = bar.add_task(description, total=total)
        started = last_line = time.monotonic()

        def advance(amount: float) -> None:
            nonlocal last_line
            bar.advance(task, amount)
            now, done = time.monotonic(), bar.tasks[0].percentage / 100
            if not shown and 0 < done < 1 and now - last_line > _SECONDS_BETWEEN_LINES:
                last_line = now
                left = timedelta(seconds=round((now - started) * (1 - done) / done))
                log.info("%s: %.0f%%, %s left", description, 100 * done, left)

        yield advance
