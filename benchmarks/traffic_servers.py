"""The contenders of the traffic benchmark: Triton, and clinfer from one or more source trees."""

import os
import shlex
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks import triton_peer
from benchmarks.traffic_cases import export_missing
from benchmarks.traffic_clients import through_clinfer
from tests.servers import ServerProcess

PEER, OURS, STREAM = "Triton", "clinfer", "clinfer, own client"


@dataclass(frozen=True)
class Contender:
    """A server, with the clients that call it inline and through shared memory."""

    name: str
    inline: Callable
    shared: Callable | None
    batch_counts: Callable
    """Gives the requests and the runs so far."""
    server: ServerProcess | None = None


def start_all(stack, networks, environment, folder, precision, others):
    """Starts the servers side by side. Gives the contenders, and the error of each server that did not start.

    Each of `others` is a source tree, followed by any options for its `clinfer serve`.
    """

    def triton():
        peers = [network.peer for network in networks]
        address = stack.enter_context(triton_peer.serve(environment, peers, folder / "triton"))
        connect = partial(triton_peer.connect, environment, address)
        return Contender(PEER, connect, connect, partial(triton_peer.batch_counts, environment, address))

    def clinfer(name, tree=None, *options):
        exported.result()
        sources = [Path(tree, part).resolve(strict=True) for part in ("server", "client")] if tree else []
        paths = os.pathsep.join(filter(None, [*map(str, sources), os.environ.get("PYTHONPATH")]))
        variables = dict(option.split("=", 1) for option in options if option.startswith("CLINFER_"))
        options = [option for option in options if not option.startswith("CLINFER_")]
        arguments = [*(network.path for network in networks), "--precision", precision, *options]
        server = stack.enter_context(ServerProcess(*arguments, env={"PYTHONPATH": paths, **variables}))
        with server.connect() as client:
            for network in client.networks():
                if network.info.fallbacks:
                    print(f"{name} runs {len(network.info.fallbacks)} nodes of {network.name} without OpenCL")
        inline = partial(triton_peer.connect, environment, server.address)
        own_client = partial(through_clinfer, server.address)
        return Contender(name, inline, own_client, partial(_batch_counts, server), server)

    with ThreadPoolExecutor(3 + len(others)) as pool:
        exported = pool.submit(export_missing, networks)
        starts = {PEER: pool.submit(triton), OURS: pool.submit(clinfer, OURS)}
        starts |= {other: pool.submit(clinfer, other, *shlex.split(other)) for other in others}
    failures = {name: error for name, start in starts.items() if (error := start.exception())}
    contenders = {name: start.result() for name, start in starts.items() if name not in failures}
    if ours := contenders.get(OURS):
        contenders[STREAM] = replace(ours, name=STREAM, inline=ours.shared, shared=None)
    return contenders, failures


def _batch_counts(server):
    return server.metric("clinfer_batch_size_sum"), server.metric("clinfer_batch_size_count")
