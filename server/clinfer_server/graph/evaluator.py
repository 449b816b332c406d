"""ONNX's NumPy evaluator with some operators corrected, for constant folding and the `reference` backend.

Each correction's docstring says what ONNX's version gets wrong. The module is slow to import: do it late.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto, defs
from onnx.defs import OpSchema
from onnx.helper import tensor_dtype_to_np_dtype
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpFunction, OpRun
from onnx.reference.ops import load_op

from clinfer.tensor_info import Array
from clinfer_server.graph.onnx_proto import strings_of

_NARROW_FLOATS = tuple(map(tensor_dtype_to_np_dtype, (TensorProto.FLOAT16, TensorProto.BFLOAT16)))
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


class ConvTranspose(load_op("", "ConvTranspose")):  # type: ignore[misc]
    """ONNX's gives every group the first one's bias, and splits the weights by the output's channels."""

    def _run(self, x: Array, w: Array, bias: Array | None = None, *, group: int, **options: Any) -> Any:
        run = partial(super()._run, group=1, **options)
        biases = [None] * group if bias is None else np.split(bias, group)
        groups = zip(np.split(x, group, axis=1), np.split(w, group), biases, strict=True)
        return (np.concatenate([run(*each)[0] for each in groups], axis=1),)


class Slice(OpRun):
    """Going backwards from before the first element, ONNX's takes nothing. The start should be clamped."""

    op_schema = None

    def _run(self, x: Array, *inputs: Array | None, **attributes: Sequence[int]) -> Any:
        given = dict(zip(("starts", "ends", "axes", "steps"), inputs, strict=False)) | attributes
        lists = {name: np.ravel(value).tolist() for name, value in given.items() if value is not None}
        count = len(lists["starts"])
        axes, steps = lists.get("axes", range(count)), lists.get("steps", [1] * count)
        slices = [slice(None)] * x.ndim
        for start, end, axis, step in zip(lists["starts"], lists["ends"], axes, steps, strict=True):
            slices[axis] = slice(max(start, -x.shape[axis]), end, step)
        return (x[tuple(slices)],)


class Squeeze(OpRun):
    """ONNX's takes an empty list for no axes, where ONNX Runtime takes it for all those of size 1."""

    op_schema = None

    def _run(self, x: Array, given: Array | None = None, axes: Sequence[int] | None = None) -> Any:
        listed = np.ravel(axes or () if given is None else given).tolist()
        return (np.squeeze(x, tuple(listed) or None),)


class Split(load_op("", "Split")):  # type: ignore[misc]
    """ONNX's takes an empty list of sizes for no parts, where ONNX Runtime takes it for equal ones."""

    def _run(self, x: Array, split: Any = None, **options: Any) -> Any:
        return super()._run(x, split if split is not None and len(split) else None, **options)


class TopK(load_op("", "TopK")):  # type: ignore[misc]
    """ONNX's refuses a k of 0."""

    def _run(self, x: Array, given: Array | None = None, *, k: int = 0, axis: int, **options: Any) -> Any:
        count = np.array([k]) if given is None else given
        if count.tolist() != [0]:
            return super()._run(x, count, axis=axis, **options)
        nothing = x.take([], axis)
        return nothing, nothing.astype(np.int64)


class Loop(load_op("", "Loop")):  # type: ignore[misc]
    """ONNX's concatenates scan outputs instead of stacking them, and fails on zero iterations."""

    def _run(
        self, trip_count: Array | None, condition: Array, *state: Any, context: Any, body: Any, **options: Any
    ) -> Any:
        stacks: list[list[Array]] = [[] for _ in body.output_names[1 + len(state) :]]
        for iteration in itertools.count() if trip_count is None else range(trip_count.item()):
            if not condition:
                break
            given = dict(zip(body.input_names, (np.array(iteration), condition, *state), strict=True))
            condition, *results = self._run_body({**context, **given}, **options)
            for stack, result in zip(stacks, results[len(state) :], strict=True):
                stack.append(result)
            state = tuple(results[: len(state)])
        return (*state, *(np.stack(stack) if stack else np.empty(0) for stack in stacks))


