"""A graph that is upgraded to a newer opset gives what ONNX Runtime gives for the file as it was."""

from itertools import pairwise

import numpy as np
import onnx
import onnxruntime
import pytest

import clinfer
from clinfer_server.formats import read_model
from clinfer_server.formats.validation import validated
from clinfer_server.graph import limits
from clinfer_server.graph.onnx_proto import to_model
from clinfer_server.graph.upgrade import ADAPTERS, upgraded
from tests.onnx_text import parse

X = np.random.default_rng(0).standard_normal((2, 4, 5, 6), np.float32)
CONSTANTS = {
    "c": np.float32([1, 2, 3, 4]),
    "two": np.float32([2, 3]),
    "grow": np.float32([1, 1, 1.5, 2.5]),
    "mixed": np.float32([1, 1, 0.7, 1.7]),
    "none": np.float32([]),
    "sizes": np.int64([2, 4, 7, 3]),
    "indices": np.int64([[[[1, 0]]]]),
    "updates": np.float32([[[[8, 9]]]]),
    "classes": np.int64([0, 2, 7]),
    "depth": np.int64([3]),
    "boxes": np.float32([[0.5, 1, 4, 3]]),
    "first": np.int64([0]),
    "grid": np.random.default_rng(1).uniform(-1, 1, (2, 3, 3, 2)).astype(np.float32),
    "yes": np.array(True),
}
CASES = [
    (7, "y = BatchNormalization<spatial=1>(x, c, c, c, c)"),
    (7, "y = Upsample<scales=[1.0, 1.0, 1.5, 2.5]>(x)"),
    (9, 'y = Upsample<mode="linear">(x, grow)'),
    (9, "y = Slice<starts=[1, 0], ends=[3, -1], axes=[1, 3]>(x)"),
    (9, "y = Slice<starts=[1], ends=[2]>(x)"),
    (9, "y, i = TopK<k=2, axis=1>(x)"),
    (9, "y, mask = Dropout<ratio=0.3>(x)"),
    (9, "y = Scatter<axis=3>(x, indices, updates)"),
    (9, "y = OneHot(classes, depth, two)"),
    (10, "y = Resize(x, grow)"),
    (10, "y = Resize(x, mixed)"),
    (10, 'y = Resize<mode="linear">(x, mixed)'),
    (10, "y = Clip<max=0.0>(x)"),
    (10, "y = Clip<min=-0.5>(x)"),
    (10, "y = Pad<pads=[0, 0, 1, 2, 0, 0, 0, 1], value=3.0>(x)"),
    (10, 'y = Pad<pads=[0, 0, 1, 2, 0, 0, 0, 1], mode="reflect">(x)'),
    (10, "y = RoiAlign<output_height=2, output_width=2>(x, boxes, first)"),
    (11, "y = Resize(x, none, none, sizes)"),
    (11, "y = Softmax(x)"),
    (11, "y = Softmax<axis=3>(x)"),
    (11, "y = LogSoftmax<axis=-2>(x)"),
    (11, "y = Hardmax<axis=2>(x)"),
    (11, "u = Unsqueeze<axes=[0, -1]>(x); y = Squeeze<axes=[0]>(u)"),
    (11, "y, z = Split<axis=1, split=[1, 3]>(x)"),
    (11, "z, y = Split<axis=3>(x)"),
    (11, "y = ReduceSum<axes=[1, -1], keepdims=0>(x)"),
    (11, "y = ReduceMean(x)"),
    *(
        (13, f"a = Abs(x); y = {op}<axes=[2]>(a)")
        for op, version in ADAPTERS
        if version == 18 and op != "Split"
    ),
    (16, "y = GridSample(x, grid)"),
    (16, 'y = GridSample<mode="bicubic">(x, grid)'),
    (17, "y = DFT(grid)"),
    (17, "y = DFT<axis=2>(grid)"),
    (18, "y = GroupNormalization<num_groups=2>(x, two, two)"),
    (
        11,
        """y = If<then_branch = a () => (float[] t) { t = Softmax(x) },
                  else_branch = b () => (float[] e) { e = ReduceMax<axes=[1]>(x) }>(yes)""",
    ),
]


def old_model(opset, nodes):
    used = {name: value for name, value in CONSTANTS.items() if name in nodes}
    return parse(f"g (float[2, 4, 5, 6] x) => (float[] y) {{ {nodes} }}", opset, **used)


def run(model):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), settings).run(None, {"x": X})[0]


@pytest.mark.parametrize(("opset", "nodes"), CASES)
def test_results_stay_the_same(opset, nodes):
    model = old_model(opset, nodes)
    graph, expected = read_model(model), run(model)
    for target in (each for each in (11, 13, 18, 21) if each > opset):
        newer = validated(upgraded(graph, {"": target}))
        np.testing.assert_allclose(run(to_model(newer)), expected, atol=1e-5, strict=True)


def test_a_negative_class_stays_out_of_range():
    model = parse(
        "g (float[2, 4, 5, 6] x) => (float[] y) { y = OneHot(i, d, v) }", 9, i=[-1, 1], d=2, v=X.flat[:2]
    )
    off, on = X.flat[:2]
    assert run(to_model(upgraded(read_model(model), {"": 21}))).tolist() == [[off, off], [off, on]]


def test_what_cannot_be_upgraded_is_refused_by_name():
    graph = read_model(old_model(7, "[norm] y = BatchNormalization<spatial=0>(x, c, c, c, c)"))
    with pytest.raises(clinfer.UnsupportedError, match=r"'norm'.*statistics for each position"):
        upgraded(graph, {"": 21})


def test_every_change_of_signature_has_an_adapter():
    """Fails when a newer onnx package drops an attribute, changes a default or requires an input."""

    def demands(schema):
        defaults = {name: each.default_value.SerializeToString() for name, each in schema.attributes.items()}
        return defaults, schema.min_input

    schemas = [each for each in onnx.defs.get_all_schemas_with_history() if not each.domain]
    changed = set()
    for old, new in pairwise(sorted(schemas, key=lambda each: (each.name, each.since_version))):
        (before, least), (after, most) = demands(old), demands(new)
        is_compatible = before.items() <= after.items() and most <= least
        if old.name == new.name and new.since_version > limits.OLDEST_OPSET and not is_compatible:
            changed.add((new.name, new.since_version))
    assert len(changed) > 25
    assert changed <= ADAPTERS.keys()
