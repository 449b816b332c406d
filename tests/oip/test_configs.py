"""What the fields of config.pbtxt do."""

import math
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from queue import SimpleQueue

import numpy as np
import pytest
import tritonclient.grpc as triton
from google.protobuf import text_format
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc import model_config_pb2
from tritonclient.utils import InferenceServerException, shared_memory

import clinfer
from clinfer.descriptions import NetworkOptions
from clinfer_server.runtime import Engine, Settings
from clinfer_server.runtime.queue_policy import QueuePolicy
from clinfer_server.serving.metrics.request_log import RequestLog
from clinfer_server.serving.models.config_options import options_of
from clinfer_server.serving.models.config_tensors import DeclaredTensor
from clinfer_server.serving.models.repository import Repository
from clinfer_server.serving.oip.model_config_pb2 import ModelConfig
from tests.oip import models
from tests.oip.models import inline
from tests.servers import ServerProcess, wait_until

SCORER = models.parse("""scorer (float[n, 2, 2] x) => (float[n, 4, 1] scores, float[n, 2, 2] other)
    <int64[3] shape = {0, 4, 1}> { scores = Reshape(x, shape)  other = Neg(x) }""")
SCORER_CONFIG = """name: "scorer"
platform: "onnxruntime_onnx"
max_batch_size: 4
input [ { name: "x" data_type: TYPE_FP32 format: FORMAT_NCHW dims: [ 4 ] reshape { shape: [ 2, 2 ] } } ]
output [ { name: "scores" data_type: TYPE_FP32 dims: 4 reshape { shape: [ 4, 1 ] } label_filename: "l.txt" } ]
dynamic_batching { preferred_batch_size: [ 2, 4 ] max_queue_delay_microseconds: 100 }
instance_group [ { count: 2 kind: KIND_GPU } ]
parameters { key: "execution_mode" value: { string_value: "1" } }
"""
TENSORS = """max_batch_size: 4
input { name: "in" data_type: TYPE_FP32 dims: 4 }
output { name: "out" data_type: TYPE_FP32 dims: 4 }
"""
PIPELINE = f"""platform: "ensemble" {TENSORS} ensemble_scheduling {{ step [
  {{ model_name: "scorer" model_version: -1
     input_map {{ key: "x" value: "doubled" }} output_map {{ key: "scores" value: "out" }} }},
  {{ model_name: "times" model_version: 2
     input_map {{ key: "x" value: "in" }} output_map {{ key: "y" value: "doubled" }} }}
] }}"""
COUNTER = models.parse("""counter (int64 steps) => (int64 count) <bool on = {1}, int64 zero = {0}> {
    count = Loop<body = step (int64 i, bool go, int64 a) => (bool more, int64 b) <int64 one = {1}> {
        more = Identity(go)  b = Add(a, one)
    }>(steps, on, zero)
}""")
COUNTER_CONFIG = """input { name: "steps" data_type: TYPE_INT64 dims: 1 reshape { } }
output { name: "count" data_type: TYPE_INT64 dims: 1 }
dynamic_batching {
  priority_levels: 3 default_priority_level: 2
  default_queue_policy { max_queue_size: 1 }
  priority_queue_policy { key: 1 value { allow_timeout_override: true timeout_action: DELAY } }
  priority_queue_policy { key: 3 value { default_timeout_microseconds: 1000 allow_timeout_override: true } }
}"""
SUMMER = models.parse("""summer (float[n, 2] x, float[n, 2] before, int32[n, 1] start, uint64[n, 1] id)
    => (float[n, 2] y, float[n, 2] after) {
    after = Add(before, x)
    first = Cast<to = 1>(start)  number = Cast<to = 1>(id)
    y = Sum(after, first, number)
}""")
SUMMER_CONFIG = """max_batch_size: 4
input { name: "x" data_type: TYPE_FP32 dims: 2 }
output [ { name: "y" data_type: TYPE_FP32 dims: 2 }, { name: "after" data_type: TYPE_FP32 dims: 2 } ]
sequence_batching {
  oldest { max_candidate_sequences: 4 }
  control_input [
    { name: "start" control { kind: CONTROL_SEQUENCE_START int32_false_true: [ 0, 100 ] } },
    { name: "id" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64 } }
  ]
  state { input_name: "before" output_name: "after" data_type: TYPE_FP32 dims: 2
          initial_state { name: "first" data_type: TYPE_FP32 dims: 2 data_file: "first" } }
}"""
ROWS = np.float32([[1, 4, 3, 2], [8, 5, 6, 7]])


