"""Random graphs that pay no heed to padding, and requests of different lengths for them."""

import numpy as np
from onnx import TensorProto

from tests.passes.random_batches import ROWS, STEPS, RandomBatch, UnfitError


class RandomLengths(RandomBatch):
    def inputs(self):
        if self.random.random() < 0.6:
            self.shape, self.axis = ["N", *(size for size in self.shape if size != "N"), 2][:4], 0
        self.shape[self.pick([axis for axis, size in enumerate(self.shape) if size != "N"])] = "T"
        lengths = sorted(self.random.choice(np.arange(1, 13), len(ROWS), replace=False), reverse=True)
        sizes = ({"N": rows + 1, "T": length} for rows, length in zip(ROWS, lengths, strict=True))
        return [self.noise(*(given.get(size, size) for size in self.shape)) for given in sizes]

    def steps(self):
        step = self.pick(self.pick((STEPS, ALONG_THE_LENGTH, ALONG_THE_LENGTH)))
        return [step] if self.data[1:] else [step, *[lambda b, x: step(b, _poisoned(b, x))] * 3]

    def long_axis(self, name):
        """Mostly an axis whose size differs between the requests, and is not their number of rows."""
        shapes = [run[name].shape for run in self.runs if name in run]
        axes = [axis for axis, sizes in enumerate(zip(*shapes, strict=False)) if sizes[0] != sizes[-1]]
        return (
            self.pick(axes) if axes and self.random.random() < 0.9 else self.any_axis(name) % len(shapes[0])
        )

    def length(self, name):
        size = self.size_along(name, self.long_axis(name))
        return self.pick((size, size, self.add("Sub", size, [1]), self.add("Div", size, [2])))


def _poisoned(b, x):
    """The same values, but for zeros, such as the input's padding."""
    return b.add("Where", b.add("Equal", x, np.float32(0)), np.float32(b.pick((np.nan, 50, -50))), x)


def _length_after_channels(b, x):
    if len(b.sizes(x)) < 3:
        x = b.add("Unsqueeze", x, [-1])
    order = list(range(len(b.sizes(x))))
    if b.long_axis(x) == 1:
        order[1:3] = 2, 1
    return b.add("Transpose", x, perm=order)


def _window(b, x):
    x = _length_after_channels(b, x)
    if (rank := len(b.sizes(x)) - 2) not in (1, 2):
        raise UnfitError
    kernel = [b.pick((1, 2, 3)) for _ in range(rank)]
    pads = b.pick(
        (
            *[{"pads": [b.pick(range(taps)) for taps in kernel * 2]}] * 3,
            {"auto_pad": b.pick(("VALID", "SAME_UPPER", "SAME_LOWER"))},
        )
    )
    strides = [b.pick((1, min(2, taps))) for taps in kernel]
    geometry, channels = {"kernel_shape": kernel, "strides": strides, **pads}, b.sizes(x)[1]
    match op := b.pick(("Conv", "ConvTranspose", "MaxPool", "AveragePool", "AveragePool", "LpPool")):
        case "Conv" | "ConvTranspose":
            return b.add(op, x, b.noise(channels, channels, *kernel), b.noise(channels), **geometry)
        case "AveragePool":
            geometry["count_include_pad"] = b.pick((0, 1))
    return b.add(op, x, ceil_mode=b.pick((0, 0, 1)), **geometry)


def _slice(b, x):
    start = b.pick(([0], [0], [1], [-1], [-3], b.length(x), b.add("Neg", b.length(x))))
    end = b.pick(([2**40], [2**40], [-1], [2], [-(2**40)], b.length(x)))
    return b.add("Slice", x, start, end, [b.long_axis(x)], [b.pick((1, 1, 2, -1))])


