"""The client's interface over an engine in the same process."""

import math
import os
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np

from clinfer.client import Client
from clinfer.descriptions import Direction, Import, NetworkInfo, NetworkOptions, Shape
from clinfer.dma_buf import DmaBuf
from clinfer.errors import InvalidArgumentError, UnavailableError, UnsupportedError
from clinfer.profile import Profile
from clinfer.retention import Retention
from clinfer.runtime_api import Operand, Outputs, Pending, PreparedCall, Progress, deliver
from clinfer.shared_memory import SharedTensor
from clinfer.tensor_info import Array, TensorInfo
from clinfer_server.runtime.engine import Engine
from clinfer_server.runtime.memory.views import RegionSlice, slice_in_descriptor, slice_over
from clinfer_server.runtime.profiling.counters import Statistics
from clinfer_server.runtime.settings import Settings


class Runtime(Client):
    """What `clinfer.connect` returns, with no server. The keywords are the fields of `Settings`.

    Besides shared tensors, it imports any C-contiguous NumPy array.
    """

    def __init__(self, **settings: Any) -> None:
        self._engine = Engine(Settings(**settings))
        super().__init__(_EngineApi(self._engine))

    def statistics(self) -> Statistics:
        """The counts that a server would give to Prometheus."""
        return self._engine.statistics()


class _EngineApi:
    def __init__(self, engine: Engine) -> None:
        self._open_engine = engine
        self._process: int | None = os.getpid()

    @property
    def _engine(self) -> Engine:
        self.check_usable()
        return self._open_engine

    def load(
        self, name: str, model: Path | bytes, options: NetworkOptions, progress: Progress | None
    ) -> NetworkInfo:
        return self._engine.load(name, model, options, partial(progress, "compile") if progress else None)

    def validate(self, name: str, model: Path | bytes, options: NetworkOptions) -> NetworkInfo:
        return self._engine.validate(name, model, options)

    def reload(self, network: str) -> NetworkInfo:
        raise UnsupportedError("only a server has paths to reload from; call load_network again")

    def unload(self, network: str) -> None:
        self._engine.unload(network)

    def networks(self) -> Sequence[NetworkInfo]:
        return self._engine.networks()

    def load_failures(self) -> Mapping[str, str]:
        return self._engine.load_failures

    def describe(self, network: str) -> NetworkInfo:
        return self._engine.describe(network)

    def output_infos(self, network: str, shapes: Mapping[str, Shape]) -> Sequence[TensorInfo]:
        return self._engine.output_infos(network, shapes)

    def import_tensors(
        self, network: str, direction: Direction, tensors: Mapping[str, SharedTensor | Array]
    ) -> dict[str, Import]:
        slices = {name: _region_slice(tensor) for name, tensor in tensors.items()}
        return self._engine.import_tensors(network, direction, slices)

    def clear_imported(self, ids: Sequence[str], *, wait: bool = True) -> None:
        self._engine.clear_imported(ids, wait=wait)

    def prepare(
        self,
        network: str,
        inputs: Mapping[str, Operand],
        outputs: Mapping[str, Operand],
        retention: Retention | None = None,
    ) -> PreparedCall:
        operands = {
            name: _region_slice(v) if isinstance(v, SharedTensor) else v for name, v in inputs.items()
        }
        filled = {name: v for name, v in outputs.items() if isinstance(v, np.ndarray)}
        targets = {
            k: v if isinstance(v, str) else _region_slice(v) for k, v in outputs.items() if k not in filled
        }
        key = _key(network, inputs, outputs)

        def call(timeout: float | None, future: Pending | None) -> Outputs:
            deadline = math.inf if timeout is None else monotonic() + timeout
            cancelled = future.cancelled if future else None
            results = self._engine.enqueue(
                network, operands, targets, deadline, cancelled, key, None, retention
            )
            for name in targets:
                del results[name]
            if filled:
                deliver(results, filled, future)
            return results

        return call

    def session(self, *, wait: bool = True) -> str:
        return self._engine.open_session(self)

    def read_tensor(self, tensor_id: str) -> Array:
        return self._engine.read_tensor(tensor_id)

    def release(self, ids: Sequence[str]) -> None:
        self._engine.release_ids(ids)

    def warm_up(self, network: str, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> None:
        self._engine.warm_up(network, inputs, outputs, _key(network, inputs, outputs))

    def set_profiling(self, network: str, enabled: bool) -> None:
        self._engine.set_profiling(network, enabled)

    def profile(self, network: str) -> Profile:
        return self._engine.profile(network)

    def check_usable(self) -> None:
        if self._process is None:
            raise UnavailableError("the runtime is closed")
        if self._process != os.getpid():
            raise UnavailableError("a runtime cannot be used after a fork; start processes with 'spawn'")

    def close(self) -> None:
        if self._process == os.getpid():
            self._open_engine.release(self)
            self._open_engine.close()
        self._process = None


def _key(network: str, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> Hashable:
    is_imported = all(isinstance(operand, str) for operand in (*inputs.values(), *outputs.values()))
    return (network, tuple(inputs.items()), tuple(outputs.items())) if is_imported else None


def _region_slice(tensor: object) -> RegionSlice:
    if isinstance(tensor, SharedTensor) and isinstance(tensor.memory, DmaBuf):
        return slice_in_descriptor(
            tensor.memory.fileno(), tensor.offset, tensor.array.dtype, tensor.array.shape
        )
    array = tensor.array if isinstance(tensor, SharedTensor) else tensor
    if not isinstance(array, np.ndarray):
        raise InvalidArgumentError(f"expected a shared tensor or an array, got {type(tensor).__name__}")
    return slice_over(array)