def times(factor):
    return models.parse(f"t (float[n, m] x) => (float[n, m] y) <float k = {{{factor}}}> {{ y = Mul(x, k) }}")


def write(folder, files):
    for name, content in files.items():
        models.write(folder / name, content.encode() if isinstance(content, str) else content)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs")
    files = {
        "scorer/1/model.onnx": SCORER,
        "scorer/config.pbtxt": SCORER_CONFIG,
        "scorer/l.txt": "\ufeffant\r\nbee: café\r\n\r\n",
        "times/2/model.onnx": times(2),
        "times/3/model.onnx": times(3),
        "times/config.pbtxt": "version_policy { all { } }",
        "pipeline/config.pbtxt": PIPELINE,
        "completed/1/model.onnx": models.scale(2),
        "completed/config.pbtxt": "max_batch_size: 8",
        "summer/1/model.onnx": SUMMER,
        "summer/config.pbtxt": SUMMER_CONFIG,
        "summer/initial_state/first": np.float32([10, 20]).tobytes(),
        "counter/1/model.onnx": COUNTER,
        "counter/config.pbtxt": COUNTER_CONFIG,
        "settings.toml": "\n".join(
            f'networks.{n}.backends = ["cpu"]' for n in ("times", "completed", "counter")
        ),
    }
    write(folder, files)
    with ServerProcess(folder, "--config", folder / "settings.toml", "--named-shm", "map") as process:
        yield process
        assert "Traceback" not in process.log, process.log


@pytest.fixture
def remote(server):
    with triton.InferenceServerClient(server.address) as client:
        yield client


def test_the_config_comes_back_as_written(remote):
    assert remote.get_model_config("scorer").config == text_format.Parse(
        SCORER_CONFIG, model_config_pb2.ModelConfig()
    )
    metadata = remote.get_model_metadata("scorer")
    assert [(t.name, t.shape) for t in (*metadata.inputs, *metadata.outputs)] == [
        ("x", [-1, 4]),
        ("scores", [-1, 4]),
    ]


def test_tensors_are_reshaped_and_only_listed_outputs_return(server, remote):
    reply = remote.infer("scorer", [inline("x", ROWS)])
    assert [output.name for output in reply.get_response().outputs] == ["scores"]
    assert reply.as_numpy("scores").tolist() == ROWS.tolist()
    with server.connect() as client:
        network = client.network("scorer")
        assert network.run({"x": ROWS.reshape(2, 2, 2)})["scores"].shape == (2, 4, 1)
        assert (network.outputs[0].labels, network.info.settings["max_batch"]) == (
            ("ant", "bee: café", ""),
            "4",
        )


def test_shared_memory_is_reshaped(server, remote):
    key = f"/clinfer-config-{server.port}"
    region = shared_memory.create_shared_memory_region("r", key, 2 * ROWS.nbytes)
    try:
        shared_memory.set_shared_memory_region(region, [ROWS])
        remote.register_system_shared_memory("r", key, 2 * ROWS.nbytes)
        given, wanted = triton.InferInput("x", ROWS.shape, "FP32"), triton.InferRequestedOutput("scores")
        given.set_shared_memory("r", ROWS.nbytes)
        wanted.set_shared_memory("r", ROWS.nbytes, ROWS.nbytes)
        assert remote.infer("scorer", [given], outputs=[wanted]).get_output("scores").shape == [2, 4]
        result = shared_memory.get_contents_as_numpy(region, np.float32, ROWS.shape, ROWS.nbytes).tolist()
        assert result == ROWS.tolist()
    finally:
        shared_memory.destroy_shared_memory_region(region)


