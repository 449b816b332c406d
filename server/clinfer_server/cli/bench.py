"""The command `clinfer bench`."""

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
from clinfer_server.cli import options, output, subjects
from clinfer_server.cli.options import option

TRANSPORTS = ("shared", "local", "grpc-shared", "grpc")


def bench(
    target: Annotated[
        str, typer.Argument(help="A loaded network's name, or a model file to load meanwhile.")
    ],
    files: options.InputFiles = None,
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
    *,
    remote: options.Remote,
) -> None:
    """Time a network on a running server. Gives latency and throughput, by transport and concurrency."""
    from clinfer_server.cli.load_generator import measure
    from clinfer_server.cli.samples import timing_inputs

    transports, counts = options.comma_separated(transport), options.comma_separated(concurrency)
    if not set(transports) <= set(TRANSPORTS):
        raise typer.BadParameter(f"choose from {', '.join(TRANSPORTS)}", param_hint="--transport")
    if not all(count.isdecimal() and 1 <= int(count) <= 256 for count in counts):
        raise typer.BadParameter("give numbers from 1 to 256, such as 1,4,16", param_hint="--concurrency")
    if plot and not find_spec("matplotlib"):
        raise clinfer.UnsupportedError("--plot needs matplotlib; install it with pip")
    shapes = options.parse_shapes(shape)

    rows = []
    with remote.connect() as client, ExitStack() as stack:
        if subjects.is_file(target):
            network = client.load_network(target, name=f"bench-{os.getpid()}", progress=True)
            stack.callback(network.unload)
        else:
            network = client.network(target)
        inputs = timing_inputs(network.inputs, files or (), shapes)
        for kind, count in output.track(list(product(transports, map(int, counts))), "timing"):
            caller = partial(_caller, remote, network.name, inputs, kind)
            rows.append({"transport": kind, "concurrency": count, **asdict(measure(caller, count, seconds))})

    if as_json:
        output.print_json(rows)
    else:
        header = ("transport", ">clients", ">requests/s", ">p50 ms", ">p90 ms", ">p99 ms")
        output.print_table(header, map(_cells, rows))
    if plot:
        _draw(rows, target, plot)


@contextmanager
def _caller(
    remote: options.Remote, name: str, inputs: Mapping[str, Any], transport: str
) -> Iterator[Callable[[], object]]:
    with remote.connect(transport="grpc" if "grpc" in transport else "auto") as client:
        network = client.network(name)
        if "shared" in transport:
            binding = network.bind({key: array.shape for key, array in inputs.items()})
            for key, array in inputs.items():
                binding.inputs[key][...] = array
            yield binding.run
        else:
            if transport == "local":
                network.import_inputs({})  # fails without the local socket, where a run would take gRPC
            yield partial(network.run, inputs)


def _cells(row: dict[str, Any]) -> tuple[object, ...]:
    latencies = (f"{row[key]:.3f}" for key in ("p50_ms", "p90_ms", "p99_ms"))
    return row["transport"], row["concurrency"], f"{row['requests_per_second']:,.0f}", *latencies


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
