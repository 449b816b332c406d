"""Caches that grow in place."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
from onnx import helper

import clinfer
from clinfer_server import Runtime
from clinfer_server.backends.run_slot import slot_released
from clinfer_server.runtime.state import cache_pool
from tests.onnx_text import parse
from tests.opencl.harness import noise
from tests.passes.attention_models import caches as rotations
from tests.servers import wait_until
from tests.serving.test_asynchronous_runs import start as start_discrete
from tests.tiny_llama import WORDS, Oracle, tiny_llama

LLAMA = tiny_llama()


def check_step(sequence, oracle, ids):
    np.testing.assert_allclose(sequence.run({"input_ids": ids})["logits"], oracle.run(ids), atol=2e-3)


def generate(net, model, prompt, steps, seed=0):
    random, oracle = np.random.default_rng(seed), Oracle(model)
    with net.sequence() as sequence:
        for count in (prompt, *[1] * steps):
            check_step(sequence, oracle, random.integers(WORDS, size=(1, count)))


@pytest.fixture(scope="module")
def llama(in_process):
    return in_process.load_network(LLAMA, name="llama", state="auto")


def test_a_cache_grows_with_no_compile_and_no_copy(in_process, llama):
    assert [x.name for x in llama.inputs] == ["input_ids", "attention_mask", "position_ids"]
    assert [x.name for x in llama.outputs] == ["logits"]
    assert sorted(llama.info.state_in_place) == sorted(llama.info.state)
    before = in_process.statistics()
    generate(llama, LLAMA, 7, 150)
    after = in_process.statistics()
    assert after.cache_hits + after.cache_misses == before.cache_hits + before.cache_misses
    with llama.sequence() as sequence:
        sequence.run({"input_ids": np.zeros((1, 100), np.int64)})
        with llama.profile() as profile:
            sequence.run({"input_ids": [[1]]})
    appends = [event.bytes for event in profile.events if event.name == "AppendToCacheWorkload"]
    assert 0 < max(appends) < 1000
    assert max(event.bytes for event in profile.events if event.name == "CopyMemGeneric") < 1000


def test_a_given_mask_is_followed_and_a_failed_step_leaves_the_cache(llama):
    oracle, mask = Oracle(LLAMA), np.array([[1, 0, 1, 0, 1]])
    with llama.sequence() as sequence:
        check_step(sequence, oracle, [[1, 2, 3, 4]])
        for bad in (
            {"input_ids": [[WORDS]]},
            {"input_ids": [[1], [2]]},
            {"input_ids": np.zeros((1, 0), "l")},
        ):
            with pytest.raises(clinfer.InvalidArgumentError):
                sequence.run(bad)
        found = sequence.run({"input_ids": [[5]], "attention_mask": mask, "position_ids": [[4]]})["logits"]
        np.testing.assert_allclose(found, oracle.run([[5]], mask), atol=2e-3)
        check_step(sequence, oracle, [[6, 7, 8]])


def test_runs_move_and_pools_grow_with_their_contents(in_process, monkeypatch):
    monkeypatch.setattr(cache_pool, "_FIRST_ENTRIES", 16)
    net, random = in_process.load_network(LLAMA, name="crowded", state="auto"), np.random.default_rng(0)
    pool, pairs = in_process._engine.find("crowded").stepper.pool, {}
    first_bytes = pool.nbytes
    for _ in range(250):
        if (key := int(random.geometric(0.3))) in pairs and random.random() < 0.04:
            pairs.pop(key)[0].close()
        else:
            pair = pairs.get(key) or pairs.setdefault(key, (net.sequence(), Oracle(LLAMA)))
            check_step(*pair, random.integers(WORDS, size=(1, 1)))
    assert pool.nbytes > 4 * first_bytes
    for sequence, _ in pairs.values():
        sequence.close()
    assert pool.nbytes == first_bytes


def test_repeated_layers_share_kernels_and_not_entries(in_process):
    model = tiny_llama(8)
    generate(in_process.load_network(model, state="auto", max_batch=1), model, 5, 3)


def test_other_backends_carry_the_cache(client):
    net = client.load_network(LLAMA, name="llama-on-host", state="auto", backends=["cpu"])
    assert not net.info.state_in_place
    generate(net, LLAMA, 5, 5)


def grouped_attention(**attributes):
    """An embedding and one GroupQueryAttention, as ONNX Runtime's model builder wires them."""
    caches = [f"past_key_values.0.{kind}" for kind in ("key", "value")]
    model = parse(
        """g (int64[batch, tokens] input_ids, int64[batch, total] attention_mask,
              float[batch, 2, past, head] k, float[batch, 2, past, head] v)
              => (float[batch, tokens, 64] logits, float[batch, 2, ?, head] ks, float[batch, 2, ?, head] vs) {
            seen = ReduceSum <keepdims = 0> (attention_mask, ones); last = Sub(seen, ones)
            last32 = Cast <to = 6> (last); sizes = Shape(attention_mask); whole = Gather(sizes, one)
            whole32 = Cast <to = 6> (whole); qkv = Gather(table, input_ids)
            logits, ks, vs = custom.GroupQueryAttention <num_heads = 4, kv_num_heads = 2, do_rotary = 1>
                (qkv, , , k, v, last32, whole32, cos, sin)
        }""",
        **dict(zip(("cos", "sin"), rotations(8), strict=True)),
        table=noise(WORDS, 128),
        one=1,
        ones=[1],
    )
    node = model.graph.node[-1]
    node.domain = model.opset_import[1].domain = "com.microsoft"
    node.attribute.extend(helper.make_attribute(*each) for each in attributes.items())
    for index, name in enumerate(caches):
        node.input[3 + index] = model.graph.input[2 + index].name = name
        node.output[1 + index] = model.graph.output[1 + index].name = name.replace(
            "past_key_values", "present"
        )
    return model.SerializeToString()


