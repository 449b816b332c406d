"""Random graphs, each checked fused and unfused against ONNX Runtime.

For a long search: python -m tests.opencl.random_graphs 0 300 [--portable] [--views]
"""

import argparse
import contextlib
import math
import random
import sys
import traceback

import numpy as np

import clinfer
from clinfer_server.backends.opencl import OpenCLBackend
from clinfer_server.backends.opencl.targets.cpu.target import CpuTarget
from tests.opencl.harness import assert_close, prepare, reference, run, with_target

SIZES = (1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 33)
CASES = 3


class RandomGraph:
    """A layer is kept if the reference runs it for every case of the open sizes."""

    most_elements, follows_last = 20_000, 0.7

    def __init__(self, seed, layers=7):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.graph = clinfer.Graph(opset=21)
        self.feeds = [{} for _ in range(CASES)]
        self.shapes, self.read = {}, set()
        is_open, pick = seed % 2, self.random.choice
        sizes = self.first_sizes(is_open)
        self.shapes[self.input(sizes)] = sizes
        for _ in range(40 * layers):
            if len(self.shapes) <= layers:
                self._try_layer()
        results = [x for x in self.shapes if x not in self.read] + [pick(list(self.shapes))]
        self.model = self.graph.to_onnx({f"y{i}": x for i, x in enumerate(results)})
        self.feeds = self.feeds if is_open else self.feeds[:1]

    def first_sizes(self, is_open):
        pick = self.random.choice
        sizes = [
            (pick((1, 1, 2, 3)),) * CASES,
            *((pick(SIZES),) * CASES for _ in range(pick((1, 2, 3, 3, 3)))),
        ]
        for axis in {0, self.random.randrange(len(sizes))} if is_open else ():
            sizes[axis] = tuple(self.random.sample(SIZES[: 9 if axis else 3], CASES))
        return sizes

    def layer(self):
        return self.random.choice(LAYERS)

    def input(self, sizes, *, below=None):
        """Each of `sizes` has an axis's size in every case. With `below`, the input holds indices."""
        name = f"x{len(self.feeds[0])}"
        for case, feeds in enumerate(self.feeds):
            shape = [size[case] for size in sizes]
            values = self.numbers.integers(-below, below, shape) if below else self.values(*shape)
            feeds[name] = np.asarray(values)
        declared = [size[0] if is_fixed(size) else "n" + "_".join(map(str, size)) for size in sizes]
        return self.graph.input(name, declared, self.feeds[0][name].dtype)

    def values(self, *shape):
        return self.numbers.standard_normal(shape, np.float32)

    def weights(self, *shape, fan_in):
        """Mostly constant, sometimes given at run time."""
        if self.random.random() < 0.25:
            return self.input([(size,) * CASES for size in shape])
        return self.values(*shape) / np.float32(math.sqrt(fan_in))

    def partner(self, fits):
        """An earlier tensor whose sizes fit, so that branches rejoin."""
        return self.random.choice([None, *(x for x, sizes in self.shapes.items() if fits(sizes))])

    def _try_layer(self):
        tensors = list(self.shapes)
        x = tensors[-1] if self.random.random() < self.follows_last else self.random.choice(tensors)
        with contextlib.suppress(Exception):
            y = self.layer()(self, self.graph, x, self.shapes[x], self.random)
            evaluate = reference(self.graph.to_onnx({"y": y}))
            results = [evaluate(feeds)["y"] for feeds in self.feeds]
            if all(r.ndim and 0 < r.size <= self.most_elements and np.abs(r).max() < 100 for r in results):
                self.shapes[y] = list(zip(*(result.shape for result in results), strict=True))
                self.read.add(x)


class ViewChain(RandomGraph):
    """Views of views of about a million elements, whose index arithmetic can pass 32 bits.

    Open sizes start small, so kernels that were made for a small shape are offered a large one.
    """

    most_elements, follows_last = 3_000_000, 1

    def first_sizes(self, is_open):
        sides = [(self.random.choice(SIZES), *self.random.sample(range(150, 400), 2)) for _ in range(2)]
        sides = sides if is_open else [(side[1],) * CASES for side in sides]
        return [(self.random.choice((1, 2)),) * CASES, (self.random.choice((3, 7, 8)),) * CASES, *sides]

    def layer(self):
        return self.random.choice((shuffle,) * 5 + (transpose, refold, narrow, pad, unary, unary))


def is_fixed(size):
    return len(set(size)) == 1


def fixed(size):
    (value,) = set(size)
    return value


def ints(*values):
    return np.array(values, np.int64)


def unary(maker, g, x, sizes, r):
    return g.op(r.choice(("Relu", "Sigmoid", "Tanh", "Abs", "Neg", "Gelu", "HardSwish", "Erf")), x)


def binary(maker, g, x, sizes, r):
    def broadcasts(other):
        return all(a == b or (1,) * CASES in (a, b) for a, b in zip(sizes[::-1], other[::-1], strict=False))

    some = [size if r.random() < 0.6 else (1,) * CASES for size in sizes[r.randrange(len(sizes)) :]]
    constant = maker.values(*(size[0] if is_fixed(size) else 1 for size in some))
    other = maker.partner(broadcasts) or (maker.input(some) if r.random() < 0.5 else constant)
    return g.op(r.choice(("Add", "Sub", "Mul", "Max")), *r.sample([x, other], 2))


def transpose(maker, g, x, sizes, r):
    return g.op("Transpose", x, perm=r.sample(range(len(sizes)), len(sizes)))


def reshape(maker, g, x, sizes, r):
    kept = r.randrange(len(sizes))
    rest = [r.choice((1, 2, 3, 4)) for _ in range(r.randrange(3))]
    rest.insert(r.randint(0, len(rest)), -1)
    return g.reshape(x, [0] * kept + rest)


