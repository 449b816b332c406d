"""ONNX's NumPy evaluator, with some operators corrected. It is slow to import, so import it late."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnx.reference.ops import load_op

from clinfer.tensor_info import Array

_MOST_STEPS = np.float32(2**20)
"""Beyond the range of every quantised type, and well within int32."""


class QuantizeLinear(load_op("", "QuantizeLinear")):  # type: ignore[misc]
    """ONNX's goes through int32 before it saturates, so a mask's huge values would change sign."""

    def _run(self, x: Array, scale: Array, *zero_point: Array, precision: int = 0, **options: Any) -> Any:
        scale = _for_each_element(scale, x.shape, options["axis"], options.get("block_size", 0))
        if precision:
            x, scale = (each.astype(tensor_dtype_to_np_dtype(precision)) for each in (x, scale))
        steps = np.clip(x / scale, -_MOST_STEPS, _MOST_STEPS)
        return super()._run(steps, np.ones((), steps.dtype), *zero_point, **options)


def _for_each_element(scale: Array, shape: tuple[int, ...], axis: int, block_size: int) -> Array:
    if scale.size == 1:
        return scale.reshape(())
    if block_size:
        return np.broadcast_to(scale.take(np.arange(shape[axis]) // block_size, axis), shape)
    return scale.reshape(shape[axis], *[1] * (len(shape) - 1 - axis % len(shape)))


class BatchNormalization(load_op("", "BatchNormalization")):  # type: ignore[misc]
    """Before opset 14, ONNX's uses the batch's own statistics in inference too."""

    def _run(self, *inputs: Array, epsilon: float, momentum: float, training_mode: int, **old: Any) -> Any:
        if not old.get("spatial", 1) or (any(self.output[1:]) and not training_mode):
            raise NotImplementedError("ONNX's evaluator lacks this form of BatchNormalization")
        return super()._run(*inputs, epsilon=epsilon, momentum=momentum, training_mode=training_mode)


class Squeeze(OpRun):
    """ONNX's takes an empty list for no axes, where ONNX Runtime takes it for all those of size 1."""

    op_schema = None

    def _run(self, x: Array, given: Array | None = None, axes: Sequence[int] | None = None) -> Any:
        listed = np.ravel(axes or () if given is None else given).tolist()
        return (np.squeeze(x, tuple(listed) or None),)


class Loop(load_op("", "Loop")):  # type: ignore[misc]
    """ONNX's joins the turns' results along their first axis, and fails if there is no turn."""

    def _run(
        self, most: Array | None, goes_on: Array, *state: Any, context: Any, body: Any, **options: Any
    ) -> Any:
        stacks: list[list[Array]] = [[] for _ in body.output_names[1 + len(state) :]]
        for turn in itertools.count() if most is None else range(most.item()):
            if not goes_on:
                break
            given = dict(zip(body.input_names, (np.array(turn), goes_on, *state), strict=True))
            goes_on, *results = self._run_body({**context, **given}, **options)
            for stack, result in zip(stacks, results[len(state) :], strict=True):
                stack.append(result)
            state = tuple(results[: len(state)])
        return (*state, *(np.stack(stack) if stack else np.empty(0) for stack in stacks))


def _along_rows(op: str) -> type:
    """Before opset 13, a row is everything from `axis` on. ONNX's evaluator knows only the later rule."""
    latest = load_op("", op)

    def run(self: Any, x: Array) -> Any:
        if x.dtype == np.float16:  # a long row's total would overflow
            return (run(self, x.astype(np.float32))[0].astype(x.dtype),)
        if self.run_params["opsets"][""] >= 13:
            return latest._run(self, x)
        first = next((each.i for each in self.onnx_node.attribute if each.name == "axis"), 1)
        self.axis = -1
        (rows,) = latest._run(self, x.reshape(*x.shape[:first], math.prod(x.shape[first:])))
        return (rows.reshape(x.shape),)

    return type(op, (latest,), {"_run": run})


_CORRECTED = [
    QuantizeLinear,
    BatchNormalization,
    Squeeze,
    Loop,
    *map(_along_rows, ("Softmax", "LogSoftmax", "Hardmax")),
]


class Evaluator(ReferenceEvaluator):
    def __init__(self, proto: Any, **options: Any) -> None:
        super().__init__(proto, **{**options, "new_ops": _CORRECTED})
