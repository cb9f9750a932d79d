"""The tables that results are shown in. Users' text in them is made printable."""

from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.table import Table

from quadmix.base.messages import printable

Parts = Iterator[str | Table]
ROWS_SHOWN = 60


def table_of(title: str, header: Sequence[str], rows: Iterable[Sequence[object]], wrap: bool = True) -> Table:
    """The first column is a name; the others are figures. Without `wrap`, only names break on a narrow terminal."""
    table = Table(title=printable(title), title_justify="left", box=box.SIMPLE_HEAD)
    for number, name in enumerate(header):
        whole = number > 0 and not wrap
        table.add_column(printable(name), justify="right" if number else "left", overflow="fold", no_wrap=whole)
    for row in rows:
        table.add_row(*map(printable, row))
    return table


def first_rows(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> Parts:
    if rows:
        more = f" ({ROWS_SHOWN} of {len(rows):,}; --json has all)" * (len(rows) > ROWS_SHOWN)
        yield table_of(title + more, header, rows[:ROWS_SHOWN])


def figure(value: float | None, form: str) -> str:
    return "–" if value is None else format(value, form)
