"""Printing results. Users' text is never read as markup."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import typer


def emit(result: dict[str, Any], as_json: bool, show: Callable[[dict[str, Any]], None]) -> None:
    if as_json:
        from quadmix.storage import to_json

        typer.echo(to_json(result).decode())
    else:
        show(result)


def printable(value: object) -> str:
    """On one line, with control characters spelt out so that they cannot steer the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in str(value))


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
