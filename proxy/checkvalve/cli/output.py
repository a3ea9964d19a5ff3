"""Printing. Whatever an agent or an upstream wrote stays text: no markup, no escape codes."""

import json
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import click

from checkvalve.core.values import printable

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text


def print_json(data: Any) -> None:
    click.echo(json.dumps(data, indent=2))


def say(line: str, *, err: bool = False) -> None:
    click.echo(printable(line), err=err)


def text(value: Any, style: str = "") -> "Text":
    from rich.text import Text

    return Text(printable(str(value)), style)


def console() -> "Console":
    from rich.console import Console

    # In a pipe, nothing is gained by folding lines.
    width = None if sys.stdout.isatty() else 240
    return Console(markup=False, highlight=False, emoji=False, width=width)


def show(renderable: Any) -> None:
    """Without the padding that tables put at the end of each line."""
    out = console()
    with out.capture() as captured:
        out.print(renderable, crop=False)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


def show_table(headings: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    from rich.table import Column, Table

    columns = [Column(heading, overflow="fold") for heading in headings]
    table = Table(*columns, box=None, pad_edge=False, header_style="bold")
    for row in rows:
        table.add_row(*(text("" if cell is None else cell) for cell in row))
    show(unbroken(table))


def unbroken(table: "Table") -> "Table":
    """Widens each column to its longest word, so that no place, id or URL is folded."""
    from rich.cells import cell_len

    for column in table.columns:
        words = (word for cell in column.cells for word in str(cell).split())
        column.min_width = max(map(cell_len, words), default=0)
    return table
