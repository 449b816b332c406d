"""The expansions of ONNX Runtime's attention operators, against its own CPU kernels where it has them."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clinfer_server.graph.onnx_proto import to_model
from tests.opencl.harness import assert_close, noise, reference
from tests.passes.attention_models import HEAD, caches, grouped_feeds, grouped_model, one_node
from tests.passes.fused_models import check_expansion, expanded, is_standard
from tests.passes.padded_runs import PaddedBatch

SOME = settings(max_examples=40)
SIZES, OPSETS, FLAGS = st.integers(1, 4), st.sampled_from([11, 13, 18, 23]), st.integers(0, 1)
SCORING = st.fixed_dictionaries(
    {"unidirectional": FLAGS},
    optional={"scale": st.just(0.7), "mask_filter_value": st.sampled_from([-2.0, -3.4028235e38])},
)


def draw_mask(draw, feeds, batch, length, total, forms):
    """Adds a mask in one of the forms to the feeds, and returns how it is declared."""
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    ends = rng.integers(1, total + 1, batch)
    masks = {
        "b": ends,
        "twice_b": np.r_[ends, rng.integers(0, ends)],
        "longer": np.r_[ends, np.ones(2 * batch + 2)],
        "b t": rng.integers(0, 2, (batch, total)) | (np.arange(total) == 0),
        "b s t": rng.integers(0, 2, (batch, length, total)) | (np.arange(total) == 0),
    }
    if form := draw(st.sampled_from([None, *forms])):
        feeds["mask"] = masks[form].astype(np.int32)
    return form and f"mask: {form}"


@SOME
@given(st.data(), SIZES, SIZES, st.sampled_from([None, 0, 3]), OPSETS, SCORING)
def test_attention(data, batch, length, past, opset, attributes):
    total, sizes = length + (past or 0), [2 * HEAD] * 3
    if past is None and data.draw(FLAGS):
        attributes["qkv_hidden_sizes"] = sizes = [2 * HEAD, 2 * HEAD, 6]
    feeds = {
        "x": noise(batch, length, 5),
        "past": noise(2, batch, 2, past or 0, HEAD),
        "bias": noise(data.draw(st.sampled_from([1, batch])), 2, length, total),
    }
    inputs = [
        *("x: b s .", noise(5, sum(sizes)) / 2, noise(sum(sizes))),
        draw_mask(data.draw, feeds, batch, length, total, ["b", "twice_b", "longer", "b t", "b s t"]),
        None if past is None else "past: . b . p .",
        "bias: . . s t" if past is None and data.draw(FLAGS) else None,
    ]
    outputs = 1 + (past is not None)
    check_expansion(one_node("Attention", inputs, feeds, outputs, opset, num_heads=2, **attributes), feeds)


@SOME
@given(st.data(), SIZES, SIZES, FLAGS, FLAGS, st.sampled_from([np.uint8, np.int8]), SCORING)
def test_quantised_attention(data, batch, length, has_past, by_column, weight_type, attributes):
    rng, columns = np.random.default_rng(0), (6 * HEAD,) if by_column else ()
    feeds = {"x": rng.integers(0, 128, (batch, length, 5), np.uint8), "past": noise(2, batch, 2, 3, HEAD)}
    inputs = [
        *("x: b s .", rng.integers(0, 100, (5, 6 * HEAD), weight_type), noise(6 * HEAD), np.float32(0.02)),
        rng.uniform(0.005, 0.01, columns).astype(np.float32),
        draw_mask(data.draw, feeds, batch, length, length + 3 * has_past, ["b", "b t"]),
        *(np.uint8(60), rng.integers(40, 60, columns, weight_type), "past: . b . p ." if has_past else None),
    ]
    check_expansion(one_node("QAttention", inputs, feeds, 1 + has_past, num_heads=2, **attributes), feeds)


@SOME
@given(st.data(), SIZES, SIZES, st.sampled_from(["self", "cross", "cached", "past"]), OPSETS, SCORING)
def test_multi_head_attention(data, batch, length, form, opset, attributes):
    keys = data.draw(SIZES) if form in ("cross", "cached") else length
    total, value_head = keys + 3 * (form == "past"), 3 if form == "cross" else HEAD
    feeds = {"q": noise(batch, length, 2 * HEAD), "bias": noise(1, 2, length, total)}
    for seed, (name, head) in enumerate({"k": HEAD, "v": value_head}.items(), 1):
        feeds[name] = noise(
            *((batch, 2, keys, head) if form == "cached" else (batch, keys, 2 * head)), seed=seed
        )
        feeds[f"past_{name}"] = noise(batch, 2, 3, head, seed=seed)
    sizes = {"cached": "b . l .", "cross": "b l ."}.get(form, "b s .")
    inputs = [
        *("q: b s .", f"k: {sizes}", f"v: {sizes}"),
        noise(4 * HEAD + 2 * value_head) if data.draw(FLAGS) else None,
        draw_mask(data.draw, feeds, batch, length, total, ["b", "longer", "b t", "b s t"]),
        "bias: . . s t" if data.draw(FLAGS) else None,
        *(["past_k: b . p .", "past_v: b . p ."] if form == "past" else []),
    ]
    outputs = 1 if form == "cross" else 3
    model = one_node("MultiHeadAttention", inputs, feeds, outputs, opset, num_heads=2, **attributes)
    check_expansion(model, feeds)


@pytest.mark.parametrize("inputs", [["qkv: b s . . .", None, None], ["q: b s .", "kv: b s . . .", None]])
def test_packed_multi_head_attention_is_as_the_separate_form(inputs):
    qkv, bias = noise(2, 5, 2, 3, HEAD), noise(6 * HEAD)
    feeds = {name: qkv[:, :, :, i].reshape(2, 5, -1) for i, name in enumerate("qkv")}
    feeds |= {"qkv": qkv, "kv": qkv[:, :, :, 1:].copy()}
    separate, packed = (
        one_node("MultiHeadAttention", [*each, bias], feeds, num_heads=2)
        for each in (["q: b s .", "k: b s .", "v: b s ."], inputs)
    )
    check_expansion(packed, feeds, reference(separate)(feeds))


@SOME
@given(SIZES, SIZES, st.sampled_from([3, 4]), st.sampled_from([0, 4]), FLAGS, FLAGS, OPSETS)
def test_rotary_embedding(batch, length, rank, width, interleaved, has_offset, opset):
    feeds = {
        "x": noise(batch, length, 3 * HEAD) if rank == 3 else noise(batch, 3, length, HEAD),
        "at": np.array([7]) if has_offset else np.random.default_rng(0).integers(0, 96, (batch, length)),
    }
    inputs = ["x: b s ." if rank == 3 else "x: b . s .", "at: ." if has_offset else "at: b s"]
    attributes = {"interleaved": interleaved, "rotary_embedding_dim": width, "num_heads": 3 if width else 0}
    model = one_node(
        "RotaryEmbedding", [*inputs, *caches((width or HEAD) // 2)], feeds, 1, opset, **attributes
    )
    check_expansion(model, feeds)


@pytest.mark.parametrize("width", [4, HEAD])
def test_rotary_attention_turns_by_the_usual_angles(width):
    """ONNX Runtime has no CPU kernel for it, so the reference is put together from two that it has."""
    feeds = {"x": noise(2, 3, 5), "past": noise(2, 2, 2, 4, HEAD)}
    weights, angles = noise(5, 6 * HEAD), np.outer(np.arange(7), 1e4 ** (-np.arange(0, width, 2) / width))
    tables = [function(angles).astype(np.float32) for function in (np.cos, np.sin)]
    q, k, v = np.split(feeds["x"] @ weights, 3, axis=2)
    inputs = ["x: b s .", np.array([4]), *tables]
    turn = reference(one_node("RotaryEmbedding", inputs, {"x": q}, num_heads=2, rotary_embedding_dim=width))
    inputs = [turn({"x": q})["y"], turn({"x": k})["y"], v, None, None, None, *feeds["past"]]
    y, *present = reference(one_node("MultiHeadAttention", inputs, {}, 3, num_heads=2))({}).values()
    inputs = ["x: b s .", weights, None, None, "past: . b . p ."]
    model = one_node("Attention", inputs, feeds, 2, num_heads=2, do_rotary=1, rotary_embedding_dim=width)
    check_expansion(model, feeds, {"y": y, "present": np.stack(present)})


@st.composite
def grouped_requests(draw):
    """The rows' lengths, the count of new tokens, and the room in the past."""
    kind, spare = draw(st.sampled_from(["prompt", "step", "chunk"])), draw(st.sampled_from([0, 7]))
    lengths = draw(st.lists(st.integers(2, 9), min_size=1, max_size=1 if kind == "chunk" else 3))
    new = {"prompt": max(lengths), "step": 1, "chunk": 2}[kind]
    return lengths, new, max(lengths) - new + spare * new


