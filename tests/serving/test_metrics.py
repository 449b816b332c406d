import re
from pathlib import Path

import pytest

import clinfer
from tests.servers import wait_until
from tests.serving import models
from tests.serving.models import X


@pytest.mark.parametrize(("backend", "syncs", "copies", "imported"), [("opencl", 3, 2, 96), ("cpu", 0, 8, 0)])
def test_requests_workloads_and_bytes_are_counted(start_server, backend, syncs, copies, imported):
    private = start_server("--backends", backend)
    with private.connect() as client:
        name = 'odd "name" \\ {é}'
        net = client.load_network(models.relu(), name=name)
        io = net.bind({"x": (4,)})
        for _ in range(3):
            io.run()
        net.run({"x": X})
        with pytest.raises(clinfer.InvalidArgumentError):
            net.run({})

        def metric(suffix, **labels):
            return private.metric(f"clinfer_{suffix}", network=name, **labels)

        assert metric("workloads_total", backend=backend, workload="ActivationWorkload") == 4
        assert metric("workloads_total", workload="SyncMemGeneric") == syncs
        assert metric("workloads_total", workload="CopyMemGeneric") == copies
        assert (metric("copied_bytes_total"), metric("imported_bytes_total")) == (128 - imported, imported)
        assert metric("requests_total", status="OK") == 4
        assert metric("requests_total", status="INVALID_ARGUMENT") == 1
        assert metric("request_seconds_count") == metric("request_seconds_bucket", le="50.0") == 5
        assert metric("request_seconds_sum") > 0
        assert metric("queue_seconds_count") >= 4

        net.unload()
        with pytest.raises(clinfer.NotFoundError):
            net.run({"x": X})
        assert "odd" not in private.scrape()
        assert private.metric("clinfer_requests_total", network="", status="NOT_FOUND") == 1


def test_networks_and_front_ends_are_described(start_server, tmp_path):
    (tmp_path / "good/7").mkdir(parents=True)
    (tmp_path / "good/7/model.onnx").write_bytes(models.relu().to_onnx())
    (tmp_path / "bad.onnx").write_bytes(b"not a model")
    server = start_server(tmp_path, "--backends", "cpu", "--workers", 1)
    assert server.metric("clinfer_network_info", network="good", version="7", backends="cpu", device="") == 1
    assert [server.metric("clinfer_load_failed", network=name) for name in ("good", "bad")] == [0, 1]
    assert server.metric("clinfer_front_end_cpu_seconds_total", front_end="0") > 0
    assert server.metric("clinfer_front_end_memory_bytes", front_end="0") > 1 << 20
    server.front_ends()[0].kill()
    wait_until(lambda: server.metric("clinfer_front_end_restarts_total") == 1)


def test_the_manual_lists_every_metric(private):
    manual = (Path(__file__).parents[2] / "docs/metrics.md").read_text()
    served = set(re.findall(r"^# TYPE (clinfer_\w+)", private.scrape(), re.MULTILINE))
    assert served == set(re.findall(r"^\| `(clinfer_\w+)`", manual, re.MULTILINE))
