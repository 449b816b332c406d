"""The kernels that append to a cache in place, and that read it."""

import numpy as np
import pytest

from clinfer.descriptions import NetworkOptions
from clinfer_server.backends.protocol import CompileOptions, HostTensor
from clinfer_server.formats import read_model
from clinfer_server.passes import simplify
from clinfer_server.passes.batch_axis import prove
from clinfer_server.passes.length_axis import prove_lengths
from clinfer_server.passes.state import describe_state
from tests.tiny_llama import Oracle, tiny_llama

MODEL = tiny_llama(layers=1)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_padded_rows_touch_only_their_own_entries(gpu, precision):
    """All else in the pool is NaN, and the shortest row's padding would lie beyond its end."""
    graph, state = describe_state(
        simplify(read_model(MODEL)), NetworkOptions(state="auto"), {}, in_place=True
    )
    lengths, [pool], starts = prove_lengths(prove(graph)), state.in_place.pools, np.int32([0, 30, 61])
    totals, oracles = np.array([20, 9, 3]), [Oracle(MODEL) for _ in starts]
    contents = np.full((pool.planes, 64, pool.entry_size), np.nan, np.float32)
    for oracle, start, total in zip(oracles, starts, totals, strict=True):
        oracle.run([range(total - 1)])
        contents[:, start : start + total - 1] = oracle.planes()
    feeds = {
        "input_ids": np.full((3, 1), 7),
        "attention_mask": (np.arange(20) < totals[:, None]).astype(np.int64),
        "position_ids": totals[:, None] - 1,
        state.in_place.starts: starts[:, None].repeat(20, 1),
    }

    def sizes(total):
        own = {name: (1, min(x.shape[1], total)) for name, x in feeds.items()}
        return lengths.sizes(own | {pool.name: contents.shape})

    feeds |= lengths.row_inputs(list(map(sizes, totals)), [1, 1, 1], sizes(20))
    tensors = {name: HostTensor(x) for name, x in feeds.items()} | {pool.name: gpu.memory.upload(contents)}
    executable = gpu.prepare(padded := lengths.rewritten(), CompileOptions(precision))
    inputs = [tensors[name] for name in padded.inputs]
    [logits] = executable.plan([x.array for x in inputs]).run(inputs, [None]).outputs
    executable.close()

    tolerance = 2e-3 if precision == "fp32" else 0.1
    np.testing.assert_allclose(logits, np.concatenate([x.run([[7]]) for x in oracles]), atol=tolerance)
    for oracle, start, total in zip(oracles, starts, totals, strict=True):
        contents[:, start : start + total] = oracle.planes()
    np.testing.assert_allclose(gpu.memory.download(tensors[pool.name]), contents, atol=tolerance)