@settings(max_examples=80)
@given(
    grouped_requests(),
    st.sampled_from([(2, 2), (6, 2), (3, 1)]),
    st.fixed_dictionaries(
        {"is_packed": st.booleans(), "pairs": st.sampled_from([0, 8, 16]), "opset": OPSETS},
        optional={
            "options": st.sets(st.sampled_from(["positions", "bias", "sink"])),
            "scale": st.just(0.3),
            "softcap": st.just(1.5),
            "rotary_interleaved": st.just(1),
            "smooth_softmax": st.just(1),
            "local_window_size": SIZES,
        },
    ),
)
def test_group_query_attention(request, heads, form):
    lengths, new, _ = request
    if "local_window_size" in form and min(lengths) < new:
        del form["local_window_size"]  # What padding sees through a window is not defined.
    feeds = grouped_feeds(*request, heads=heads, head=32)
    check_expansion(grouped_model(feeds, **form), feeds)


@settings(max_examples=15)
@given(SIZES, st.integers(0, 3), st.lists(st.integers(1, 9), min_size=3, max_size=5))
def test_a_sliding_cache_through_a_generation(window, slack, chunks):
    """Each side is fed its own cache, since what lies beyond the entries in use is not defined."""
    capacity, tokens = window + slack, 0
    model = grouped_model(grouped_feeds([1], 1, capacity), local_window_size=window, sliding_window_cache=1)
    graph = expanded(model)
    assert is_standard(graph)
    runs, states = (reference(to_model(graph).SerializeToString()), reference(model)), [{}, {}]
    for chunk in chunks:
        tokens += chunk
        feeds = grouped_feeds([tokens], chunk, capacity)
        results = [run(feeds | state) for run, state in zip(runs, states, strict=True)]
        states = [{"past_key": each["present"], "past_value": each["present_value"]} for each in results]
        used = min(tokens, window + (tokens - window) % (slack + 1))
        assert_close(*({n: x if n == "y" else x[:, :, :used] for n, x in each.items()} for each in results))


