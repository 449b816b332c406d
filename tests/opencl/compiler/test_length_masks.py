"""The masks of a padded batch fuse into the kernels that the graph has anyway."""

from contextlib import closing

import pytest

from clinfer_server.backends.protocol import CompileOptions
from clinfer_server.formats import read_model
from clinfer_server.passes import simplify
from tests.opencl.harness import with_target
from tests.opencl.targets.nvidia_cases import HOPPER, MMA
from tests.passes.padded_runs import PaddedBatch
from tests.text_encoder import text_encoder, texts


@pytest.mark.parametrize(("target", "precision"), [(HOPPER, "fp16"), (MMA, "fp32"), (None, "fp32")])
def test_only_the_masks_and_the_count_of_a_mean_get_kernels(portable, native, target, precision):
    backend = with_target(portable, target) if target else native
    graph = simplify(read_model(text_encoder()))
    batch = PaddedBatch(graph, texts(20, 70, 33))

    def anchors(graph):
        with closing(backend.prepare(graph, CompileOptions(precision=precision))) as executable:
            specs = executable.schedule([batch.inputs[name] for name in graph.inputs], exact=False).specs
        return [spec.sketch.anchor for spec in specs]

    plain, padded = anchors(graph), anchors(batch.graph)
    others = [anchor.node.name.removesuffix("/ReduceSum") for anchor in padded if anchor.node.op != "Less"]
    assert others == ["ReduceMean/Cast", *(anchor.node.name for anchor in plain)]
    assert not target or [anchor.method for anchor in padded].count("attention") == 1
