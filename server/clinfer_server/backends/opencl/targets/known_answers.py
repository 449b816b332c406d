"""Known-answer tests: small networks that use a target's private behaviour, and that NumPy can also run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clinfer.tensor_info import Array, TensorInfo
from clinfer_server.backends.opencl.targets.base import DeviceTarget
from clinfer_server.graph import Graph, Node

_OPSET = 17
_IN_NUMPY: Mapping[str, Callable[..., Array]] = {
    "MatMul": np.matmul,
    "MatMulInteger": np.matmul,
    "Mul": np.multiply,
    "Relu": lambda x: np.maximum(x, 0),
    "Softmax": lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True),
}


class KnownAnswerLayer(NamedTuple):
    """An ONNX operator on the result of the layer before."""

    op: str
    weights: tuple[Array, ...] = ()


@dataclass(frozen=True)
class KnownAnswerTest:
    name: str
    target: DeviceTarget
    x: Array
    layers: Sequence[KnownAnswerLayer]
    tolerance: float
    """As a part of the largest result."""
    generator: DeviceTarget | None = None
    """What writes the kernels, if not `target` with its own choices."""

    # The test fails unless it takes the path that it is meant for.
    instructions: Sequence[str] = ()
    """Text that the kernels' source has."""
    least_local_bytes: int = 0
    is_persistent: bool = False
    """Whether several kernels share a launch."""
    is_inline: bool = False
    """Whether it runs on the inline device, if there is one."""

    @property
    def graph(self) -> Graph:
        nodes = []
        constants: dict[str, Array] = {}
        for i, (op, weights) in enumerate(self.layers):
            named = {f"w{i}_{k}": array for k, array in enumerate(weights)}
            nodes.append(Node(f"layer{i}", op, (f"x{i}", *named), (f"x{i + 1}",)))
            constants |= named
        tensors = {"x0": TensorInfo("x0", self.x.dtype, self.x.shape)}
        return Graph(tuple(nodes), ("x0",), nodes[-1].outputs, constants, tensors, {"": _OPSET})

    def answer(self, x: Array) -> Array:
        x = x.astype(np.float64)
        for op, weights in self.layers:
            x = _IN_NUMPY[op](x, *weights)
        return x


def noise(*shape: int) -> Array:
    """Seeded, and uniform from -1 to 1."""
    return np.random.default_rng(shape).random(shape, np.float32) * 2 - 1


def portable_tests(target: DeviceTarget) -> list[KnownAnswerTest]:
    """Plain OpenCL C has nothing private, so this only tries the direct calls of `device.driver`."""
    return [
        KnownAnswerTest("one kernel", target, noise(3, 40), [KnownAnswerLayer("Mul", (noise(40),))], 1e-6)
    ]
