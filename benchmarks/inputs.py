"""Seeded inputs for any model, and the options that choose their shapes and values."""

import numpy as np


def add_input_options(parser):
    parser.add_argument(
        "--shape", nargs="+", default=[], metavar="MODEL=2x3,4", type=_shapes, help="input shapes, in order"
    )
    add_value_option(parser)


def add_value_option(parser):
    parser.add_argument(
        "--value", nargs="+", default=[], metavar="INPUT=1", type=_pair, help="instead of random values"
    )


def _pair(text):
    name, value = text.split("=")
    return name, value


def _shapes(text):
    model, shapes = _pair(text)
    return model, [tuple(map(int, shape.split("x"))) for shape in shapes.split(",")]


def _marks(shape, random):
    """Rows of dark marks on white. On plain noise a detector gives zeros, which would check nothing."""
    axes = sorted(np.argsort(shape[1:], kind="stable")[1:] + 1)
    rows, columns = np.indices([shape[axis] for axis in axes])
    is_dark = (random.random(rows.shape) < 0.5)[rows // 4, columns // 4] & (rows // 20 % 3 == 0)
    return np.where(is_dark, -1, 1).reshape([size if axis in axes else 1 for axis, size in enumerate(shape)])


def example_inputs(graph, model, arguments, batch):
    """An open size is 1 unless --shape gives it; the last shape serves the inputs after it."""
    shapes, values = dict(arguments.shape).get(model), dict(arguments.value)
    random, inputs = np.random.default_rng(0), {}
    for position, name in enumerate(graph.inputs):
        info = graph.tensors[name]
        shape = [size if isinstance(size, int) else 1 for size in info.shape]
        if shapes and shape:
            shape = shapes[min(position, len(shapes) - 1)]
        if batch:
            shape = [batch, *shape[1:]]
        inputs[name] = example_values(info, shape, values, random)
    return inputs


def example_values(info, shape, values, random):
    if info.name in values:
        return np.full(shape, values[info.name], info.dtype)
    if info.dtype.kind != "f":
        return random.integers(0, 128, shape).astype(info.dtype)
    noise = random.random(shape)
    return (_marks(shape, random) + noise / 10 if len(shape) == 4 else noise).astype(info.dtype)
