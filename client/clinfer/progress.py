"""A load's progress on the terminal."""

from collections.abc import Iterator
from contextlib import contextmanager

from clinfer.runtime_api import Progress


@contextmanager
def progress_bar() -> Iterator[Progress]:
    from rich import console, progress  # slow to import, and seldom needed

    screen = console.Console(stderr=True)
    with progress.Progress(console=screen, transient=True, disable=not screen.is_terminal) as bar:
        task = bar.add_task("load", total=None)
        yield lambda stage, done, total: bar.update(task, description=stage, completed=done, total=total)
