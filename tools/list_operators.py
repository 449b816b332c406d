"""Rewrite the tables of operators in docs/operators.md from the code: `python -m tools.list_operators`."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from clinfer_server.backends.opencl.compiler.lowering.operators import OPERATORS
from clinfer_server.passes.expansion.table import EXPANSIONS

PAGE = Path(__file__).resolve().parents[1] / "docs/operators.md"
HEADER = "| Family | Operators |\n| --- | --- |\n"
EXPANDED_HEADER = "| Family | Expanded operators |\n| --- | --- |\n"


def with_fresh_table(page: str) -> str:
    """A family is the module that an operator is written in. Some elementwise ones are borrowed functions."""
    kernels, expansions = defaultdict(list), defaultdict(list)
    for op, operator in sorted(OPERATORS.items()):
        package, _, module = operator.lower.__module__.rpartition(".")
        kernels[module if package.endswith(".operators") else "elementwise"].append(op)
    for op, expansion in sorted(EXPANSIONS.items()):
        expansions[expansion.__module__.rpartition(".")[2]].append(op.removeprefix("com.microsoft."))
    return _with_rows(_with_rows(page, HEADER, kernels), EXPANDED_HEADER, expansions)


def _with_rows(page: str, header: str, families: Mapping[str, Sequence[str]]) -> str:
    rows = "".join(f"| {family} | {', '.join(ops)} |\n" for family, ops in sorted(families.items()))
    before, _, after = page.partition(header)
    return before + header + rows + re.sub(r"\A(\|.*\n)*", "", after)


if __name__ == "__main__":
    PAGE.write_text(with_fresh_table(PAGE.read_text()))