class GridSample(load_op("", "GridSample")):  # type: ignore[misc]
    """Beyond a border, ONNX's moves the point to the edge. Each of a cubic's taps should move by itself.

    In onnx 1.23 it also lacks opset 16's names for the modes, "bilinear" and "bicubic".
    """

    def _run(self, *inputs: Array, mode: str, **options: Any) -> Any:
        return super()._run(*inputs, mode=mode.removeprefix("bi"), **options)

    def _clamp(self, value: Any, low: int, high: int) -> Any:
        reach = 0 if isinstance(value, int | np.integer) or not self.mode.endswith("cubic") else 2
        return min(max(value, low - reach), high + reach)


class StringConcat(OpRun):
    """ONNX's goes through NumPy's fixed-width strings, which drop a last NUL."""

    def _run(self, x: Array, y: Array) -> Any:
        return (np.asarray(np.add(x.astype(object), y.astype(object)), object),)


class StringNormalizer(OpRun):
    """ONNX's strips accents, drops empty strings, and looks for stop words inside each string."""

    def _run(
        self, x: Array, *, case_change_action: str, is_case_sensitive: int, stopwords: Any, locale: Any
    ) -> Any:
        fold = str if is_case_sensitive else str.lower
        change = {"LOWER": str.lower, "UPPER": str.upper, "NONE": str.__str__}[case_change_action]
        stops = set(map(fold, stopwords or ()))
        if x.shape[:-1] not in ((), (1,)):
            raise ValueError(f"StringNormalizer takes one row of strings, got the shape {list(x.shape)}")
        kept = [change(text) for text in x.flat if fold(text) not in stops] or [""]
        return (np.array(kept, object).reshape(*x.shape[:-1], -1),)


def _along_rows(op: str) -> type:
    """Before opset 13, a row is everything from `axis` on. ONNX's evaluator knows only the later rule."""
    latest = load_op("", op)

    def run(self: Any, x: Array) -> Any:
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
    ConvTranspose,
    Slice,
    Squeeze,
    Split,
    TopK,
    Loop,
    GridSample,
    StringConcat,
    StringNormalizer,
    *map(_along_rows, ("Softmax", "LogSoftmax", "Hardmax")),
]


def _with_unique_axes(reduce: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy refuses a reduction that names an axis twice. ONNX Runtime takes it once."""

    def run(x: Array, axes: Any = None, **options: Any) -> Any:
        if axes is not None and np.size(axes) > 1:
            unique = sorted({range(x.ndim)[axis] for axis in axes})
            axes = np.array(unique) if isinstance(axes, np.ndarray) else unique
        return reduce(x, axes=axes, **options)

    return run


def _widened(operator: OpRun, schema: OpSchema) -> Callable[..., Any]:
    """Computes narrow floats in float32, and rounds once. In float16, 2048 + 1 is 2048."""
    run: Callable[..., Any] = operator.run
    results = _type_names(schema.outputs, len(operator.output))
    operands = _type_names(schema.inputs, len(operator.input))

    def widened(*inputs: Any, **options: Any) -> Any:
        narrow = {
            name: value.dtype
            for name, value in zip(operands, inputs, strict=False)
            if name in results and isinstance(value, np.ndarray) and value.dtype in _NARROW_FLOATS
        }
        wide = (
            value.astype(np.float32) if name in narrow and value is not None else value
            for name, value in zip(operands, inputs, strict=True)
        )
        return tuple(
            value.astype(narrow[name]) if name in narrow and value is not None else value
            for name, value in zip(results, run(*wide, **options), strict=False)
        )

    return widened


def _type_names(parameters: Sequence[OpSchema.FormalParameter], count: int) -> list[str]:
    """The last parameter may be variadic."""
    return [parameters[min(index, len(parameters) - 1)].type_str for index in range(count)]


class Evaluator(ReferenceEvaluator):
    def __init__(self, proto: Any, **options: Any) -> None:
        opsets = options.get("opsets") or {each.domain: each.version for each in proto.opset_import}
        opset = opsets.get("", 1)
        super().__init__(proto, **{**options, "new_ops": _CORRECTED})
        for tensor in self.inits_:
            if isinstance(tensor, TensorProto) and tensor.data_type == TensorProto.STRING:
                self.rt_inits_[tensor.name] = strings_of(tensor)
        for operator in self.rt_nodes_:
            # Subgraphs and functions have their types written in, and evaluators of their own.
            is_plain = not (operator.domain or operator.has_subgraph or isinstance(operator, OpFunction))
            if is_plain and operator.op_type.startswith("Reduce"):
                operator._run = _with_unique_axes(operator._run)
            if is_plain and defs.has(operator.op_type, opset):
                operator.run = _widened(operator, defs.get_schema(operator.op_type, opset))
