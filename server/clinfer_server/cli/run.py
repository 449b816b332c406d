"""clinfer run, and clinfer profile."""

from pathlib import Path
from typing import Annotated

import typer

from clinfer_server.cli import options, output, subjects
from clinfer_server.cli.options import option


def run(
    target: subjects.Target,
    files: options.InputFiles = None,
    destination: Annotated[
        Path | None, option("output", "Save the outputs in this .npz or .npy file.")
    ] = None,
    signature: options.Signature = None,
    as_json: options.Json = False,
    *,
    local: options.Local,
    remote: options.Remote,
) -> None:
    """Run a network once, on inputs from files."""
    import numpy as np

    from clinfer.tensor_info import type_text
    from clinfer_server.cli.tensor_files import read_inputs, write_outputs

    if destination and destination.suffix not in (".npy", ".npz"):
        raise typer.BadParameter(f"name a .npz or .npy file, got {destination}", param_hint="--output")
    with subjects.open_network(target, signature, local, remote) as network:
        outputs = network.run(read_inputs(files or (), network.inputs))
    if destination:
        write_outputs(destination, outputs)
    if as_json:
        output.print_json(
            {name: {"dtype": a.dtype, "shape": a.shape, "data": a.tolist()} for name, a in outputs.items()}
        )
        return
    for name, array in outputs.items():
        print(output.printable(name), type_text(array.dtype), list(array.shape))
        if not destination:
            print(np.array2string(array, precision=5, suppress_small=True, threshold=100))


def profile(
    target: subjects.Target,
    files: options.InputFiles = None,
    shape: options.Shapes = None,
    runs: Annotated[int, option("runs", "How many runs to record.", min=1)] = 20,
    trace: Annotated[Path | None, option("trace", "Also write a trace that Perfetto opens.")] = None,
    signature: options.Signature = None,
    as_json: options.Json = False,
    *,
    local: options.Local,
    remote: options.Remote,
) -> None:
    """Time each workload of a network. Inputs that are not given are made up."""
    from clinfer_server.cli.samples import timing_requests

    shapes = options.parse_shapes(shape)
    with subjects.open_network(target, signature, local, remote) as network:
        (inputs,) = timing_requests(network.inputs, files or (), shapes)
        network.run(inputs)
        with network.profile() as recorded:
            for _ in output.track(range(runs), "profiling"):
                network.run(inputs)
    print(recorded.to_json() if as_json else "\n".join(map(output.printable, recorded.table().split("\n"))))
    if trace:
        trace.write_text(recorded.to_trace())
