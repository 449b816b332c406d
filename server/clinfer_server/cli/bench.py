"""clinfer bench."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import typer

import clinfer
from clinfer_server.cli import options
from clinfer_server.cli.options import option

TRANSPORTS = ("shared", "local", "grpc-shared", "grpc")


def bench(
    target: Annotated[
        str, typer.Argument(help="A loaded network's name, or a model file to load meanwhile.")
    ],
    address: options.Address = options.DEFAULT_ADDRESS,
    shape: options.Shapes = None,
    transport: Annotated[
        str,
        option(
            "transport",
            "shared and local: shared memory and inline tensors on the local socket. "
            "grpc-shared and grpc: the same over gRPC.",
            metavar="LIST",
        ),
    ] = "shared,local,grpc",
    concurrency: Annotated[str, option("concurrency", "Numbers of client processes.", metavar="LIST")] = "1",
    seconds: Annotated[float, option("seconds", "How long each row is timed.", min=0)] = 2,
    plot: Annotated[Path | None, option("plot", "Also draw the rows into this image file.")] = None,
    as_json: options.Json = False,
    token: options.Token = None,
) -> None:
    """Time a network on a running server: latency and throughput, by transport and concurrency."""
    from rich.console import Console
    from rich.progress import track

    from clinfer_server.cli.load_generator import measure

    transports, counts = options.comma_separated(transport), options.comma_separated(concurrency)
    if not set(transports) <= set(TRANSPORTS):
        raise typer.BadParameter(f"choose from {', '.join(TRANSPORTS)}", param_hint="--transport")
    if not all(count.isdecimal() and 1 <= int(count) <= 256 for count in counts):
        raise typer.BadParameter("give numbers from 1 to 256, such as 1,4,16", param_hint="--concurrency")
    if plot and not find_spec("matplotlib"):
        raise clinfer.UnsupportedError("--plot needs matplotlib; install it with pip")
    given = options.parse_shapes(shape)

    rows = []
    with clinfer.connect(address, token=token) as client, ExitStack() as stack:
        if Path(target).is_file():
            network = client.load_network(target, name=f"bench-{os.getpid()}", progress=True)
            stack.callback(network.unload)
        else:
            network = client.network(target)
        # Open sizes that were not given are 1.
        shapes = {
            t.name: tuple(d if isinstance(d, int) else 1 for d in t.shape or ()) for t in network.inputs
        }
        cases = list(product(transports, map(int, counts)))
        for kind, count in track(
            cases, "timing", console=Console(stderr=True), transient=True, refresh_per_second=1
        ):
            caller = partial(_caller, address, token, network.name, shapes | given, kind)
            rows.append({"transport": kind, "concurrency": count, **asdict(measure(caller, count, seconds))})

    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        _print_table(rows)
    if plot:
        _draw(rows, target, plot)


@contextmanager
def _caller(
    address: str, token: str | None, name: str, shapes: Mapping[str, tuple[int, ...]], transport: str
) -> Iterator[Callable[[], object]]:
    """Floats are random. Other inputs are zero, which is a valid index."""
    import numpy as np

    with clinfer.connect(address, token=token, transport="grpc" if "grpc" in transport else "auto") as client:
        network = client.network(name)
        random = np.random.default_rng(0)
        types = {tensor.name: tensor.dtype for tensor in network.inputs}
        inputs = {key: np.zeros(shape, types.get(key)) for key, shape in shapes.items()}
        for array in inputs.values():
            if array.dtype.kind == "f":
                array[...] = random.random(array.shape)
        if "shared" in transport:
            binding = network.bind(shapes)
            for key, array in inputs.items():
                binding.inputs[key][...] = array
            yield binding.run
        else:
            if transport == "local":
                network.import_inputs({})  # fails without the local socket, where a run would take gRPC
            yield partial(network.run, inputs)


def _print_table(rows: list[dict[str, Any]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    numbers = (
        Column(title, justify="right") for title in ("clients", "requests/s", "p50 ms", "p90 ms", "p99 ms")
    )
    table = Table("transport", *numbers, box=None)
    for row in rows:
        latencies = (f"{row[key]:.3f}" for key in ("p50_ms", "p90_ms", "p99_ms"))
        table.add_row(
            row["transport"], str(row["concurrency"]), f"{row['requests_per_second']:,.0f}", *latencies
        )
    Console().print(table)


def _draw(rows: list[dict[str, Any]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((10, 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    throughput, latency = figure.subplots(1, 2, sharex=True)
    for transport in dict.fromkeys(row["transport"] for row in rows):
        own = {key: [row[key] for row in rows if row["transport"] == transport] for key in rows[0]}
        throughput.plot("concurrency", "requests_per_second", "o-", data=own, label=transport)
        (line,) = latency.plot("concurrency", "p50_ms", "o-", data=own)
        latency.plot("concurrency", "p99_ms", ".:", data=own, color=line.get_color())
    clients = sorted({row["concurrency"] for row in rows})
    throughput.set(xlabel="clients", xticks=clients, ylabel="requests a second", ylim=0)
    latency.set(xlabel="clients", ylabel="ms: median, and p99 dotted", yscale="log")
    throughput.legend()
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise clinfer.InvalidArgumentError(f"cannot write {path}: {error}") from None
