"""Translations of operators that run subgraphs. Quantised values enter and leave them still quantised."""

from collections.abc import Sequence

import numpy as np

from clinfer.tensor_info import TensorInfo
from clinfer_server.formats.tflite.builder import Builder, Value
from clinfer_server.formats.tflite.call import TfliteCall, Translation
from clinfer_server.graph import Graph

_BOOL = np.dtype(bool)


def _results(call: TfliteCall) -> list[TensorInfo]:
    return [TensorInfo(each.name, each.dtype, (None,) * len(each.shape)) for each in call.operator.outputs]


def _if(call: TfliteCall) -> list[Value]:
    def branch(option: str) -> Graph:
        subgraph = call.subgraph(option)
        return call.b.nested([], _results(call), lambda b, _: call.inline(b, subgraph, call.values[1:]))

    count = len(call.operator.outputs)
    return call.b.multi_op(
        "If", call[0], outputs=count, then_branch=branch("Then"), else_branch=branch("Else")
    )


def _while(call: TfliteCall) -> list[Value]:
    def condition(b: Builder, state: Sequence[Value]) -> Value:
        return b.reshape(call.inline(b, call.subgraph("Cond"), state)[0], [])

    def iteration(b: Builder, inputs: list[Value]) -> list[Value]:
        state = call.inline(b, call.subgraph("Body"), inputs[2:])
        return [condition(b, state), *state]

    carried = [TensorInfo("condition", _BOOL, ()), *_results(call)]
    body = call.b.nested([TensorInfo("iteration", np.dtype(np.int64), ()), *carried], carried, iteration)
    return call.b.multi_op(
        "Loop", None, condition(call.b, call.values), *call.values, outputs=len(carried) - 1, body=body
    )


CONTROL_FLOW: dict[str, Translation] = {
    "IF": _if,
    "STABLEHLO_COMPOSITE": lambda call: call.inline(call.b, call.subgraph("Decomposition"), call.values),
    "WHILE": _while,
}
