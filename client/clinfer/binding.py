"""A network's inputs and outputs in shared memory: the quickest way to run it again and again."""

import weakref
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import Self, cast

import numpy as np

from clinfer.aliases import AliasedArrays, aliases_of, by_name
from clinfer.client_state import ClientState
from clinfer.descriptions import Import, NetworkInfo, Shape
from clinfer.errors import InvalidArgumentError
from clinfer.runtime_api import Outputs, Pending
from clinfer.shapes import narrowed
from clinfer.shared_memory import allocate
from clinfer.tensor_info import Array, TensorInfo, shape_text


class Binding:
    """Write to `inputs`, run, and read `outputs`. Leave both alone while a run is in flight.

    An output of strings has no shared memory: each run gives `outputs` a new array. Nor has one whose shape
    depends on the data, unless `shapes` names it.
    """

    def __init__(self, state: ClientState, network: NetworkInfo, shapes: Mapping[str, Shape]) -> None:
        if strings := [tensor.name for tensor in network.inputs if tensor.dtype.hasobject]:
            raise InvalidArgumentError(
                f"input {strings[0]!r} holds strings, and shared memory holds numbers; use run(), not bind()"
            )
        state.clear_abandoned()
        api = state.api
        shapes, promised = _inputs_and_outputs(shapes, network)
        shapes = {t.name: _shape(narrowed(t, network.inputs, shapes), shapes) for t in network.inputs} | dict(
            shapes
        )
        all_outputs = [_with_shape(t, promised.get(t.name)) for t in api.output_infos(network.name, shapes)]
        exact_outputs = [tensor for tensor in all_outputs if tensor.is_fixed and not tensor.dtype.hasobject]
        layouts = [(shapes[tensor.name], tensor.dtype) for tensor in network.inputs]
        layouts += [(cast(Shape, tensor.shape), tensor.dtype) for tensor in exact_outputs]
        memory = iter(allocate(layouts))
        inputs = {tensor.name: next(memory) for tensor in network.inputs}
        outputs = {tensor.name: next(memory) for tensor in exact_outputs}
        for shared in (*inputs.values(), *outputs.values()):
            shared.array.fill(0)  # a page is only made when it is first touched

        self._ids: list[str] = []
        self._abandon = weakref.finalize(self, state.abandoned.append, self._ids)
        self.input_imports = api.import_tensors(network.name, "input", inputs)
        self._ids += _ids(self.input_imports).values()
        self.output_imports = api.import_tensors(network.name, "output", outputs)
        self._ids += _ids(self.output_imports).values()

        self.inputs = _Views(
            {name: tensor.array for name, tensor in inputs.items()}, aliases_of(network.inputs)
        )
        self.outputs = _Views(
            {t.name: outputs[t.name].array if t.name in outputs else _empty(t) for t in all_outputs},
            aliases_of(network.outputs),
        )
        self._state = state
        request = network.name, _ids(self.input_imports), _ids(self.output_imports)
        self._call = api.prepare(*request)
        api.warm_up(*request)

    def run(self, *, timeout: float | None = None) -> Outputs:
        """Run once, and return `outputs`."""
        if inline := self._call(timeout, None):
            self.outputs.update(inline)
        return self.outputs

    def submit(self, *, timeout: float | None = None) -> Future[Outputs]:
        """Start a run. The future's result is `outputs`."""

        def call(timeout: float | None, future: Pending | None) -> Outputs:
            if (inline := self._call(timeout, future)) and future and future.commit():
                self.outputs.update(inline)
            return self.outputs

        return self._state.submit(call, timeout)

    def close(self) -> None:
        """Clear the imports, and wait for any run that is still writing them. The arrays stay readable."""
        self._state.clear(self._ids)
        self._abandon.detach()
        self._state.clear_abandoned()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Views(AliasedArrays):
    """Replacing a view would leave the shared memory as it was, and the next run would use stale data."""

    def __setitem__(self, name: str, value: object) -> None:
        if value is not self.get(
            self.aliases.get(name, name)
        ):  # `views[name] += 1` stores the same array back
            raise InvalidArgumentError(
                f"a binding's arrays are written in place: use [{name!r}][...] = value"
            )


def _inputs_and_outputs(
    shapes: Mapping[str, Shape], network: NetworkInfo
) -> tuple[Mapping[str, Shape], Mapping[str, Shape]]:
    """An unknown name counts as an input's, so that the server refuses it."""
    aliases = aliases_of(network.outputs)
    keys = {*aliases, *(t.name for t in network.outputs)} - {t.name for t in network.inputs}
    outputs = {key: shape for key, shape in shapes.items() if key in keys}
    return {key: shape for key, shape in shapes.items() if key not in keys}, by_name(outputs, aliases)


def _with_shape(output: TensorInfo, shape: Shape | None) -> TensorInfo:
    if shape is not None and output.is_fixed and output.shape != shape:
        raise InvalidArgumentError(
            f"for these inputs, output {output.name!r} has the shape {shape_text(output.shape)}, "
            f"got {shape_text(shape)}"
        )
    return output if shape is None else replace(output, shape=shape)


def _empty(tensor: TensorInfo) -> Array:
    return np.empty([size if isinstance(size, int) else 0 for size in tensor.shape or [None]], tensor.dtype)


def _ids(imports: Mapping[str, Import]) -> dict[str, str]:
    return {name: imported.id for name, imported in imports.items()}


def _shape(tensor: TensorInfo, given: Mapping[str, Shape]) -> Shape:
    if not tensor.is_fixed:
        raise InvalidArgumentError(
            f"input {tensor.name!r} has the open shape {shape_text(tensor.shape)}, "
            f"so bind() needs its sizes; it got shapes for {list(given)}"
        )
    return cast(Shape, tensor.shape)
