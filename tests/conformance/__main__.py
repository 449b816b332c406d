"""Run ONNX's operator cases: `python -m tests.conformance [--backends opencl] [--jobs N] [PATTERN]`."""

import argparse
import multiprocessing
import os
import re
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.conformance.cases import PASSED, REFUSED, WRONG, collect, verdict_on

# The backend lists that are run by default, and how many of all the cases each must pass.
FLOORS = {"opencl": 1050, "opencl,cpu,reference": 1330}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.conformance", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run the cases whose names match this")
    parser.add_argument("--backends", action="append", help="a comma-separated list; may be repeated")
    parser.add_argument("--jobs", type=int, default=1, help="worker processes")
    options = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    cases = [case for case in collect() if re.search(options.pattern, case.name)]
    if not cases:
        parser.error(f"no case's name matches {options.pattern!r}")
    failed = False
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for backends in options.backends or FLOORS:
            counts = Counter()
            for case, (verdict, reason) in zip(
                cases, pool.map(partial(verdict_on, backends), cases), strict=True
            ):
                counts[verdict] += 1
                if verdict != PASSED:
                    print(f"{verdict:8}{case.name}: {reason[:300]}", flush=True)
            totals = ", ".join(f"{counts[verdict]} {verdict}" for verdict in (PASSED, REFUSED, WRONG))
            print(f"{backends}: of {len(cases)} cases, {totals}", flush=True)
            # A fallback backend's wrong answers are another project's, so they only count against the floor.
            failed |= backends == "opencl" and counts[WRONG] > 0
            failed |= not options.pattern and counts[PASSED] < FLOORS.get(backends, 0)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
