"""Random graphs that pay no heed to the batch axis, with their results for three requests and their batch."""

import warnings

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

ROWS = (1, 2, 1)
"""Other sizes often equal these, or their sum, so that a wrong rule cannot hide behind a shape error."""
OPSET = 18


class RandomBatch:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.nodes, self.constants = [], {}
        self.shape = [int(size) for size in self.random.choice([1, 2, 3, 4], self.random.integers(2, 5))]
        self.axis = self.pick(range(len(self.shape)))
        self.shape[self.axis] = "N"
        self.runs = [{"x": x} for x in self.inputs()]
        """Each operator must suit the first. Another that has failed lacks the later tensors."""
        self.data = ["x"]
        wanted = self.random.integers(2, 6)
        while len(self.data) < wanted:
            try:
                name = self.pick(self.steps())(self, self.data[-1])
            except UnfitError:
                continue
            if 0 < self.runs[0][name].size < 2000 and self.runs[0][name].ndim:
                self.data.append(name)
        self.add("Identity", self.data[-1], output="y")

    def __repr__(self):
        return onnx.printer.to_text(onnx.load_from_string(self.model()))

    def inputs(self):
        """The batch, then each request."""
        parts = [self.noise(*(rows if size == "N" else size for size in self.shape)) for rows in ROWS]
        return np.concatenate(parts, self.axis), *parts

    def steps(self):
        return STEPS

    def model(self):
        graph = helper.make_graph(
            self.nodes,
            "g",
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, self.shape)],
            [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
            [numpy_helper.from_array(value, name) for name, value in self.constants.items()],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)]).SerializeToString()

    def splits_along(self, axis):
        joined, *alone = (run.get("y") for run in self.runs)
        if axis is None:
            parts = [joined] * len(ROWS)
        elif joined.shape[axis] % sum(ROWS):
            return False
        else:
            parts = np.split(joined, np.cumsum(ROWS[:-1]) * joined.shape[axis] // sum(ROWS), axis)
        return all(
            own is not None and own.shape == part.shape and np.allclose(own, part, 1e-3, 1e-4, equal_nan=True)
            for own, part in zip(alone, parts, strict=True)
        )

    def is_independent(self):
        return any(map(self.splits_along, (None, *range(self.runs[0]["y"].ndim))))

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def sizes(self, name):
        return self.runs[0][name].shape

    def any_axis(self, name, spare=0):
        rank = len(self.sizes(name)) + spare
        return int(self.random.integers(-rank, rank))

    def noise(self, *shape):
        return self.random.normal(size=shape).astype("float32")

    def size_along(self, name, axis):
        return self.add("Gather", self.add("Shape", name), [axis])

    def some_size(self):
        name = self.pick(self.data)
        return (
            self.size_along(name, self.any_axis(name)) if self.random.random() < 0.7 else [self.pick((1, 2))]
        )

    def add(self, op, *inputs, output=None, **attributes):
        names = []
        for given in inputs:
            if not isinstance(given, str):
                self.constants[name := f"c{len(self.constants)}"] = np.asarray(given)
            names.append(given if isinstance(given, str) else name)
        node = helper.make_node(op, names, [output or f"t{len(self.nodes)}"], **attributes)
        evaluator = ReferenceEvaluator(node, opsets={"": OPSET})
        for run in self.runs:
            try:
                with warnings.catch_warnings(action="ignore"):
                    [result] = evaluator.run(None, self.constants | run)
                run[node.output[0]] = np.asarray(result)
            except Exception:
                if run is self.runs[0]:
                    raise UnfitError from None
        self.nodes.append(node)
        return node.output[0]


class UnfitError(Exception):
    """The operator cannot take the batch."""


def _reshape(b, x):
    sizes = [
        b.size_along(x, axis) if b.random.random() < 0.8 else [size] for axis, size in enumerate(b.sizes(x))
    ]
    first, second = b.pick(range(len(sizes))), b.pick(range(len(sizes)))
    match b.pick(("merge", "split", "swap", "copy")):
        case "merge" if first:
            sizes[first - 1 : first + 1] = [b.pick(([-1], b.add("Mul", sizes[first - 1], sizes[first])))]
        case "split":
            sizes[first : first + 1] = [[-1], b.some_size()][:: b.pick((1, -1))]
        case "swap":
            sizes[first], sizes[second] = sizes[second], sizes[first]
        case _:
            sizes[first], sizes[second] = [0], [-1]
    return b.add("Reshape", x, b.add("Concat", *sizes, axis=0))


def _merged_and_split(b, x):
    flat = b.add("Flatten", x, axis=b.any_axis(x))
    return b.add("Reshape", b.add("Softmax", flat, axis=b.pick((0, 1))), b.add("Shape", x))


def _with_weights(b, x):
    return b.add("Add", x, b.noise(*(b.pick((1, 1, size)) for size in b.sizes(x)[b.any_axis(x) :])))


def _with_range(b, x):
    axis = b.any_axis(x) % len(b.sizes(x))
    numbers = b.add("Range", 0, b.add("Squeeze", b.size_along(x, axis), [0]), 1)
    shape = [-1] + [1] * (len(b.sizes(x)) - axis - 1)
    return b.add("Add", x, b.add("Reshape", b.add("Cast", numbers, to=TensorProto.FLOAT), shape))


def _index_by_range(b, x):
    """As PyTorch's two exporters write `x[arange(n), i]`, with `n` and the stride from any axis."""
    numbers = b.add(
        "Unsqueeze", b.add("Range", 0, b.add("Squeeze", b.size_along(x, b.pick((0, 0, 1))), [0]), 1), [1]
    )
    if b.pick((True, False)):
        zeros = b.add("Expand", 0, b.add("Shape", numbers))
        return b.add("GatherND", x, b.add("Concat", *[numbers, zeros][:: b.pick((1, 1, -1))], axis=1))
    starts = b.add("Mul", numbers, b.pick((b.size_along(x, 1), b.some_size())))
    return b.add("Gather", b.add("Flatten", x, axis=2), b.add("Add", starts, b.pick(([0], [0, 1], [-1]))))


def _expand(b, x):
    sizes = [b.some_size() if size == 1 else [1] for size in (1, *b.sizes(x))[b.pick((0, 1)) :]]
    return b.add("Expand", x, b.add("Concat", *sizes, axis=0))


def _tile(b, x):
    repeats = [[1]] * len(b.sizes(x))
    repeats[b.any_axis(x)] = b.some_size()
    return b.add("Tile", b.pick((x, b.noise(*[2] * len(repeats)))), b.add("Concat", *repeats, axis=0))


def _pad(b, x):
    return b.add("Pad", x, [b.pick((0, 0, 0, 1)) for _ in b.sizes(x) * 2], mode=b.pick(("constant", "edge")))


def _einsum(b, x):
    other = b.pick(b.data)
    left, right = ("".join(b.random.permutation(list("abcdefg"[: len(b.sizes(n))]))) for n in (x, other))
    kept = "".join(letter for letter in left if b.random.random() < 0.8)
    return b.add("Einsum", x, other, equation=f"{left},{b.pick((left, right))}->{kept}")


def _gather_elements(b, x):
    return b.add("GatherElements", x, b.add("ArgMax", x, axis=(axis := b.any_axis(x))), axis=axis)


def _scatter_elements(b, x):
    places = b.add("ArgMax", x, axis=(axis := b.any_axis(x)))
    return b.add("ScatterElements", x, places, b.add("ReduceMin", x, [axis]), axis=axis)


def _convolution(b, x):
    if len(shape := b.sizes(x)) < 3:
        raise UnfitError
    return b.add("Conv", x, b.noise(2, shape[1], *[min(2, size) for size in shape[2:]]))


def _recurrent(b, x):
    if len(shape := b.sizes(x)) != 3:
        raise UnfitError
    return b.add("RNN", x, b.noise(1, 2, shape[2]), b.noise(1, 2, 2), hidden_size=2)


STEPS = (
    *[_reshape] * 4,
    _merged_and_split,
    _with_weights,
    _with_range,
    _index_by_range,
    _expand,
    _tile,
    _pad,
    _einsum,
    _gather_elements,
    _scatter_elements,
    _convolution,
    _recurrent,
    lambda b, x: b.add("Transpose", x, perm=b.random.permutation(len(b.sizes(x))).tolist()),
    lambda b, x: b.add("Flatten", x, axis=b.any_axis(x)),
    lambda b, x: b.add("Unsqueeze", x, [b.any_axis(x, 1)]),
    lambda b, x: b.add("Squeeze", x, [b.any_axis(x)]),
    lambda b, x: b.add("Mul", x, b.pick(b.data)),
    lambda b, x: b.add("Div", x, b.add("Cast", b.some_size(), to=TensorProto.FLOAT)),
    lambda b, x: b.add("MatMul", x, b.pick((*b.data, b.noise(b.sizes(x)[-1], 2), b.noise(b.sizes(x)[-1])))),
    lambda b, x: b.add("MatMul", b.noise(2, b.sizes(x)[-2:][0]), x),
    lambda b, x: b.add("Softmax", x, axis=b.any_axis(x)),
    lambda b, x: b.add("LayerNormalization", x, b.noise(1), axis=b.any_axis(x)),
    lambda b, x: b.add("CumSum", x, b.any_axis(x)),
    lambda b, x: b.add("Trilu", x),
    lambda b, x: b.add("ReduceSum", x, [b.any_axis(x)], keepdims=b.pick((0, 1))),
    lambda b, x: b.add("Concat", x, b.pick(b.data), axis=b.any_axis(x)),
    lambda b, x: b.add("Slice", x, [b.pick((0, 0, 1))], b.pick((b.some_size(), [2**40])), [b.any_axis(x)]),
    lambda b, x: b.add("Slice", x, [-1], [-(2**40)], [b.any_axis(x)], [-1]),
    lambda b, x: b.add("Gather", x, b.pick((0, [0, -1])), axis=b.any_axis(x)),
    lambda b, x: b.add("Gather", b.noise(99, 2), b.add("ArgMax", x, axis=b.any_axis(x))),
    lambda b, x: b.add("GatherND", x, [[0] * b.pick((1, 2))]),
    lambda b, x: b.add("Resize", x, "", np.float32([b.pick((1, 1, 2)) for _ in b.sizes(x)])),
)
