"""What the translations of recurrent layers share. Each is a matmul of all its inputs, then a Scan."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from clinfer.tensor_info import Quantization, TensorInfo
from clinfer_server.formats.tflite.builder import Builder, Quantized, Value
from clinfer_server.formats.tflite.call import ONE_STEP, TfliteCall

_Step: TypeAlias = Callable[[TfliteCall, Value, Sequence[Value]], list[Value]]
"""From a step's projected input and the states, to the next states. The first is also the output."""


def scan(
    call: TfliteCall, projected: Value, states: Sequence[int], step: _Step, backwards: bool
) -> tuple[Value, list[Value]]:
    """Each step's output, and the last states. `states` are the inputs that hold the first."""
    if call.operator.code in ONE_STEP:
        last = step(call, projected, [call[index] for index in states])
        return last[0], last
    b, is_time_major = call.b, call.options["TimeMajor"]
    batch = call.sizes(0)[1 if is_time_major else 0]
    first = [b.op("Expand", call[index], b.vector([batch, call.sizes(index)[1]])) for index in states]

    def body(inner: Builder, inputs: list[Value]) -> list[Value]:
        results = step(replace(call, b=inner), inputs[-1], inputs[:-1])
        return [*results, results[0]]

    infos = [TensorInfo(f"{b.prefix}/state", np.dtype(np.float32), (None, None))] * (len(states) + 1)
    *last, outputs = b.multi_op(
        "Scan",
        *first,
        projected if is_time_major else b.transpose(projected, (1, 0, 2)),
        outputs=len(infos),
        body=b.nested(infos, infos, body),
        num_scan_inputs=1,
        scan_input_directions=[int(backwards)],
        scan_output_directions=[int(backwards)],
    )
    return outputs if is_time_major else b.transpose(outputs, (1, 0, 2)), last


def matrix(call: TfliteCall, indices: Sequence[int]) -> str:
    """These weights side by side, as a matmul's right operand. 8-bit ones stay 8-bit."""
    parts = [call.b.transpose(call.weights(index), (1, 0)) for index in indices]
    quantized = [each for each in parts if isinstance(each, Quantized) and each.quantization.axis != 0]
    stored = [each.stored for each in quantized if isinstance(each.stored, np.ndarray)]
    if len(stored) < len(parts):
        return call.b.name(call.b.op("Concat", *parts, axis=1))
    scale, zero_point = (
        tuple(
            number
            for each, columns in zip(quantized, stored, strict=True)
            for number in np.broadcast_to(getattr(each.quantization, field), columns.shape[1]).tolist()
        )
        for field in ("scale", "zero_point")
    )
    return call.b.name(Quantized(np.hstack(stored), stored[0].dtype, Quantization(scale, zero_point, 1)))


def by_gate(b: Builder, sums: Value, gates: Sequence[int]) -> dict[int, Value]:
    parts = b.multi_op("Split", sums, outputs=len(gates), axis=1, num_outputs=len(gates))
    return dict(zip(gates, parts, strict=True))
