"""Compiling a few of a graph's repeated layers gives what compiling all of them does."""

import numpy as np
import pytest

from clinfer.errors import InvalidArgumentError
from clinfer_server.backends.opencl.compiler.codegen import generate
from clinfer_server.backends.opencl.compiler.repetition import LEAST_LAYERS, compile_graph
from tests.onnx_text import parse
from tests.opencl.harness import assert_close, noise, prepare, reference, run

LAYERS, WIDTH = LEAST_LAYERS + 2, 8
BLOCKS = {
    "dense": "OUT = MatMul(IN, matrix#)",
    "norm": "OUT = LayerNormalization(IN, row#)",
    "scalar": "OUT = Mul(IN, scalar#)",
    "element": "OUT_e = Gather(row#, zero); OUT = Add(IN, OUT_e)",
    "mask": "OUT = Where(mask#, IN, first#)",
    "shuffle": "OUT = Gather <axis = 1> (IN, order#)",
    "shared": "OUT = Add(IN, common)",
    "residual": "OUT = Add(IN, first#)",
    "own input": "OUT = Add(IN, given#)",
    "join": "OUT_j = Concat <axis = 1> (IN, first#); OUT = MatMul(OUT_j, tall#)",
    "view": "OUT_t = Transpose(IN); OUT = Transpose(OUT_t)",
    "shift": "OUT_s = Slice(IN, one, end, one); OUT = Pad(OUT_s, pads)",
    "integer": "OUT_q, OUT_s, OUT_z = DynamicQuantizeLinear(given#);"
    "OUT_p = MatMulInteger(OUT_q, codes#, OUT_z, point#); OUT_f = Cast <to = 1> (OUT_p);"
    "OUT_m = Mul(OUT_f, small); OUT = Add(IN, OUT_m)",
    "convolution": "OUT_i = Reshape(IN, image); OUT_c = Conv <pads = [1, 1, 1, 1]> (OUT_i, window#);"
    "OUT = Reshape(OUT_c, rows)",
}
SHARED = {
    "zero": np.int64(0),
    "one": np.array([1]),
    "end": np.array([WIDTH]),
    "pads": np.array([0, 0, 0, 1]),
    "small": np.float32(1e-4),
    "image": np.array([1, WIDTH, 2, -1]),
    "rows": np.array([-1, WIDTH]),
}


def weights(seed):
    random = np.random.default_rng(seed)
    return {
        "matrix": noise(WIDTH, WIDTH, seed=seed) / 3,
        "tall": noise(2 * WIDTH, WIDTH, seed=seed) / 4,
        "window": noise(WIDTH, WIDTH, 3, 3, seed=seed) / 8,
        "row": 1 + noise(WIDTH, seed=seed) / 4,
        "scalar": np.float32(random.uniform(0.5, 1)),
        "mask": np.arange(WIDTH) >= seed,  # all true for the seed 0
        "order": random.permutation(WIDTH),
        "codes": random.integers(0, 20, (WIDTH, WIDTH)).astype(np.uint8),
        "point": np.uint8(10 + seed),
    }


def layered(blocks, seeds, outputs=()):
    """Layer `n` has the weights of `seeds[n]`. Those in `outputs` also give their first block's result."""
    nodes, constants = ["common = Sigmoid(first0)"], dict(SHARED)
    for layer, seed in enumerate(seeds):
        names = [f"first{layer}", *(f"t{layer}_{step}" for step in range(len(blocks)))]
        for block, source, result in zip(blocks, names, names[1:], strict=False):
            nodes.append(BLOCKS[block].replace("IN", source).replace("OUT", result).replace("#", str(layer)))
        nodes.append(f"first{layer + 1} = Tanh({names[-1]})")
        constants |= {f"{name}{layer}": value for name, value in weights(seed).items()}
    inputs = ["first0", *(f"given{layer}" for layer in range(len(seeds)))]
    results = [f"first{len(seeds)}", *(f"t{layer}_0" for layer in outputs)]
    ports = (", ".join(f"float[N, {WIDTH}] {name}" for name in side) for side in (inputs, results))
    model = parse("g ({}) => ({}) {{ {} }}".format(*ports, ";".join(nodes)), **constants)
    return model.SerializeToString(), {name: noise(6, WIDTH, seed=seed) for seed, name in enumerate(inputs)}


def generated_share(executable, feeds):
    """The share of the kernels that were generated, and not copied."""
    counts = []

    def counting(scheduled):
        counts.append(len(scheduled.specs))
        return list(map(generate, scheduled.specs))

    arrays = [feeds[name] for name in executable.graph.inputs]
    whole = compile_graph(executable.graph, arrays, executable.target, counting, exact=False, pinned=False)
    return sum(counts) / len(whole.kernels)


@pytest.mark.parametrize("specialise", [False, True])
def test_like_layers_are_generated_once_and_keep_their_own_weights_and_names(backend, specialise):
    model, feeds = layered(["norm", "dense", "own input", "convolution"], range(LAYERS), range(LAYERS))
    with prepare(backend, model) as few, prepare(backend, model, repeated_layers=False) as every:
        assert generated_share(few, feeds) < 0.6 < generated_share(every, feeds)
        assert_close(run(few, feeds, specialise=specialise), reference(model)(feeds), 1e-3)
        arrays = [feeds[name] for name in few.graph.inputs]
        assert [*few.describe(arrays).workloads] == [*every.describe(arrays).workloads]


@pytest.mark.parametrize("seed", range(24))
def test_random_layers_that_differ_in_one_place(native, seed):
    random = np.random.default_rng(seed)
    blocks, odd = list(random.choice(list(BLOCKS), 3)), int(random.integers(LAYERS))
    seeds = [range(LAYERS), [0] * LAYERS, [int(layer == odd) for layer in range(LAYERS)]][random.integers(3)]
    model, feeds = layered(blocks, seeds, [(), range(LAYERS), [odd]][random.integers(3)])
    with prepare(native, model) as executable:
        assert_close(run(executable, feeds, specialise=seed % 2), reference(model)(feeds), 1e-3)


def test_a_bad_index_names_the_node_of_a_layer_that_was_copied(native):
    nodes = (f"[pick{n}] t{n} = Gather(x{n}, i{n}); x{n + 1} = MatMul(t{n}, w{n})" for n in range(LAYERS))
    indices = ", ".join(f"int64[300] i{n}" for n in range(LAYERS))
    text = f"g (float[300, 8] x0, {indices}) => (float[] x{LAYERS}) {{ {';'.join(nodes)} }}"
    model = parse(text, **{f"w{n}": noise(8, 8, seed=n) for n in range(LAYERS)}).SerializeToString()
    feeds = {"x0": noise(300, 8)} | {f"i{n}": np.full(300, 300 * (n == 5)) for n in range(LAYERS)}
    with prepare(native, model) as executable:
        assert generated_share(executable, feeds) < 0.6
        with pytest.raises(InvalidArgumentError, match="pick5"):
            run(executable, feeds)
