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
def open_network(
    target: str, signature: str | None, local: Local, remote: Remote
) -> Iterator["clinfer.Network"]:
    with open_client(target, local, remote) as client:
        if is_file(target):
            yield client.load_network(target, signature=signature, progress=True)
        else:
            yield loaded_network(client, target, signature)


def loaded_network(client: "clinfer.Client", name: str, signature: str | None) -> "clinfer.Network":
    network = client.network(name)
    if signature and signature != network.info.signature:
        raise clinfer.InvalidArgumentError(
            f"network {name!r} does not serve the signature {signature!r}; "
            "give the model's file, or load it with `clinfer load --signature`"
        )
    return network