@pytest.mark.parametrize(
    ("shape", "message"),
    [((5, 4), "has 5 rows, and the model's max_batch_size is 4"), ((4,), "expected shape [?, 4], got [4]")],
)
def test_a_request_must_fit_the_config(remote, shape, message):
    with pytest.raises(InferenceServerException, match=f"INVALID_ARGUMENT.*{re.escape(message)}"):
        remote.infer("scorer", [inline("x", np.zeros(shape, np.float32))])


def classes(remote, model, given, wanted):
    reply = remote.infer(model, [inline(given, ROWS)], outputs=[triton.InferRequestedOutput(wanted, 2)])
    return [[text.decode() for text in row] for row in reply.as_numpy(wanted)]


def test_classes_have_their_labels(remote):
    assert classes(remote, "scorer", "x", "scores") == [
        ["4.000000:1:bee: café", "3.000000:2"],
        ["8.000000:0:ant", "7.000000:3"],
    ]


def test_an_ensemble_follows_its_steps_versions_reshapes_and_labels(remote):
    assert remote.infer("pipeline", [inline("in", ROWS)]).as_numpy("out").tolist() == (2 * ROWS).tolist()
    assert classes(remote, "pipeline", "in", "out")[1] == ["16.000000:0:ant", "14.000000:3"]


def test_sequences_have_their_state_and_controls(remote):
    x, replies = [inline("x", np.float32([[1, 2]]))], SimpleQueue()

    def step(sequence, **flags):
        return remote.infer("summer", x, sequence_id=sequence, **flags).as_numpy("y").tolist()

    assert step(1000, sequence_start=True) == [[1111, 1122]]
    remote.start_stream(lambda result, error: replies.put(error or result.as_numpy("y").tolist()))
    for place in range(3):
        remote.async_stream_infer("summer", x, sequence_id=2000, sequence_start=not place)
    assert [replies.get(timeout=60) for _ in range(3)] == [[[2111, 2122]], [[2012, 2024]], [[2013, 2026]]]
    assert step(1000, sequence_end=True) == [[1012, 1024]]
    for sequence, status in ((1000, "NOT_FOUND"), (0, "INVALID_ARGUMENT")):
        with pytest.raises(InferenceServerException, match=status):
            step(sequence)
    assert remote.infer("summer", x, sequence_id=2000).as_numpy("after").tolist() == [[14, 28]]
    assert [tensor.name for tensor in remote.get_model_metadata("summer").inputs] == ["x"]


def test_metrics_show_each_version(server):
    assert server.metric("clinfer_network_info", network="times", version="3", backends="cpu") == 1
    assert server.metric("clinfer_network_info", network="times:2", version="2", precision="fp32") == 1
    before = server.metric("clinfer_requests_total", network="times")
    with server.connect() as client:
        client.network("times:3").run({"x": ROWS})
    assert server.metric("clinfer_requests_total", network="times") == before + 1


def test_missing_tensors_are_completed(remote):
    (field,) = remote.get_model_config("completed").config.input
    assert (field.name, field.dims, field.HasField("reshape")) == ("x", [1], True)
    assert remote.infer("completed", [inline("x", np.float32([[1], [2]]))]).as_numpy("y").tolist() == [
        [2],
        [4],
    ]


def test_what_only_tunes_is_logged_once(server, remote):
    remote.load_model("scorer")
    (line,) = [line for line in server.log.splitlines() if "scorer/config.pbtxt: ignoring" in line]
    assert all(field in line for field in ("max_queue_delay", "instance_group.count", "parameters"))


