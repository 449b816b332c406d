"""Models of one of ONNX Runtime's attention operators, with open lengths and fixed widths."""

import numpy as np
from onnx import helper, numpy_helper

from tests.opencl.harness import noise

HEAD = 8


def one_node(op, inputs, feeds, outputs=1, opset=17, **attributes):
    """An input is None, a constant, or "name: sizes", where "." is the size that it has in `feeds`."""
    names, declared, constants = [], [], []
    for position, each in enumerate(inputs):
        if isinstance(each, str):
            name, sizes = each.split(":")
            pairs = zip(sizes.split(), feeds[name].shape, strict=True)
            kind = helper.np_dtype_to_tensor_dtype(feeds[name].dtype)
            declared.append(
                helper.make_tensor_value_info(name, kind, [n if s == "." else s for s, n in pairs])
            )
        elif name := "" if each is None else f"constant{position}":
            constants.append(numpy_helper.from_array(np.asarray(each), name))
        names.append(name)
    results = ["y", "present", "present_value"][:outputs]
    node = helper.make_node(op, names, results, "attention", domain="com.microsoft", **attributes)
    graph = helper.make_graph(
        [node], "g", declared, list(map(helper.make_empty_tensor_value_info, results)), constants
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def caches(pairs, dtype=np.float32):
    angles = noise(96, pairs) * 3
    return np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)


def grouped_feeds(lengths, new, room, *, heads=(4, 2), head=16, dtype=np.float32):
    """`lengths` counts the new tokens too. The past has `room`, and holds NaN where it is unused."""
    batch, (q, kv) = len(lengths), heads
    feeds = {
        name: noise(batch, new, n * head, seed=ord(name)) for name, n in zip("qkv", (q, kv, kv), strict=True)
    }
    feeds["qkv"] = np.concatenate(list(feeds.values()), axis=2)
    is_used = np.arange(room)[:, None] < np.reshape(lengths, (-1, 1, 1, 1)) - new
    for seed, name in enumerate(("past_key", "past_value")):
        feeds[name] = np.where(is_used, noise(batch, kv, room, head, seed=seed), np.float32(np.nan))
    total = max(*lengths, new)
    feeds["bias"] = noise(batch, q, new, total)
    return {name: x.astype(dtype) for name, x in feeds.items()} | {
        "seqlens_k": np.array(lengths, np.int32) - 1,
        "total": np.array(total, np.int32),
        "positions": np.random.default_rng(0).integers(0, 50, (batch, new)),
    }


def grouped_model(feeds, *, is_packed=True, pairs=8, options=(), opset=17, **attributes):
    """GroupQueryAttention. `options` names its optional inputs: positions, bias, sink and norms."""
    _, kv_heads, _, head = feeds["past_key"].shape
    heads, dtype = feeds["q"].shape[2] // head, feeds["q"].dtype
    inputs = [
        *(["qkv: b s .", None, None] if is_packed else ["q: b s .", "k: b s .", "v: b s ."]),
        *("past_key: b . p h", "past_value: b . p h", "seqlens_k: b", "total:"),
        *(caches(pairs, dtype) if pairs else [None, None]),
        "positions: b s" if "positions" in options else None,
        "bias: b . s t" if "bias" in options else None,
        noise(heads).astype(dtype) if "sink" in options else None,
        *([None, None, noise(head), noise(head, seed=1)] if "norms" in options else []),
    ]
    attributes |= {"num_heads": heads, "kv_num_heads": kv_heads, "do_rotary": int(pairs > 0)}
    return one_node("GroupQueryAttention", inputs, feeds, 3, opset, **attributes)