def test_group_query_attention_that_is_not_causal():
    feeds = grouped_feeds([7], 3, 4)
    check_expansion(grouped_model(feeds, causal=0), feeds)


def test_group_query_attention_normalises_before_it_turns():
    feeds, normalised = grouped_feeds([7], 3, 4), {}
    for seed, name in enumerate("qk"):
        x = feeds[name].reshape(1, 3, -1, 16)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + np.float32(0.1)) * noise(16, seed=seed)
        normalised[name] = x.reshape(1, 3, -1)
    expected = reference(grouped_model(feeds, is_packed=False))(feeds | normalised)
    check_expansion(grouped_model(feeds, options=["norms"], qk_norm_epsilon=0.1), feeds, expected)


@pytest.mark.parametrize("is_bidirectional", [0, 1])
def test_relative_position_bias_is_that_of_t5(is_bidirectional):
    table, feeds = noise(3, 16), {"queries": np.array(40), "keys": np.array(45)}
    count, expected = 16 >> is_bidirectional, np.empty((1, 3, 40, 45), np.float32)
    for query, key in np.ndindex(40, 45):
        distance, exact = abs(query - key) if is_bidirectional else max(query - key, 0), count // 2
        if distance >= exact:
            distance = min(exact + int(np.log(distance / exact) / np.log(30 / exact) * exact), count - 1)
        expected[0, :, query, key] = table[:, distance + count * (is_bidirectional and key > query)]
    inputs = [table.reshape(16, 3), "queries:", "keys:"]
    model = one_node(
        "RelativePositionBias", inputs, feeds, max_distance=30, is_bidirectional=is_bidirectional
    )
    check_expansion(model, feeds, {"y": expected})


@pytest.mark.parametrize(
    "attributes", [{"qk_output": 1}, {"sliding_window_cache": 1}, {"local_window_size": 2, "causal": 0}]
)
def test_a_form_with_no_expansion_stays(attributes):
    assert not is_standard(expanded(grouped_model(grouped_feeds([3], 1, 2), **attributes)))


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("unidirectional", [0, 1])
def test_requests_of_different_lengths_are_batched(opset, unidirectional):
    requests = [
        {"x": noise(1, n, 5), "mask": np.array([end], np.int32)} for n, end in [(3, 3), (7, 5), (4, 0)]
    ]
    inputs = ["x: b s .", noise(5, 6 * HEAD), noise(6 * HEAD), "mask: b"]
    model = one_node("Attention", inputs, requests[0], 1, opset, num_heads=2, unidirectional=unidirectional)
    batch = PaddedBatch(expanded(model), requests)
    results = batch.split(reference(to_model(batch.graph).SerializeToString())(batch.inputs))
    for result, request in zip(results, requests, strict=True):
        assert_close(result, reference(model)(request), 1e-3)
