"""A load's progress on the terminal."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from clinfer.runtime_api import Progress

_WIDTH = 30
_ERASE_LINE = "\x1b[K"


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """One line of standard error, if that is a terminal. It is erased at the end."""

    def show(line: str) -> None:
        if sys.stderr.isatty():
            print(_ERASE_LINE + line, end="\r", file=sys.stderr, flush=True)

    def report(stage: str, done: int, total: int) -> None:
        share = min(done / total, 1) if total else 0
        show(f"{stage:<8}[{'=' * round(share * _WIDTH):<{_WIDTH}}] {share:4.0%}")

    show("load")
    try:
        yield report
    finally:
        show("")