def refold(maker, g, x, sizes, r):
    order = ints(*r.sample(range(len(sizes)), len(sizes)))
    return g.op("Reshape", x, g.op("Gather", g.op("Shape", x), order))


def shuffle(maker, g, x, sizes, r):
    return g.op("Reshape", transpose(maker, g, x, sizes, r), g.op("Shape", x))


def narrow(maker, g, x, sizes, r):
    start, stop, step = r.choice(((1, 99, 1), (0, -1, 1), (0, 99, 2), (1, 5, 3), (-1, -99, -1), (-2, 99, 1)))
    return g.op("Slice", x, ints(start), ints(stop), ints(r.randrange(len(sizes))), ints(step))


def pad(maker, g, x, sizes, r):
    pads = ints(*(r.choice((0, 0, 0, 1, 2)) for _ in 2 * sizes))
    return g.op("Pad", x, pads, r.choice((None, 0.5)), mode=r.choice(("constant", "constant", "edge")))


def expand(maker, g, x, sizes, r):
    return g.op("Expand", x, ints(*(r.choice((2, 5)) if max(size) == 1 else 1 for size in sizes)))


def concat(maker, g, x, sizes, r):
    axis = r.randrange(len(sizes))

    def joins(other):
        return len(other) == len(sizes) and all(other[i] == sizes[i] for i in range(len(sizes)) if i != axis)

    parts = [x, *(maker.partner(joins) or g.relu(x) for _ in range(r.randint(1, 2)))]
    return g.op("Concat", *r.sample(parts, len(parts)), axis=axis)


def gather(maker, g, x, sizes, r):
    axis = r.randrange(len(sizes))
    indices = maker.input([(r.randint(1, 5),) * CASES] * r.randrange(2), below=min(sizes[axis]))
    return g.op("Gather", x, indices, axis=axis)


def reduce(maker, g, x, sizes, r):
    axes = ints(*r.sample(range(len(sizes)), r.randint(1, min(3, len(sizes)))))
    return g.op(r.choice(("ReduceSum", "ReduceMean", "ReduceMax")), x, axes, keepdims=r.choice((0, 1, 1)))


def normalise(maker, g, x, sizes, r):
    if r.random() < 0.5:
        return g.softmax(x, axis=r.randrange(len(sizes)))
    return g.op("LayerNormalization", x, maker.values(fixed(sizes[-1])), epsilon=0.1)


def conv(maker, g, x, sizes, r):
    channels, spatial = fixed(sizes[1]), sizes[2:]
    groups = r.choice([1, 1, *(n for n in range(1, channels + 1) if channels % n == 0)])
    filters = groups * r.choice(SIZES if groups == 1 else SIZES[:4])
    kernel, window = [3] * len(spatial), {"padding": 1}
    if r.random() < 0.7:
        kernel = [r.choice((1, 1, 2, 3, 5)) for _ in spatial]
        window = {key: [r.choice((1, 1, 2)) for _ in spatial] for key in ("stride", "dilation")}
        window["padding"] = [r.randrange(taps) for taps in 2 * kernel]
    weights = maker.weights(
        filters, channels // groups, *kernel, fan_in=channels // groups * math.prod(kernel)
    )
    return g.conv(x, weights, r.choice((None, maker.values(filters))), groups=groups, **window)


def pool(maker, g, x, sizes, r):
    kernel = [r.randint(1, min(3, *size)) for size in sizes[2:]]
    padding = [r.randrange(taps) for taps in 2 * kernel]
    return g.pool(x, r.choice(("max", "average")), kernel, stride=r.randint(1, 2), padding=padding)


def matmul(maker, g, x, sizes, r):
    if len(sizes) > 1 and r.random() < 0.4:
        other = maker.partner(lambda other: other[-1] == sizes[-1] and other[:-2] == sizes[:-2]) or x
        *batch, rows, columns = range(len(maker.shapes[other]))
        return x @ g.op("Transpose", other, perm=[*batch, columns, rows])
    return x @ maker.weights(fixed(sizes[-1]), r.choice((*SIZES, 64)), fan_in=sizes[-1][0])


LAYERS = (unary, transpose, reshape, narrow, pad, expand, concat, gather, normalise, pool)
LAYERS += (binary, binary, binary, conv, conv, conv, matmul, matmul, reduce, reduce)


def check(backend, seed, layers=7, kind=RandomGraph):
    made = kind(seed, layers)
    expected = reference(made.model)
    for fusion in (True, False):
        with prepare(backend, made.model, fusion=fusion) as executable:
            for feeds in made.feeds:
                assert_close(run(executable, feeds, specialise=len(made.feeds) == 1), expected(feeds), 2e-4)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=int, nargs=2, help="the first seed, and the one after the last")
    parser.add_argument("--portable", action="store_true")
    parser.add_argument("--views", action="store_true", help="long chains of views of large tensors")
    parser.add_argument("--vectors", type=int, help="write a CPU's kernels, with vectors of this width")
    arguments = parser.parse_args()
    backend = with_target(OpenCLBackend(portable=arguments.portable), has_float64=False)
    if arguments.vectors:
        backend = with_target(backend, CpuTarget(backend.target.hardware), vector_width=arguments.vectors)
    failures = 0
    for seed in range(*arguments.seeds):
        print(f"seed {seed} on {backend.device.name}", flush=True)
        try:
            check(backend, seed, *((12, ViewChain) if arguments.views else ()))
        except Exception:
            traceback.print_exc(limit=-4, file=sys.stdout)
            failures += 1
    sys.exit(min(failures, 1))


if __name__ == "__main__":
    main()
