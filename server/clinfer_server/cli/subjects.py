"""What a command acts on: a model file in this process, or a network on a running server."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

import clinfer
from clinfer.defaults import MODEL_SUFFIXES
from clinfer_server.cli.options import Local, Remote

Target = Annotated[
    str, typer.Argument(help="A model file, which needs no server, or the name of a network on a server.")
]


def is_file(target: str) -> bool:
    """A mistyped file name is still a file's, so that the error is about the file."""
    return Path(target).suffix in MODEL_SUFFIXES or Path(target).is_file()


def open_client(target: str, local: Local, remote: Remote) -> "clinfer.Client":
    if not is_file(target):
        return remote.connect()
    from clinfer_server import Runtime

    return Runtime(**local.settings())


@contextmanager
def open_network(target: str, local: Local, remote: Remote) -> Iterator["clinfer.Network"]:
    with open_client(target, local, remote) as client:
        yield client.load_network(target, progress=True) if is_file(target) else client.network(target)
