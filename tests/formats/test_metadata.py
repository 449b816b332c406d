"""What a file says beside its graph: properties, labels, and the keys of scikit-learn's maps."""

import io
import json
import zipfile

import flatbuffers
import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema
from hypothesis import given
from hypothesis import strategies as st

import clinfer
from clinfer_server.formats.metadata import MAX_BYTES
from clinfer_server.formats.reader import read_contents
from tests.formats.tflite_models import T, single
from tests.onnx_text import parse

TREE = """nodes_treeids=[0,0,0], nodes_nodeids=[0,1,2], nodes_featureids=[0,0,0], nodes_values=[0.0,0.0,0.0],
    nodes_modes=["BRANCH_LEQ","LEAF","LEAF"], nodes_truenodeids=[1,0,0], nodes_falsenodeids=[2,0,0]"""
LEAVES = "class_treeids=[0,0], class_nodeids=[1,2], class_ids=[0,2], class_weights=[1.0,1.0]"
ROWS = np.float32([[-1, 0], [1, 0]])


def classical(text):
    model = parse(text)
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    return model.SerializeToString()


def metadata_of(data):
    return read_contents(np.frombuffer(data, np.uint8), None).metadata


@pytest.mark.parametrize(
    ("key", "labels"), [("int64s", (7, -8, 9)), ("strings", ("low", "mid", "très haut"))]
)
def test_the_tensor_under_a_zipmap_is_served(client, key, labels):
    keys = f"classlabels_{key}={json.dumps(labels, ensure_ascii=False)}"
    kind = key.removesuffix("s")
    net = client.load_network(
        classical(f"""g (float[N,2] x) => ({kind}[N] label, seq(map({kind},float)) scores) {{
            label, p = ai.onnx.ml.TreeEnsembleClassifier<{keys}, {TREE}, {LEAVES}>(x)
            maps = ai.onnx.ml.ZipMap<{keys}>(p); scores = Identity(maps) }}""")
    )
    assert [(each.shape, each.labels) for each in net.outputs] == [(("N",), ()), (("N", 3), labels)]
    outputs = net.run({"x": ROWS})
    assert outputs["label"].tolist() == [labels[0], labels[2]]
    assert outputs["scores"].tolist() == [[1, 0, 0], [0, 0, 1]]


def test_the_tensor_after_a_dict_vectorizer_is_the_input(client):
    net = client.load_network(
        classical("""g (map(string,float) x) => (float[1,2] y) {
            row = ai.onnx.ml.DictVectorizer<string_vocabulary=["b","a"]>(x); y = Neg(row) }""")
    )
    assert (net.inputs[0].shape, net.inputs[0].labels) == ((1, 2), ("b", "a"))
    assert net.run({"x": [[1.0, 2.0]]})["y"].tolist() == [[-1, -2]]


def test_a_map_that_the_graph_reads_stays_a_map():
    text = """g (float[N,1] x) => (seq(map(int64,float)) scores, int64 n) {
        scores = ai.onnx.ml.ZipMap<classlabels_int64s=[0]>(x); n = SequenceLength(scores) }"""
    with pytest.raises(clinfer.UnsupportedError, match="'scores' has the type sequence"):
        metadata_of(classical(text))


MACHINE = f"""kernel_type="LINEAR", classlabels_ints=[0,1,2,3], vectors_per_class=[1,1,1,1], rho={[0.5] * 6},
    support_vectors={[1.0] * 8}, coefficients={[1.0] * 12}"""


@pytest.mark.parametrize(
    "node",
    [
        f"label, y = ai.onnx.ml.SVMClassifier<{MACHINE}>",
        f"label, y = ai.onnx.ml.SVMClassifier<{MACHINE}, prob_a={[1.0] * 6}, prob_b={[0.0] * 6}>",
        f"y = ai.onnx.ml.TreeEnsembleRegressor<n_targets=3, {TREE}, {LEAVES.replace('class', 'target')}>",
        "y = ai.onnx.ml.LinearRegressor<coefficients=[1.0,2.0], intercepts=[0.0]>",
        "y = ai.onnx.ml.Scaler<offset=[1.0], scale=[2.0]>",
    ],
    ids=["pairs", "probabilities", "trees", "linear", "scaler"],
)
def test_a_classical_operator_has_the_shape_that_it_computes(client, node):
    net = client.load_network(classical(f"g (float[N,2] x) => (float[?,?] y) {{ {node}(x) }}"))
    assert net.outputs[0].shape == ("N", net.run({"x": ROWS})["y"].shape[1])


