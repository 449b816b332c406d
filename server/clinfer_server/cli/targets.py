"""What a command acts on: a model file in this process, or a network on a running server."""

from pathlib import Path
from typing import Annotated

import typer

import clinfer
from clinfer_server.cli import options

Target = Annotated[
    str, typer.Argument(help="A model file, which needs no server, or the name of a network on a server.")
]


def is_file(target: str) -> bool:
    """A mistyped file name is still a file's, so that the error is about the file."""
    return Path(target).suffix in options.MODEL_SUFFIXES or Path(target).is_file()


def open_client(
    target: str,
    address: str,
    token: str | None,
    device: str | None,
    backends: str,
    precision: str,
    portable: bool,
) -> "clinfer.Client":
    if not is_file(target):
        return clinfer.connect(address, token=token)
    from clinfer_server import Runtime

    preferred = options.comma_separated(backends)
    return Runtime(device=device, backends=preferred, precision=precision, portable=portable)


def open_network(client: "clinfer.Client", target: str) -> "clinfer.Network":
    return client.load_network(target, progress=True) if is_file(target) else client.network(target)
