"""Printing results. Users' text is never read as markup."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import typer

from quadmix.base.messages import printable

Result = dict[str, Any]


def call(command: Callable[..., Result], options: dict[str, Any], show: Callable[[Result], None]) -> None:
    """Call a command's function with the parsed options, which are its keywords and `as_json`, and print the result."""
    result = command(**{name: value for name, value in options.items() if name != "as_json"})
    if options["as_json"]:
        from quadmix.io.storage import to_json

        typer.echo(to_json(result).decode())
    else:
        show(result)


def figure(value: float | None, form: str) -> str:
    return "–" if value is None else format(value, form)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """The first column is a name; the others are figures."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(title=printable(title), title_justify="left", box=box.SIMPLE_HEAD)
    for place, name in enumerate(header):
        table.add_column(printable(name), justify="right" if place else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    Console(markup=False, emoji=False, highlight=False).print(table)
