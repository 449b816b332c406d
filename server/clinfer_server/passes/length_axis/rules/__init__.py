"""The rules. Importing this package registers them all."""

from clinfer_server.passes.length_axis.rules import (  # noqa: F401
    compute,
    elementwise,
    indexing,
    movement,
    windows,
)
from clinfer_server.passes.length_axis.rules.context import RULES, RuleContext
from clinfer_server.passes.length_axis.rules.decoding import follow_position
from clinfer_server.passes.length_axis.rules.row_numbers import follow_row_numbers
from clinfer_server.passes.length_axis.rules.shape_arithmetic import follow_values

__all__ = ["RULES", "RuleContext", "follow_position", "follow_row_numbers", "follow_values"]
