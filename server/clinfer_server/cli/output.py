"""Tables for people, and JSON for programs."""

import json
from collections.abc import Iterable, Sequence
from typing import TypeVar

_Step = TypeVar("_Step")


def print_json(value: object) -> None:
    """JSON has no NaN or Infinity, so those are written as strings."""
    print(json.dumps(json.loads(json.dumps(value, default=str), parse_constant=str), indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A title that starts with ">" is for a column of numbers."""
    from rich.console import Console
    from rich.table import Column, Table

    columns = (
        Column(title.lstrip(">"), justify="right" if title.startswith(">") else "left", overflow="fold")
        for title in header
    )
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 10_000  # one row is one line, for grep
    with console.capture() as captured:
        console.print(table)
    print(*map(str.rstrip, captured.get().splitlines()), sep="\n")


def track(steps: Sequence[_Step], description: str) -> Iterable[_Step]:
    """A progress bar that is seldom redrawn, so as not to disturb what is being timed."""
    from rich import console, progress

    screen = console.Console(stderr=True)
    return progress.track(
        steps,
        description,
        console=screen,
        transient=True,
        refresh_per_second=1,
        disable=not screen.is_terminal,
    )


def printable(text: str) -> str:
    """Names come from models, and must not steer the terminal."""
    return text if text.isprintable() else repr(text)


def size(count: int) -> str:
    from rich.filesize import decimal

    return decimal(count)
