"""Branches. The condition is known when the plan is made, and only the branch taken is compiled."""

from clinfer_server.backends.opencl.ir import host
from clinfer_server.backends.opencl.ir.tensor import Tensor
from clinfer_server.backends.opencl.operators.table import Call, operator
from clinfer_server.graph import Graph


@operator("If")
def branch(condition: Tensor, *, then_branch: Graph, else_branch: Graph, call: Call) -> list[Tensor]:
    (taken,) = host.ints(condition)
    return call.run_subgraph(then_branch if taken else else_branch, [])
