"""The command `clinfer bench`."""

import math
import os
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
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

_REACHED = 0.98
"""The share of --rate that counts as reaching it."""
_NOT_REACHED = (
    "{transport} at --concurrency {concurrency} sent {requests_per_second:,.1f} requests a second, "
    "not {rate:,g}, so its latencies grow with --seconds; lower --rate or raise --concurrency"
)


def bench(
    target: Annotated[
        str, typer.Argument(help="A loaded network's name, or a model file to load meanwhile.")
    ],
    files: options.InputFiles = None,
    shape: Annotated[
        list[str] | None,
        option(
            "shape",
            "An input's shape, where the model leaves it open. Ranges (8-256) and lists (32/64) mix sizes.",
            metavar="NAME=1x3x8",
        ),
    ] = None,
    seed: Annotated[int, option("seed", "For mixed shapes and made-up inputs.", min=0)] = 0,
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
    rate: Annotated[
        float | None,
        option("rate", "Send so many requests a second in all, and time each from when it was due."),
    ] = None,
    seconds: Annotated[float, option("seconds", "How long each row is timed.", min=0)] = 2,
    plot: Annotated[Path | None, option("plot", "Also draw the rows into this image file.")] = None,
    signature: options.Signature = None,
    as_json: options.Json = False,
    *,
    remote: options.Remote,
) -> None:
    """Time a network on a running server. Gives latency and throughput, by transport and concurrency."""
    from clinfer_server.cli.load_generator import LoadGenerator, summarise
    from clinfer_server.cli.mixed_shapes import parse_mixed_shapes
    from clinfer_server.cli.samples import timing_requests

    transports, counts = options.comma_separated(transport), options.comma_separated(concurrency)
    if not set(transports) <= set(TRANSPORTS):
        raise typer.BadParameter(f"choose from {', '.join(TRANSPORTS)}", param_hint="--transport")
    if not all(count.isdecimal() and 1 <= int(count) <= 256 for count in counts):
        raise typer.BadParameter("give numbers from 1 to 256, such as 1,4,16", param_hint="--concurrency")
    if rate is not None and not 1e-3 <= rate <= 1e9:
        raise typer.BadParameter("give requests a second, from 0.001 to 1e9", param_hint="--rate")
    if not math.isfinite(seconds):
        raise typer.BadParameter("give a finite number", param_hint="--seconds")
    if plot and not find_spec("matplotlib"):
        raise clinfer.UnsupportedError("--plot needs matplotlib; install it with pip")
    shapes = parse_mixed_shapes(shape)

    rows = []
    with remote.connect() as client, ExitStack() as stack:
        if subjects.is_file(target):
            network = client.load_network(
                target, name=f"bench-{os.getpid()}", signature=signature, progress=True
            )
            stack.callback(network.unload)
        else:
            network = subjects.loaded_network(client, target, signature)
        inputs = subjects.for_files(network, files or ()).inputs
        requests = timing_requests(inputs, files or (), shapes, seed)
        if any(array.dtype.hasobject for array in requests[0].values()):  # shared memory holds no strings
            transports = [each for each in transports if "shared" not in each] or transports
        for kind, count in output.track(list(product(transports, map(int, counts))), "timing"):
            callers = [partial(_caller, remote, network.name, requests, kind, i) for i in range(count)]
            with LoadGenerator(count) as generator:
                report = summarise(generator.run(callers, seconds, rate))
            rows.append({"transport": kind, "concurrency": count, **asdict(report)})
            if rate:
                rows[-1] |= {"rate": rate, "rate_reached": report.requests_per_second >= _REACHED * rate}

    if as_json:
        output.print_json(rows)
    else:
        header = ("transport", ">clients", ">requests/s", ">p50 ms", ">p90 ms", ">p99 ms")
        output.print_table(header, map(_cells, rows))
    for row in rows:
        if rate and not row["rate_reached"]:
            print(_NOT_REACHED.format(**row), file=sys.stderr)
    if plot:
        _draw(rows, target, plot)


@contextmanager
def _caller(
    remote: options.Remote, name: str, requests: Sequence[Mapping[str, Any]], transport: str, index: int
) -> Iterator[Callable[[], object]]:
    from clinfer_server.cli.load_generator import in_turn

    with remote.connect(transport="grpc" if "grpc" in transport else "auto") as client:
        network = client.network(name)
        if "shared" in transport:
            yield in_turn([binding.run for binding in _bindings(network, requests)], index)
        else:
            if transport == "local":
                network.import_inputs({})  # fails without the local socket, where a run would take gRPC
            yield in_turn([partial(network.run, inputs) for inputs in requests], index)


def _bindings(
    network: "clinfer.Network", requests: Sequence[Mapping[str, Any]]
) -> Iterator["clinfer.Binding"]:
    """One for each request. Requests of the same shapes share theirs."""
    bound: dict[Hashable, clinfer.Binding] = {}
    for inputs in requests:
        shapes = {name: array.shape for name, array in inputs.items()}
        if (key := tuple(shapes.values())) not in bound:
            bound[key] = network.bind(shapes)
            for name, array in inputs.items():
                bound[key].inputs[name][...] = array
        yield bound[key]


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