def _pad(b, x):
    axis, mode = b.long_axis(x), b.pick(("constant", "edge", "reflect"))
    to_multiple = b.add("Mod", b.add("Neg", b.size_along(x, axis)), [3])
    pads = b.add("Concat", [b.pick((0, 1))], b.pick(([0], [2], to_multiple)), axis=0)
    return b.add("Pad", x, pads, np.float32(b.pick((0, 5))), [axis], mode=mode)


def _reduction(b, x):
    op = b.pick(("Mean", "Mean", "Sum", "Max", "Min", "Prod", "L2", "LogSumExp"))
    axes = list({b.long_axis(x), b.pick((b.long_axis(x), len(b.sizes(x)) - 1))})
    reduced = b.add(f"Reduce{op}", x, axes)
    return b.pick((reduced, b.add("Sub", x, reduced)))


def _attention(b, x):
    if (rank := len(b.sizes(x))) < 3:
        raise UnfitError
    keys = b.add("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])
    scores = b.add("MatMul", x, keys)
    return b.add("MatMul", b.add(b.pick(("Softmax", "Softmax", "Sigmoid")), scores), x)


def _recurrent(b, x):
    x = b.add("Reshape", x, [0, 0, -1])
    steps = b.add("Transpose", x, perm=[2, 0, 1] if b.long_axis(x) == 2 else [1, 0, 2])
    weights = b.noise(1, 2, b.sizes(steps)[2]), b.noise(1, 2, 2), b.noise(1, 4)
    return b.add("RNN", steps, *weights, hidden_size=2, direction=b.pick(("forward", "reverse")))


def _look_up(b, x):
    """Padding would give an index far out of range, and a divisor of zero."""
    small = b.add("Cast", b.add("Equal", x, np.float32(0)), to=TensorProto.INT64)
    one = b.add("Div", 1, b.add("Sub", 1, small))
    sign = b.add("Cast", b.add("Sign", x), to=TensorProto.INT64)
    return b.add("Gather", b.noise(4), b.add("Add", b.add("Mul", small, 99), b.add("Add", one, sign)))


def _pick_by_data(b, x):
    axis = b.long_axis(x)
    places = b.add("Sub", b.add("ArgMax", x, axis=axis), b.pick((0, 2, -2)))
    return b.add("GatherElements", x, places, axis=axis)


def _normalised(b, x):
    shape = b.sizes(x := _length_after_channels(b, x))
    if b.pick((True, False)):
        return b.add("InstanceNormalization", x, b.noise(shape[1]), b.noise(shape[1]), epsilon=0.1)
    one_group = b.add("Reshape", x, [0, 1, -1])
    normal = b.add("InstanceNormalization", one_group, b.noise(1), b.noise(1), epsilon=0.1)
    return b.add("Reshape", normal, b.add("Shape", x))


def _scaled(b, x):
    return b.add("Mul", x, b.add("Sqrt", b.add("Cast", b.length(x), to=TensorProto.FLOAT)))


def _repeated(b, x):
    scales = np.float32([1 + (axis == b.long_axis(x)) for axis in range(len(b.sizes(x)))])
    return b.add("Resize", x, "", scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


ALONG_THE_LENGTH = (
    *[_window, _window, _slice, _reduction] * 3,
    _pad,
    _attention,
    *[_recurrent] * 2,
    _look_up,
    _pick_by_data,
    _normalised,
    _scaled,
    _repeated,
    lambda b, x: b.add(b.pick(("Softmax", "LogSoftmax")), x, axis=b.long_axis(x)),
    lambda b, x: b.add("LpNormalization", x, axis=b.long_axis(x)),
    lambda b, x: b.add("CumSum", x, b.long_axis(x), reverse=b.pick((0, 1))),
    lambda b, x: b.add("Concat", x, b.pick(b.data), x, axis=b.long_axis(x)),
    lambda b, x: b.add("Gather", x, b.pick((-1, 1, [-2], b.length(x))), axis=b.long_axis(x)),
    lambda b, x: b.add(b.pick(("GlobalAveragePool", "GlobalMaxPool")), _length_after_channels(b, x)),
)