def test_queue_policies(server, remote):
    def count(steps, **options):
        return (
            remote.infer("counter", [inline("steps", np.int64([steps]))], **options)
            .as_numpy("count")
            .tolist()
        )

    def wait_for(metric, value):
        wait_until(lambda: server.metric(f"clinfer_{metric}_requests", network="counter") == value)

    endless = remote.async_infer("counter", [inline("steps", np.int64([1 << 60]))], lambda **_: None)
    with ThreadPoolExecutor(2) as pool:
        try:
            wait_for("running", 1)
            with pytest.raises(InferenceServerException, match=r"DEADLINE_EXCEEDED.*timeout of 0\.001 s"):
                count(1, priority=3, timeout=60_000_000)
            waiting = [pool.submit(count, 2), pool.submit(count, 3, priority=1, timeout=1)]
            wait_for("queued", 2)
            with pytest.raises(InferenceServerException, match="RESOURCE_EXHAUSTED"):
                count(1, priority=9)
        finally:
            endless.cancel()
        assert [each.result() for each in waiting] == [[2], [3]]


@pytest.fixture(scope="module")
def engine():
    with closing(Engine(Settings(backends=("reference",)))) as engine:
        yield engine


@pytest.fixture
def load(engine, tmp_path):
    def load(config, model=SCORER, **files):
        write(tmp_path, {"m/1/model.onnx": model, "m/config.pbtxt": config, **files})
        repository = Repository(engine, RequestLog(engine), [tmp_path], {}, None, NetworkOptions())
        repository.load("m")
        return repository.find("m")[1].interface

    return load


def test_the_default_priority_is_that_of_other_protocols(load):
    interface = load("dynamic_batching { priority_levels: 3 default_priority_level: 2 }")
    assert [interface.queue_policy(priority, 5) for priority in (1, 0, 3)] == [
        (QueuePolicy(level), 5) for level in (-1, 0, 1)
    ]


def step(name, version=-1):
    maps = 'input_map { key: "x" value: "in" } output_map { key: "y" value: "out" }'
    return (
        f'{TENSORS} ensemble_scheduling {{ step {{ model_name: "{name}" model_version: {version} {maps} }} }}'
    )


