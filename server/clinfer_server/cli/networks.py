"""clinfer load, reload, unload and list: the networks of a running server."""

import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

import clinfer
from clinfer.defaults import Precision
from clinfer_server.cli import options, output
from clinfer_server.cli.inspect import batching, summary
from clinfer_server.cli.options import option

if TYPE_CHECKING:
    from clinfer.descriptions import NetworkInfo
    from clinfer.tensor_info import TensorInfo


def load(
    model: options.ModelFile,
    name: Annotated[str | None, option("name", "The network's name. By default the file's stem.")] = None,
    backends: Annotated[
        str | None, option("backends", "In order of preference. By default the server's.", metavar="LIST")
    ] = None,
    precision: Annotated[Precision | None, option("precision", "By default the server's.")] = None,
    shape: options.Shapes = None,
    max_batch: Annotated[
        int | None, option("max-batch", "The most rows in a batch; 0 is off. By default, what gains.", min=0)
    ] = None,
    signature: options.Signature = None,
    as_json: options.Json = False,
    *,
    remote: options.Remote,
) -> None:
    """Upload a model to a running server. It replaces a network of the same name once it is ready."""
    shapes = [options.parse_shapes(shape)] if shape else []
    with remote.connect() as client:
        network = client.load_network(
            model,
            name=name,
            progress=True,
            backends=options.comma_separated(backends) if backends else (),
            precision=precision,
            shapes=shapes,
            max_batch=max_batch,
            signature=signature,
        )
    _report(network.info, as_json)


def reload(
    name: Annotated[str, typer.Argument(help="A model under the paths that the server was started with.")],
    as_json: options.Json = False,
    *,
    remote: options.Remote,
) -> None:
    """Have a running server read a model and its settings again. If that fails, the old network stays."""
    with remote.connect() as client:
        _report(client.reload_network(name).info, as_json)


def unload(
    names: Annotated[list[str], typer.Argument(help="Loaded networks.", metavar="NAME")],
    as_json: options.Json = False,
    *,
    remote: options.Remote,
) -> None:
    """Unload networks from a running server. If one is unknown, none is unloaded."""
    with remote.connect() as client:
        networks = {name: client.network(name) for name in names}
        for network in networks.values():
            network.unload()
    if as_json:
        output.print_json(list(networks))
    else:
        print(f"unloaded {', '.join(map(repr, networks))}")


def list_networks(
    as_json: options.Json = False,
    *,
    remote: options.Remote,
) -> None:
    """List the networks of a running server. Models that failed to load go to standard error."""
    with remote.connect() as client:
        networks, failures = client.networks(), client.load_failures()
    if as_json:
        output.print_json([asdict(network.info) for network in networks])
    else:
        header = "name", "version", "inputs", "outputs", "backends", "device", "settings", ">weights"
        output.print_table(header, map(_row, networks))
    for name, reason in failures.items():
        print(output.printable(f"{name!r} failed: {reason}"), file=sys.stderr)


def _report(loaded: "NetworkInfo", as_json: bool) -> None:
    if as_json:
        output.print_json(asdict(loaded))
    else:
        print(f"loaded {loaded.name!r} ({summary(loaded)})")
        if loaded.unbatched_reason:
            print(output.printable(batching(loaded)))


def _row(network: "clinfer.Network") -> tuple[str, ...]:
    backends = ", ".join(dict.fromkeys(step.backend for step in network.placement))
    info, tensors = network.info, map(_tensors, (network.inputs, network.outputs))
    # The backends have a column, and a switch is shown only if it is off.
    settings = " ".join(
        f"{key}={value}" for key, value in info.settings.items() if value != "true" and key != "backends"
    )
    return info.name, info.version, *tensors, backends, info.device, settings, output.size(info.weight_bytes)


def _tensors(tensors: "list[TensorInfo]") -> str:
    from clinfer.tensor_info import shape_text, type_text

    return ", ".join(
        f"{tensor.name} {type_text(tensor.dtype)}{shape_text(tensor.shape)}" for tensor in tensors
    )
