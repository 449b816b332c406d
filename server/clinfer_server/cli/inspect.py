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
    from clinfer.descriptions import NetworkInfo, Shape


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
    as_json: options.Json = False,
    *,
    local: options.Local,
    remote: options.Remote,
) -> None:
    """Show how a network runs. Lists its tensors, placement, fusion, memory, fallback and batching."""
    from clinfer.profile import some
    from clinfer.tensor_info import shape_text

    shapes = [options.parse_shapes(shape)] if shape else []
    if kernels and not named_device:
        raise typer.BadParameter("name a device with --target too", param_hint="--kernels")
    if named_device:
        info = _inspect_for(named_device, Path(target), local, shapes, kernels)
    else:
        with subjects.open_client(target, local, remote) as client:
            if subjects.is_file(target):
                info = replace(client.validate_network(target, shapes=shapes), name=Path(target).stem)
            else:
                info = client.network(target).info
    if as_json:
        output.print_json(asdict(info))
        return
    tensors = [("input", tensor) for tensor in info.inputs] + [("output", tensor) for tensor in info.outputs]
    output.print_table(
        ("", "name", "type", "shape"), ((role, t.name, t.dtype, shape_text(t.shape)) for role, t in tensors)
    )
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


def _inspect_for(
    device: str, model: Path, local: options.Local, shapes: "list[dict[str, Shape]]", folder: Path | None
) -> "NetworkInfo":
    from clinfer.descriptions import NetworkOptions
    from clinfer_server.runtime import Settings
    from clinfer_server.runtime.offline import generate_for

    info, kernels = generate_for(device, model, Settings(**local.settings()), NetworkOptions(shapes=shapes))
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
