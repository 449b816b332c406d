"""The command `clinfer inspect`."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from clinfer_server.backends.names import COPY
from clinfer_server.cli import options, output, subjects
from clinfer_server.cli.options import option

if TYPE_CHECKING:
    from clinfer.descriptions import NetworkInfo, NetworkOptions
    from clinfer.tensor_info import TensorInfo

_SHOWN_CHARACTERS = 80
"""Of a value in the metadata. --json has it whole."""


def inspect(
    target: subjects.Target,
    named_device: Annotated[
        str | None, option("target", "A device to compile for, which need not be present.", metavar="NAME")
    ] = None,
    kernels: Annotated[
        Path | None,
        option("kernels", "With --target, write each kernel there.", metavar="FOLDER", file_okay=False),
    ] = None,
    shape: options.Shapes = None,
    signature: options.Signature = None,
    as_json: options.Json = False,
    *,
    local: options.Local,
    remote: options.Remote,
) -> None:
    """Show how a network runs. Lists its tensors, placement, fusion, memory, fallback and batching."""
    from clinfer.descriptions import NetworkOptions
    from clinfer.profile import some

    shapes = [options.parse_shapes(shape)] if shape else []
    if kernels and not named_device:
        raise typer.BadParameter("name a device with --target too", param_hint="--kernels")
    if named_device:
        info = _inspect_for(
            named_device, Path(target), local, NetworkOptions(shapes=shapes, signature=signature), kernels
        )
    else:
        with subjects.open_client(target, local, remote) as client:
            if subjects.is_file(target):
                info = client.validate_network(target, shapes=shapes, signature=signature)
                info = replace(info, name=Path(target).stem)
            else:
                info = subjects.loaded_network(client, target, signature).info
    if as_json:
        output.print_json(asdict(info))
        return
    _print_tensors(info)
    if info.metadata:
        print()
        output.print_table(("metadata", "value"), ((k, _shortened(v)) for k, v in info.metadata.items()))
    print()
    output.print_table(
        ("workload", "backend", "method", "nodes"),
        ((step.name, step.backend, step.method, some(step.nodes)) for step in info.placement),
    )
    if info.fallbacks:
        nodes_by_reason = defaultdict(list)
        for node, reason in info.fallbacks.items():
            nodes_by_reason[reason].append(node)
        print()
        output.print_table(
            ("reason for fallback", "nodes"), ((why, some(nodes)) for why, nodes in nodes_by_reason.items())
        )
    print()
    if verdict := batching(info):
        print(output.printable(verdict))
    print(summary(info))


def _print_tensors(info: "NetworkInfo") -> None:
    from clinfer.tensor_info import shape_text, type_text

    tensors = [("input", tensor) for tensor in info.inputs] + [("output", tensor) for tensor in info.outputs]
    columns = {
        "": [role for role, _ in tensors],
        "name": [tensor.name for _, tensor in tensors],
        "alias": [tensor.alias or "" for _, tensor in tensors],
        "type": [type_text(tensor.dtype) for _, tensor in tensors],
        "shape": [shape_text(tensor.shape) for _, tensor in tensors],
        "labels": [_labels(tensor) for _, tensor in tensors],
    }
    shown = {title: cells for title, cells in columns.items() if any(cells)}
    output.print_table(list(shown), zip(*shown.values(), strict=True))
    if info.signatures:
        marked = (f"{each} (this one)" if each == info.signature else each for each in info.signatures)
        print(f"\nsignatures: {', '.join(map(output.printable, marked))}")


def _labels(tensor: "TensorInfo") -> str:
    return (
        f"{len(tensor.labels):,}: {_shortened(', '.join(map(str, tensor.labels)))}" if tensor.labels else ""
    )


def _shortened(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."


def _inspect_for(
    device: str, model: Path, local: options.Local, wanted: "NetworkOptions", folder: Path | None
) -> "NetworkInfo":
    from clinfer_server.runtime import Settings
    from clinfer_server.runtime.offline import generate_for

    info, kernels = generate_for(device, model, Settings(**local.settings()), wanted)
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        for name, kernel in kernels.items():
            (folder / f"{name}.cl").write_text(kernel.source)
    return info


def summary(info: "NetworkInfo") -> str:
    nodes = {node for step in info.placement if step.name != COPY for node in step.nodes}
    backends = Counter(step.backend for step in info.placement)
    workloads = ", ".join(f"{count} on {backend}" for backend, count in backends.items())
    return (
        f"nodes: {len(nodes)}; workloads: {workloads or 'none'}; "
        f"weights: {output.size(info.weight_bytes)}; intermediates: {output.size(info.arena_bytes)}"
    )


def batching(info: "NetworkInfo") -> str:
    if not info.batch_axes:
        return info.unbatched_reason and f"requests cannot be joined: {info.unbatched_reason}"
    verdict = f"requests can be joined along {_axes(info.batch_axes)}"
    if info.length_axes:
        return f"{verdict}, and may differ in length along {_axes(info.length_axes)}"
    return (
        f"{verdict}, if their lengths are equal: {info.unpadded_reason}" if info.unpadded_reason else verdict
    )


def _axes(axes: Mapping[str, int]) -> str:
    return ", ".join(f"axis {axis} of {name!r}" for name, axis in axes.items())