def test_group_query_attention_appends_in_place(in_process):
    model = grouped_attention()
    net = in_process.load_network(model, state="auto")
    assert len(net.info.state_in_place) == 2
    assert net.info.length_axes, net.info.unpadded_reason or net.info.unbatched_reason
    oracle = Oracle(model)
    with net.sequence() as sequence:
        check_step(sequence, oracle, [[1, 2, 3]])
        with pytest.raises(clinfer.InvalidArgumentError, match="attention_mask must be all ones"):
            sequence.run({"input_ids": [[4]], "attention_mask": [[1, 1, 1, 0]]})
        for token in range(20):
            check_step(sequence, oracle, [[token]])


def test_a_sliding_cache_starts_with_the_size_of_its_window(in_process):
    net = in_process.load_network(
        grouped_attention(local_window_size=4, sliding_window_cache=1), state="auto"
    )
    generate(net, grouped_attention(local_window_size=4), 3, 8)


def test_a_step_whose_pool_is_replaced_while_it_waits_for_the_compiler_runs_again(in_process, monkeypatch):
    monkeypatch.setattr(cache_pool, "_FIRST_ENTRIES", 16)
    net, oracle = in_process.load_network(LLAMA, name="replaced", state="auto"), Oracle(LLAMA)
    executable = in_process._engine.find("replaced")._pipeline.stages[0].executable
    compiler, plan = threading.Lock(), executable.plan

    def slow_plan(inputs):
        with slot_released(compiler) if inputs[0].size == 3 else nullcontext():
            return plan(inputs)

    monkeypatch.setattr(executable, "plan", slow_plan)
    with net.sequence() as sequence, ThreadPoolExecutor(1) as thread, net.sequence() as other:
        with compiler:
            waiting = thread.submit(check_step, sequence, oracle, [[1, 2, 3]])
            wait_until(lambda: any(each.queued for each in in_process.statistics().networks))
            other.run({"input_ids": [[4] * 40]})
        waiting.result()
        check_step(sequence, oracle, [[5]])


def test_a_discrete_gpus_server_batches_steps_at_different_lengths_on_every_transport(tmp_path):
    server, _ = start_discrete(tmp_path, "--workers", "1")
    with server, server.connect() as local, server.connect(transport="grpc") as remote:
        nets = local.load_network(LLAMA, name="llama", state="auto", max_batch=8), remote.network("llama")
        assert nets[0].info.length_axes["past_key_values.0.key"] == 2, nets[0].info.unpadded_reason

        def has_joined():
            """No two sequences ever have the same length."""
            wait_until(lambda: not server.metric("clinfer_specialising"), 120)
            with ThreadPoolExecutor(6) as threads:
                list(threads.map(lambda n: generate(nets[n % 2], LLAMA, 1 + 9 * n, 8, seed=n), range(6)))
            return server.metric("clinfer_batch_size_sum") > server.metric("clinfer_batch_size_count") + 5

        wait_until(has_joined, 120)
        assert "Traceback" not in server.log, server.log


def test_a_full_device_refuses_new_sequences_and_spoils_none():
    with Runtime(max_device_bytes=3 << 20) as runtime:
        net, oracle, others = runtime.load_network(LLAMA, state="auto"), Oracle(LLAMA), []
        check_step(first := net.sequence(), oracle, [[1, 2, 3]])

        def fill():
            for _ in range(100):
                others.append(net.sequence())
                others[-1].run({"input_ids": [[4] * 100]})

        with pytest.raises(clinfer.ResourceExhaustedError, match="device memory"):
            fill()
        for other in others[:5]:
            other.close()
        check_step(first, oracle, [[5]])


def test_the_switch(monkeypatch):
    monkeypatch.setenv("CLINFER_DISABLE", "in_place_caches")
    with Runtime() as runtime:
        info = runtime.validate_network(LLAMA, state="auto")
    assert (len(info.state), info.state_in_place) == (4, ())
