"""The command `clinfer tune`."""

from contextlib import closing
from dataclasses import asdict
from functools import partial
from typing import Annotated

from clinfer_server.cli import options, output
from clinfer_server.cli.options import option

_NAME_LENGTH = 40


def tune(
    model: options.ModelFile,
    shape: options.Shapes = None,
    seconds: Annotated[float, option("seconds", "How long to try variants for.", min=0)] = 120,
    signature: options.Signature = None,
    as_json: options.Json = False,
    *,
    local: options.Local,
) -> None:
    """Search for quicker kernels on this device. Later loads use them, for the shapes that were tuned."""
    from clinfer.descriptions import NetworkOptions
    from clinfer.progress import progress_bar
    from clinfer_server.runtime import Engine, Settings

    wanted = NetworkOptions(shapes=[options.parse_shapes(shape)] if shape else [], signature=signature)
    with closing(Engine(Settings(**local.settings()))) as engine, progress_bar() as report:
        shapes, families, findings = engine.tune(
            model.stem, model, wanted, seconds, partial(report, "compile")
        )
    if as_json:
        searched = {"families": list(map(asdict, families)), "kernels": list(map(asdict, findings))}
        output.print_json({"shapes": shapes, **searched})
        return
    for family in families:
        outcome = family.fault or f"{(family.seconds or 0) * 1e3:.3f} ms" + " (chosen)" * family.is_chosen
        print(f"tile family {family.name}: {outcome}")
    output.print_table(
        ("workload", "last node", ">steps", ">variants tried", ">default µs", ">best µs", "method"),
        (
            (
                each.workload.name,
                next(reversed(each.workload.nodes), "")[-_NAME_LENGTH:],
                each.steps,
                f"{each.tried} of {each.variants}",
                f"{each.default_seconds * 1e6:,.1f}",
                f"{each.best_seconds * 1e6:,.1f}",
                each.workload.method,
            )
            for each in findings
        ),
    )
    before, after = sum(f.default_seconds for f in findings), sum(f.best_seconds for f in findings)
    inputs = ", ".join(f"{output.printable(name)} {list(sizes)}" for name, sizes in shapes.items())
    print(f"\nfor {inputs}, these kernels took {before * 1e3:.3f} ms and now take {after * 1e3:.3f} ms")