def test_onnx_properties_reach_clients(server, client):
    properties = {"names": "{0: 'cat'}", "character": "疗\n \n\0"}
    model = parse("g (float[1] x) => (float[1] y) { y = Neg(x) }")
    onnx.helper.set_model_props(model, {"huge": "x" * MAX_BYTES, **properties})
    net = client.load_network(model.SerializeToString(), backends=["cpu"])
    assert net.info.metadata == properties
    assert "without 'huge'" in server.log


def described():
    """A TFLITE_METADATA buffer: the input is normalised, and the output has labels in two languages."""
    builder = flatbuffers.Builder()

    def table(fields):
        fields = {k: builder.CreateString(v) if isinstance(v, str) else v for k, v in fields.items()}
        builder.StartObject(8)
        for slot, value in fields.items():
            if isinstance(value, bytes):
                builder.PrependUint8Slot(slot, value[0], 0)
            else:
                builder.PrependUOffsetTRelativeSlot(slot, value, 0)
        return builder.EndObject()

    def vector(*tables):
        builder.StartVector(4, len(tables), 4)
        for each in reversed(tables):
            builder.PrependUOffsetTRelative(each)
        return builder.EndVector()

    mean, std = (builder.CreateNumpyVector(np.float32([value])) for value in (127.5, 0.1))
    image = table({0: "image", 4: vector(table({0: b"\1", 1: table({0: mean, 1: std})}))})
    scores = table({6: vector(*(table({0: name, 2: b"\2"}) for name in ("labels.txt", "fr.txt")))})
    subgraph = table({2: vector(image), 3: vector(scores)})
    builder.Finish(table({0: "pets", 3: vector(subgraph), 5: "Apache-2.0"}), b"M001")
    return bytes(builder.Output())


def with_metadata(files, description=None):
    model = single("NEG", [T(np.zeros(3, np.float32), fed=True)], [T(shape=(3,))])
    buffers = {
        "min_runtime_version": b"1.5.0\0\0",
        "binary": b"\1\xff",
        "TFLITE_METADATA": description or described(),
    }
    model.model.metadata = [schema.MetadataT(name, index) for index, name in enumerate(buffers, 1)]
    model.model.buffers += [schema.BufferT(data=np.frombuffer(each, np.uint8)) for each in buffers.values()]
    file = io.BytesIO(model.serialize())
    with zipfile.ZipFile(file, "a", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def test_tflite_metadata_reaches_clients(client):
    files = {"fr.txt": "chat\n", "labels.txt": "cat\n\ndog é\n"}
    net = client.load_network(with_metadata(files), backends=["cpu"])
    assert net.outputs[0].labels == ("cat", "", "dog é")
    assert net.info.metadata == {
        "min_runtime_version": "1.5.0",
        "name": "pets",
        "license": "Apache-2.0",
        "t0.name": "image",
        "t0.mean": "[127.5]",
        "t0.std": "[0.1]",
        **files,
    }


@pytest.mark.parametrize(
    "text", ["a\n b\u2028c\nd", "\ufeffa\r\n b\u2028c\r\nd\r\n\r\n", "a\r b\u2028c\rd\r"]
)
def test_a_label_is_a_line(text):
    assert metadata_of(with_metadata({"labels.txt": text})).labels == {"t1": ("a", " b\u2028c", "d")}


def test_labels_that_do_not_fit_their_axis_are_left_out(caplog):
    assert metadata_of(with_metadata({"labels.txt": "a\nb"})).labels == {}
    assert "2 of them for an axis of 3" in caplog.text


@pytest.mark.parametrize(
    ("content", "reason"),
    [(b"a\n" * MAX_BYTES, "bytes in all"), ("é".encode("utf-16"), "not UTF-8")],
    ids=[0, 1],
)
def test_a_file_that_cannot_be_served_is_left_out(content, reason, caplog):
    metadata = metadata_of(with_metadata({"labels.txt": content, "fr.txt": "chat"}))
    assert ("labels.txt" in metadata.properties, metadata.properties["fr.txt"]) == (False, "chat")
    assert metadata.labels == {}
    assert reason in caplog.text


@given(st.integers(0, 1000), st.integers(0, 255), st.booleans())
def test_damaged_metadata_fails_no_load(position, byte, in_archive):
    description = bytearray(described())
    if not in_archive:
        description[position % len(description)] = byte
    data = bytearray(with_metadata({"labels.txt": "cat\ndog"}, bytes(description)))
    if in_archive:
        start = data.index(b"PK\3\4")
        data[start + position % (len(data) - start)] = byte
    assert metadata_of(bytes(data)).properties["min_runtime_version"] == "1.5.0"
