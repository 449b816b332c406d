"""Translations of operators that run subgraphs. Quantised values enter and leave them still quantised."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from clinfer.tensor_info import TensorInfo
from clinfer_server.formats.tflite.builder import Builder, Value
from clinfer_server.formats.tflite.call import TfliteCall, Translation
from clinfer_server.formats.tflite.file import Subgraph
from clinfer_server.graph import limits

_Branch: TypeAlias = Callable[[Builder, list[Value]], list[Value]]

_BOOL = np.dtype(bool)


def _results(call: TfliteCall) -> list[TensorInfo]:
    return [TensorInfo(each.name, each.dtype, (None,) * len(each.shape)) for each in call.operator.outputs]


def _either(call: TfliteCall, b: Builder, condition: Value, then: _Branch, otherwise: _Branch) -> list[Value]:
    first, second = (b.nested([], _results(call), branch) for branch in (then, otherwise))
    return b.multi_op(
        "If", condition, outputs=len(call.operator.outputs), then_branch=first, else_branch=second
    )


def _branch(call: TfliteCall, subgraph: Subgraph) -> _Branch:
    return lambda b, _: call.inline(b, subgraph, call.values[1:])


def _if(call: TfliteCall) -> list[Value]:
    return _either(call, call.b, call[0], *(_branch(call, call.subgraph(role)) for role in ("Then", "Else")))


def _case(call: TfliteCall) -> list[Value]:
    """An index that is out of range takes the last branch."""
    branches = [_branch(call, call.file.subgraph(index)) for index in call.options.subgraphs]
    limits.check_nesting(len(branches))

    def starting_at(number: int, b: Builder, inputs: list[Value]) -> list[Value]:
        if number == len(branches) - 1:
            return branches[number](b, inputs)
        is_taken = b.op("Equal", call[0], call.number(number))
        return _either(call, b, is_taken, branches[number], partial(starting_at, number + 1))

    return starting_at(0, call.b, [])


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
    "STABLEHLO_CASE": _case,
    "STABLEHLO_COMPOSITE": lambda call: call.inline(call.b, call.subgraph("Decomposition"), call.values),
    "WHILE": _while,
}
