"""Rewrite the table of operators in docs/operators.md from the code: `python -m tools.list_operators`."""

import re
from collections import defaultdict
from pathlib import Path

from clinfer_server.backends.opencl.compiler.lowering.operators import OPERATORS

PAGE = Path(__file__).resolve().parents[1] / "docs/operators.md"
HEADER = "| Family | Operators |\n| --- | --- |\n"


def with_fresh_table(page: str) -> str:
    """A family is the module that an operator is written in. Some elementwise ones are borrowed functions."""
    families = defaultdict(list)
    for op, operator in sorted(OPERATORS.items()):
        package, _, module = operator.lower.__module__.rpartition(".")
        families[module if package.endswith(".operators") else "elementwise"].append(op)
    rows = "".join(f"| {family} | {', '.join(ops)} |\n" for family, ops in sorted(families.items()))
    before, _, after = page.partition(HEADER)
    return before + HEADER + rows + re.sub(r"\A(\|.*\n)*", "", after)


if __name__ == "__main__":
    PAGE.write_text(with_fresh_table(PAGE.read_text()))
