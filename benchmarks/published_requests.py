"""What a user would send to a published model: single requests, or a prompt and then steps with a cache."""

import numpy as np
from onnx import helper

from benchmarks.inputs import example_values
from clinfer import TensorInfo

_PAST, _PRESENT = "past_key_values", "present"


def is_decoder(model):
    return any(each.name.startswith(_PAST) for each in model.graph.input)


def _inputs(model):
    """Name -> the type, and the shape with a name for each open size."""
    weights = {each.name for each in model.graph.initializer}
    return {
        each.name: (
            helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type),
            [size.dim_value or size.dim_param for size in each.type.tensor_type.shape.dim],
        )
        for each in model.graph.input
        if each.name not in weights
    }


def single_request(model, tokens, side):
    """One row. An open size is `tokens` in a text, and `side` in an image."""
    random, request = np.random.default_rng(0), {}
    for name, (dtype, sizes) in _inputs(model).items():
        size = tokens if len(sizes) == 2 else side
        shape = [each if isinstance(each, int) else size if axis else 1 for axis, each in enumerate(sizes)]
        info = TensorInfo(name, dtype, None)
        request[name] = example_values(info, shape, {"attention_mask": 1, "token_type_ids": 0}, random)
    return request


def generation(model, run, prompt, steps, sizes):
    """A prompt with an empty cache, and `steps` greedy steps, each with the cache that `run` gave."""
    inputs, random = _inputs(model), np.random.default_rng(0)

    def shape(name):
        _, *rest = inputs[name][1]
        return [1, *(each if isinstance(each, int) else sizes.get(each, 0) for each in rest)]

    state = {name: np.zeros(shape(name), inputs[name][0]) for name in inputs if name.startswith(_PAST)}
    if (name := "encoder_hidden_states") in inputs:
        state[name] = random.standard_normal(shape(name)).astype(inputs[name][0])
    tokens, past, requests = random.integers(0, 1000, (1, prompt)), 0, []
    for _ in range(1 + steps):
        total = past + tokens.shape[1]
        request = state | {
            "input_ids": tokens,
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(past, total)[None],
            "use_cache_branch": np.array([past > 0]),
        }
        requests.append({name: request[name] for name in inputs})
        outputs = run(requests[-1])
        # A merged decoder gives the encoder's keys and values only once, and empty tensors after that.
        state |= {n.replace(_PRESENT, _PAST): x for n, x in outputs.items() if _PRESENT in n and x.size}
        tokens, past = outputs["logits"][:, -1:].argmax(-1), total
    return requests
