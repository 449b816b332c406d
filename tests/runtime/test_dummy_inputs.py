"""Dummy inputs must be ones that a sound network takes."""

from clinfer_server import Runtime
from tests.onnx_text import parse


def test_an_index_into_a_table_of_one_row_can_be_warmed_and_bound(caplog):
    model = parse("g (int64[N] kind) => (float[] y) { row = Gather(table, kind); [last] y = Neg(row) }")
    model.graph.initializer.add(name="table", data_type=1, dims=[1], float_data=[5])
    with Runtime(backends=["cpu", "reference"]) as runtime:
        network = runtime.load_network(model.SerializeToString(), hints={"last": "reference"})
        assert network.bind({"kind": (2,)}).run()["y"].tolist() == [-5, -5]
    assert not caplog.records
