"""Put models' kernels through the vendors' compilers. Fails if one cannot be built or launched."""

import json
import os
import random
import re
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from itertools import chain, product, zip_longest
from pathlib import Path
from typing import NamedTuple

from clinfer.descriptions import NetworkOptions
from clinfer_server.backends.opencl.compiler.codegen import generate
from clinfer_server.backends.opencl.compiler.codegen.kernel import KernelText
from clinfer_server.backends.opencl.compiler.codegen.limits import lowered
from clinfer_server.backends.opencl.compiler.ir.tensor import Matmul
from clinfer_server.backends.opencl.compiler.passes.kernel_spec import KernelLimits
from clinfer_server.backends.opencl.device.disk_cache import DiskCache
from clinfer_server.backends.opencl.launch.program import source_of
from clinfer_server.backends.opencl.offline import GeneratedKernel
from clinfer_server.backends.protocol import NodeRefusedError
from clinfer_server.cli.output import print_table
from clinfer_server.runtime import Settings
from clinfer_server.runtime.offline import generate_for
from tools.lab.arguments import parser_for
from tools.lab.compilers import COMPILERS, Compiler, Report
from tools.lab.folder import LAB, write_whole

_SOURCE_ERROR = re.compile(r":\d+:\d+: (fatal )?error")


class Outcome(NamedTuple):
    """The form of a kernel that a load would end with."""

    kernel: KernelText
    report: Report
    is_float_matmul: bool
    was_regenerated: bool

    @property
    def fault(self) -> str:
        report = self.report
        if report.error:
            return f"does not build: {report.error.strip()}"
        return "is refused" if report.launched_with == 0 or (report.free_local_bytes or 0) < 0 else ""


def cached_report(compiler: Compiler, cache: DiskCache, kernel: KernelText) -> Report:
    """Errors are not kept: a crash may not recur."""
    key = f"{kernel.group_size} {source_of(kernel)}"
    if saved := cache.get(key):
        return Report(**json.loads(saved))
    report = compiler.report(kernel)
    if not report.error:
        cache.put(key, json.dumps(report._asdict()).encode())
    return report


def fit(generated: GeneratedKernel, report_on: Callable[[KernelText], Report]) -> Outcome:
    """Lower the kernel's limits until the driver takes it, as a load does.

    A load would also step down after an error in the source, which would hide that error from the lab.
    """
    spec, kernel = generated.spec, generated.kernel.as_text()
    is_float_matmul = isinstance(anchor := spec.sketch.anchor, Matmul) and anchor.dtype.kind == "f"
    while True:
        report = report_on(kernel)
        outcome = Outcome(kernel, report, is_float_matmul, was_regenerated=spec is not generated.spec)
        if not outcome.fault or _SOURCE_ERROR.search(report.error):
            return outcome
        reported = None
        if report.max_group_size is not None:
            reported = KernelLimits(report.max_group_size, kernel.local_bytes + report.free_local_bytes)
        if not (limits := lowered(kernel.needs, reported)):
            return outcome
        try:
            kernel = generate(spec := spec.within(limits)).as_text()
        except NodeRefusedError:
            return outcome


def sample(kernels: list[GeneratedKernel], count: int | None) -> list[GeneratedKernel]:
    """One of each method in turn, so that a few kernels cover many."""
    by_method = {}
    for each in random.Random(0).sample(kernels, len(kernels)):
        by_method.setdefault(each.kernel.grid.method, []).append(each)
    return list(filter(None, chain(*zip_longest(*by_method.values()))))[:count]


def examine(target: str, models: list[Path], precisions: list[str], count: int | None) -> list[tuple]:
    """The table's rows for one device. Kernels that fail or spill are named on the way, and saved."""
    outcomes = {precision: {} for precision in precisions}
    with closing(COMPILERS[target]) as compiler:
        cache = DiskCache(LAB / "reports", f"{target} {compiler.program().stat().st_mtime_ns}")
        for precision, model in product(precisions, models):
            kernels = generate_for(target, model, Settings(precision=precision), NetworkOptions()).kernels
            for each in sample(list(kernels.values()), count):
                outcome = fit(each, partial(cached_report, compiler, cache))
                outcomes[precision][each.kernel.name] = outcome
                if (spilled := outcome.report.spilled_bytes) or outcome.fault:
                    kernel = outcome.kernel
                    file = write_whole(LAB / f"kernels/{kernel.name}.cl", source_of(kernel).encode())
                    what = f"{target}, {precision}, {model.stem}: {file} ({each.kernel.grid.method})"
                    print(what, outcome.fault or f"spills {spilled} bytes", file=sys.stderr)
    return [(target, precision, list(found.values())) for precision, found in outcomes.items()]


def cells(target: str, precision: str, outcomes: list[Outcome]) -> list[str]:
    reports = [each.report for each in outcomes]
    launches = [each.launched_with for each in reports if each.launched_with is not None]
    ratios = sorted(
        filter(None, (each.report.load_cycles_per_fma for each in outcomes if each.is_float_matmul))
    )
    counts = [
        len(outcomes),
        sum(not each.error for each in reports),
        sum(map(bool, launches)) if launches else "",
        sum(each.was_regenerated for each in outcomes),
        sum(each.spilled_bytes > 0 for each in reports),
        max((each.spilled_bytes for each in reports), default=0),
        f"{ratios[len(ratios) // 2]:.1f}, {ratios[-1]:.1f}" if ratios else "",
    ]
    return [target, precision, *map(str, counts)]


def main() -> None:
    parser = parser_for(__doc__, COMPILERS)
    parser.add_argument("--sample", type=int, metavar="N", help="at most so many kernels of each model")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="devices at a time")
    arguments = parser.parse_args()
    for target in arguments.targets:
        COMPILERS[target].program()
    work = partial(examine, models=arguments.models, precisions=arguments.precisions, count=arguments.sample)
    with ProcessPoolExecutor(arguments.jobs) as pool:
        rows = list(chain(*pool.map(work, arguments.targets)))
    counts = ">kernels", ">built", ">launched", ">made smaller", ">spilling", ">most bytes"
    header = "target", "precision", *counts, ">matmuls' load/store cycles per FMA cycle: median, worst"
    print_table(header, (cells(*row) for row in rows))
    if faults := sum(bool(each.fault) for *_, outcomes in rows for each in outcomes):
        sys.exit(f"{faults} kernels could not be built or launched")


if __name__ == "__main__":
    main()
