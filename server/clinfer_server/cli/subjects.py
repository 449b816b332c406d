"""What a command acts on: a model file in this process, or a network on a running server."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

import clinfer
from clinfer.defaults import MODEL_SUFFIXES
from clinfer_server.cli.options import Local, Remote, named_path
from clinfer_server.media import folders

log = logging.getLogger(__name__)

Target = Annotated[
    str,
    typer.Argument(
        help="A model's file or folder, which needs no server, or the name of a network on a server."
    ),
]


def is_file(target: str) -> bool:
    """A mistyped file name is still a file's, so that the error is about the file.

    A folder is written as a path, since a network is often named after the folder that it came from.
    """
    path = Path(target)
    is_folder = ("/" in target or target in (".", "..")) and path.is_dir()
    return path.suffix in MODEL_SUFFIXES or path.is_file() or is_folder


def open_client(target: str, local: Local, remote: Remote) -> "clinfer.Client":
    if not is_file(target):
        if folders.is_model_folder(Path(target)):
            log.warning("%s is taken as a network on the server; for the folder, write ./%s", target, target)
        return remote.connect()
    from clinfer_server import Runtime

    return Runtime(**local.settings())


@contextmanager
def open_network(
    target: str, signature: str | None, local: Local, remote: Remote, **processing: Any
) -> Iterator["clinfer.Network"]:
    """`processing` has keys of the settings file. Those that are None are left out."""
    processing = {key: value for key, value in processing.items() if value is not None}
    if processing and not is_file(target):
        raise clinfer.InvalidArgumentError(
            f"--{min(processing)} is for a folder, such as ./NAME; a server has its own settings"
        )
    with open_client(target, local, remote) as client:
        if is_file(target):
            yield client.load_network(target, signature=signature, processing=processing, progress=True)
        else:
            yield loaded_network(client, target, signature)


def for_files(network: "clinfer.Network", files: Sequence[str]) -> "clinfer.Network":
    """The bare model, unless one of these arguments is text or an image for a network that takes those."""
    own = {info.name for info in network.inputs}
    named = map(named_path, files)
    is_raw = (name in own if name else path.suffix not in (".npy", ".npz") for name, path in named)
    return network if any(is_raw) else network.bare


def loaded_network(client: "clinfer.Client", name: str, signature: str | None) -> "clinfer.Network":
    network = client.network(name)
    if signature and signature != network.info.signature:
        raise clinfer.InvalidArgumentError(
            f"network {name!r} does not serve the signature {signature!r}; "
            "give the model's file, or load it with `clinfer load --signature`"
        )
    return network
