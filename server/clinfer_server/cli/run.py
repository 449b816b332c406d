"""clinfer run, and clinfer profile."""

from pathlib import Path
from typing import Annotated, Any

import typer

from clinfer_server.cli import options, output, subjects
from clinfer_server.cli.options import option

_MOST_LABELLED_ROWS = 100


def run(
    target: subjects.Target,
    files: options.InputFiles = None,
    destination: Annotated[
        Path | None, option("output", "Save the outputs in this .npz or .npy file.")
    ] = None,
    texts: Annotated[
        list[str] | None, typer.Option("--text", help="A text, for a network with a tokenizer. Repeat it.")
    ] = None,
    pairs: Annotated[
        list[str] | None, typer.Option("--text-pair", help="A second text, such as a passage to rank.")
    ] = None,
    truncate: Annotated[bool, option("truncate", "Cut a text that is too long.")] = False,
    pooling: Annotated[
        str | None, typer.Option("--pooling", help="For a folder that does not say: mean, cls or last.")
    ] = None,
    signature: options.Signature = None,
    as_json: options.Json = False,
    *,
    local: options.Local,
    remote: options.Remote,
) -> None:
    """Run a network once, on tensors, images or text."""
    import numpy as np

    from clinfer.tensor_info import type_text
    from clinfer_server.cli.labels import best_classes
    from clinfer_server.cli.tensor_files import read_inputs, write_outputs

    if destination and destination.suffix not in (".npy", ".npz"):
        raise typer.BadParameter(f"name a .npz or .npy file, got {destination}", param_hint="--output")
    with subjects.open_network(target, signature, local, remote, pooling=pooling) as network:
        if texts and (files or "text" not in [info.name for info in network.inputs]):
            problem = "give files or --text, not both" if files else "this network takes no text"
            raise typer.BadParameter(problem, param_hint="--text")
        tensors = (subjects.for_files(network, files) if files else network).inputs
        inputs: dict[str, Any] = {"text": texts} if texts else read_inputs(files or (), tensors)
        if network.info.bare_inputs and not inputs:
            raise typer.BadParameter("give --text" if tensors[0].name == "text" else "give an image's file")
        extras = {"text_pair": pairs, "truncate": truncate and "text" in inputs}
        outputs = network.run(inputs | {name: value for name, value in extras.items() if value})
    infos = (*network.outputs, *network.bare.outputs)
    classes = {
        x.name: best_classes(x.labels, outputs[x.name]) for x in infos if x.labels and x.name in outputs
    }
    if destination:
        write_outputs(destination, outputs)
    if as_json:
        printed = {
            name: {"dtype": a.dtype, "shape": a.shape, "data": a.tolist()} for name, a in outputs.items()
        }
        for name, rows in classes.items():
            printed[name]["classes"] = [[each._asdict() for each in row] for row in rows]
        output.print_json(printed)
        return
    for name, array in outputs.items():
        print(output.printable(name), type_text(array.dtype), list(array.shape))
        if not destination:
            print(np.array2string(array, precision=5, suppress_small=True, threshold=100))
        for index, row in enumerate(classes.get(name, ())[:_MOST_LABELLED_ROWS]):
            best = (each.label if each.score is None else f"{each.label} ({each.score:.4g})" for each in row)
            print(f"{index}: {output.printable('; '.join(best))}")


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
        (inputs,) = timing_requests(subjects.for_files(network, files or ()).inputs, files or (), shapes)
        network.run(inputs)
        with network.profile() as recorded:
            for _ in output.track(range(runs), "profiling"):
                network.run(inputs)
    print(recorded.to_json() if as_json else "\n".join(map(output.printable, recorded.table().split("\n"))))
    if trace:
        trace.write_text(recorded.to_trace())