X = 'name: "x" data_type: TYPE_FP32 dims: [ -1, 2, 2 ]'
SCORES = 'name: "scores" data_type: TYPE_FP32 dims: [ -1, 4, 1 ]'


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (f"input {{ {X} allow_ragged_batch: true }}", "cannot follow input.allow_ragged_batch"),
        (
            'input { name: "shape" data_type: TYPE_INT64 dims: 3 optional: true }',
            "cannot follow input.optional",
        ),
        ('batch_input { target_name: "x" }', "cannot follow batch_input"),
        ("model_transaction_policy { decoupled: true }", "cannot follow model_transaction_policy.decoupled"),
        ('model_repository_agents { agents { name: "checksum" } }', "cannot follow model_repository_agents"),
        (f"input {{ {X} reshap {{ }} }}", 'no field named "reshap"'),
        (f"input {{ {X} reshape {{ shape: [ 4, -1 ] }} }}", "must have as many elements"),
        (f"input {{ {X.replace('FP32', 'FP16')} }}", "float16 in config.pbtxt, and float32 in the model"),
        (
            f"max_batch_size: 2 input {{ {X} }}",
            "[-1, -1, 2, 2] in config.pbtxt, with the axis that max_batch",
        ),
        (f"input {{ {X} }} input {{ {X} }}", "listed twice"),
        (
            'output { name: "z" data_type: TYPE_FP32 }',
            "lists the output 'z'; the model has ['scores', 'other']",
        ),
        ('input { name: "z" data_type: TYPE_FP32 dims: 4 }', "lists the input 'z'; the model has ['x']"),
        ('input { name: "x" }', "needs a data_type"),
        (f'output {{ {SCORES} label_filename: "none.txt" }}', "has no such file"),
        (f'output {{ {SCORES} label_filename: "../python/config.pbtxt" }}', "must lie inside"),
        ("dynamic_batching { priority_levels: 2 }", "default_priority_level must be from 1 to 2"),
        (step("m"), "step 'm': an ensemble cannot contain itself"),
        (step("python"), "is a Python model"),
        (step("../times"), "there is no such model"),
        (step("times", 1), "version 1 does not serve"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(load, config, message):
    others = {"python/config.pbtxt": 'backend: "python"', "times/2/model.onnx": times(2)}
    with pytest.raises(clinfer.Error, match=f"cannot load .*/m.*{re.escape(message)}"):
        load(config, **others)


@pytest.mark.parametrize(
    "config",
    [
        'input { name: "x" data_type: TYPE_FP32 dims: 2 } input { name: "k" data_type: TYPE_FP32 dims: 1 }',
        'input { name: "k" data_type: TYPE_FP32 dims: 1 reshape { } }',
        """input { name: "k" data_type: TYPE_FP32 dims: 1 } model_warmup { batch_size: 1
            inputs { key: "x" value { data_type: TYPE_FP32 dims: 2 zero_data: true } }
            inputs { key: "k" value { data_type: TYPE_FP32 dims: 1 input_data_file: "k" } } }""",
    ],
    ids=["a scalar with dims", "an input left out", "a sample with a scalar"],
)
def test_dims_that_are_not_the_models_whole_shapes(load, config):
    model = models.parse("g (float[n] x, float k) => (float[n] y) { y = Mul(x, k) }")
    interface = load(config, model, **{"m/warmup/k": np.float32(2).tobytes()})
    assert (interface.inputs["k"].for_model((1,)), interface.inputs["x"].for_model((2,))) == ((), (2,))


def test_a_recorded_warm_up_sample_is_run(load):
    model = models.parse("pick (int64[n] i) => (float[n] y) <float[2] t = {1, 2}> { y = Gather(t, i) }")
    config = """max_batch_size: 4 input { name: "i" data_type: TYPE_INT64 dims: 1 reshape { } }
    model_warmup { name: "usual" batch_size: 3
      inputs { key: "i" value { data_type: TYPE_INT64 dims: 1 input_data_file: "i" } } }"""
    load(config, model, **{"m/warmup/i": np.int64(1).tobytes()})
    with pytest.raises(clinfer.InvalidArgumentError, match="model_warmup 'usual'"):
        load(config, model, **{"m/warmup/i": np.int64(2).tobytes()})


def test_the_options_that_a_config_sets(tmp_path):
    def options(text, **defaults):
        return options_of(
            text_format.Parse(text, ModelConfig()),
            tmp_path,
            NetworkOptions(**defaults),
            {"backends": ["cpu"]},
        )

    assert options(SCORER_CONFIG) == NetworkOptions(max_batch=4, shapes=[{"x": (1, 2, 2)}])
    assert options(SCORER_CONFIG, max_batch=0).max_batch == 0
    assert options("max_batch_size: 1024").max_batch is None
    warmed = 'model_warmup { batch_size: 3 inputs { key: "x" value { dims: 4 zero_data: true } } }'
    assert options(SCORER_CONFIG + warmed).shapes == [{"x": (3, 2, 2)}]
    assert options("instance_group { kind: KIND_CPU }").backends == ["cpu"]
    assert options("instance_group [ { kind: KIND_CPU }, { kind: KIND_GPU } ]").backends == ()


@given(st.lists(st.lists(st.integers(1, 3), max_size=2), min_size=1, max_size=3), st.integers(0, 5))
def test_a_reshape_keeps_the_elements_and_is_undone(runs, open_size):
    dims = [size for run in runs for size in (*run, -1)][:-1]
    shape = [size for run in runs for size in (math.prod(run), -1)][:-1]
    config = ModelConfig(
        input=[{"name": "x", "data_type": "TYPE_FP32", "dims": dims, "reshape": {"shape": shape}}]
    )
    tensor = DeclaredTensor(config, config.input[0])
    sizes = iter(range(open_size, 9))
    sent = tuple(next(sizes) if size == -1 else size for size in dims)
    converted = tensor.for_model(sent)
    assert (math.prod(converted), tensor.for_caller(converted)) == (math.prod(sent), sent)
