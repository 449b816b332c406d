"""A model is refused if it was saved for another processor's blocks of channels, and only then."""

import numpy as np
import pytest

from clinfer.errors import UnsupportedError
from clinfer_server.formats import read_model
from clinfer_server.graph.inference.onnxruntime_schemas import onnxruntime_block_size
from clinfer_server.passes.expansion.nchwc_block_size import check_block_size
from tests.opencl.harness import noise
from tests.passes.fused_models import fused_model

FEEDS = {"x": noise(1, 32, 2, 2)}


@pytest.fixture
def block():
    return onnxruntime_block_size() or pytest.skip("ONNX Runtime has no blocked layout for this processor")


def other(block):
    return {8: 16, 16: 8}[block]


def saved(weights, block):
    filters, channels, *window = weights.shape
    blocks = weights.reshape(filters // block, block, channels // block, block, *window)
    packed = blocks.transpose(0, 2, 4, 5, 3, 1).reshape(weights.shape)
    body = f"""r = Reshape(x, shape); a = ms.nchwc.ReorderInput(r); b = ms.nchwc.Conv(a, w);
        y = ms.nchwc.ReorderOutput<channels={filters}>(b)"""
    return fused_model(body, FEEDS, w=packed, shape=np.array(FEEDS["x"].shape))


def trained(seed):
    """Each filter and each channel has its own scale."""
    scales = np.exp((noise(64, 1, 1, 1, seed=seed) + noise(32, 1, 1, seed=seed)) / 2)
    return noise(64, 32, 1, 1, seed=seed) * scales


@pytest.mark.parametrize("backend", ["opencl", "cpu"])
def test_only_this_processors_blocks_load(client, block, backend):
    weights = trained(0)
    with pytest.raises(UnsupportedError, match="another vector width"):
        client.load_network(saved(weights, other(block)), backends=[backend])
    found = client.load_network(saved(weights, block), backends=[backend]).run(FEEDS)["y"]
    np.testing.assert_allclose(found, np.einsum("fc,nchw->nfhw", weights[:, :, 0, 0], FEEDS["x"]), atol=1e-4)


@pytest.mark.parametrize("seed", range(20))
def test_the_scales_tell_the_block_size_and_chance_does_not(block, seed):
    check_block_size(read_model(saved(trained(seed), block)))
    check_block_size(read_model(saved(noise(16, 32, 1, 1, seed=seed), block)))
    with pytest.raises(UnsupportedError):
        check_block_size(read_model(saved(trained(seed), other(block))))


def test_filters_that_do_not_fill_a_block_are_refused(block):
    with pytest.raises(UnsupportedError):
        check_block_size(read_model(saved(noise(block * 3 // 2, 32, 1, 1), block // 2)))


@pytest.mark.parametrize("value", [0, 1, np.inf, np.nan])
def test_weights_that_are_all_alike_load(block, value):
    model = read_model(saved(np.full((32, 32, 1, 1), value, np.float32), block))
    assert check_block_size(model) is None
