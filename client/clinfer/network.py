"""A loaded network."""

import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from clinfer import sequence
from clinfer.aliases import AliasedArrays, aliases_of, by_name
from clinfer.binding import Binding
from clinfer.client_state import ClientState
from clinfer.descriptions import Import, NetworkInfo
from clinfer.device_tensor import DeviceTensor, DeviceTensorBase
from clinfer.errors import InvalidArgumentError
from clinfer.profile import Profile
from clinfer.retention import KeptTensor, Retention, Step
from clinfer.runtime_api import Operand, Pending, PreparedCall
from clinfer.shared_memory import SharedTensor, as_shared_tensor
from clinfer.strings import as_strings
from clinfer.tensor_info import Array, TensorInfo

Inputs: TypeAlias = Mapping[str, ArrayLike | SharedTensor | Import | DeviceTensorBase]
Destinations: TypeAlias = Mapping[str, Array | SharedTensor | Import]

_BY_ID = (Import, DeviceTensorBase)


class Described:
    """What a network says about itself."""

    def __init__(self, info: NetworkInfo) -> None:
        self.info = info
        self.name = info.name
        self.inputs = list(info.inputs)
        self.outputs = list(info.outputs)
        self.placement = list(info.placement)
        self._input_aliases = aliases_of((*info.inputs, *info.bare_inputs))
        self._output_aliases = aliases_of((*info.outputs, *info.bare_outputs))

    def __repr__(self) -> str:
        return f"<clinfer network {self.name!r}>"

    def _check_has_state(self) -> None:
        if self.info.state is None:
            raise InvalidArgumentError(
                f"network {self.name!r} has no state; load it with state='auto', or state={{input: output}}"
            )


class Network(Described):
    """Made by `Client.load_network` and `Client.network`. Threads can share it."""

    def __init__(self, state: ClientState, info: NetworkInfo) -> None:
        super().__init__(info)
        self._state = state
        self._api = state.api
        self._input_types = {tensor.name: tensor.dtype for tensor in (*info.inputs, *info.bare_inputs)}
        self._string_inputs = {tensor.name for tensor in info.inputs if tensor.dtype.hasobject}
        if info.bare_inputs:
            self._string_inputs.add("text_pair")

    @property
    def bare(self) -> "Network":
        """The model with its own inputs and outputs, if this network takes text or images."""
        info = self.info
        if not info.bare_inputs:
            return self
        own = replace(info, inputs=info.bare_inputs, outputs=info.bare_outputs)
        return Network(self._state, replace(own, bare_inputs=(), bare_outputs=()))

    def run(
        self,
        inputs: Inputs,
        outputs: Destinations | None = None,
        *,
        keep: Collection[str] = (),
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """Run once. Outputs named in `outputs` are written there, and the others are returned.

        Those named in `keep` stay on the device, and are returned as `DeviceTensor`s.
        """
        call = self._prepare(inputs, outputs, self._retention(keep) if keep else None)
        return self._results(call(timeout, None), keep)

    def submit(
        self,
        inputs: Inputs,
        outputs: Destinations | None = None,
        *,
        keep: Collection[str] = (),
        timeout: float | None = None,
    ) -> Future[dict[str, Any]]:
        """Start a run. Leave its arrays alone until the future is done."""
        call = self._prepare(inputs, outputs, self._retention(keep) if keep else None)
        given = list(inputs.values())  # a device tensor that was dropped would be released

        def finish(timeout: float | None, future: Pending | None, _: object = given) -> dict[str, Any]:
            return self._results(call(timeout, future), keep)

        return self._state.submit(finish, timeout)

    def sequence(self) -> sequence.Sequence:
        """Runs that hand their state on, from the initial one. The network needs the option `state`."""
        self._check_has_state()
        return sequence.Sequence(self, self._state)

    def bind(self, shapes: Mapping[str, Sequence[int]] | None = None) -> Binding:
        """Allocate and import every input and output.

        `shapes` fills in what the model leaves open, also for outputs whose shapes depend on the data.
        """
        try:
            given = {name: tuple(map(operator.index, sizes)) for name, sizes in (shapes or {}).items()}
        except (AttributeError, TypeError):
            raise InvalidArgumentError(
                f"shapes are tuples of integers, given by name in a dict; got {shapes!r}, "
                f"and the inputs are {list(self._input_types)}"
            ) from None
        info = self.bare.info
        if self.info.bare_inputs and "image" in given:
            info = replace(self.info, inputs=[TensorInfo("image", np.dtype(np.uint8), None)])
        return Binding(self._state, info, by_name(given, self._input_aliases))

    def import_inputs(self, tensors: Mapping[str, SharedTensor | Array]) -> dict[str, Import]:
        return self._api.import_tensors(self.name, "input", tensors)

    def import_outputs(self, tensors: Mapping[str, SharedTensor | Array]) -> dict[str, Import]:
        return self._api.import_tensors(self.name, "output", tensors)

    def clear_imported(self, *imports: Import | Mapping[str, Import]) -> None:
        """Release single imports, or whatever `import_inputs` and `import_outputs` returned.

        It waits for any run that is still writing their memory, such as one that has timed out.
        """
        groups = ([group] if isinstance(group, Import) else group.values() for group in imports)
        self._api.clear_imported([imported.id for group in groups for imported in group])

    @contextmanager
    def profile(self) -> Iterator[Profile]:
        """Record every client's runs of this network. The profile is filled when the block ends."""
        profile = Profile()
        self._api.set_profiling(self.name, True)
        try:
            yield profile
            recorded = self._api.profile(self.name)
            profile.events, profile.dropped = recorded.events, recorded.dropped
        finally:
            self._api.set_profiling(self.name, False)

    def unload(self) -> None:
        self._api.unload(self.name)

    def _retention(self, keep: Collection[str], step: Step | None = None, session: str = "") -> Retention:
        if isinstance(keep, str):
            raise InvalidArgumentError(f"keep is a list: write keep=[{keep!r}]")
        if not (keep or (step and step.starts)):
            return Retention((), step)
        names = tuple(by_name(dict.fromkeys(keep), self._output_aliases))
        return Retention(names, step, session or self._api.session(), self._state.take_unused())

    def _results(
        self, results: dict[str, Any], keep: Collection[str], kind: type[DeviceTensorBase] = DeviceTensor
    ) -> dict[str, Any]:
        for name, value in results.items() if keep else ():
            if isinstance(value, KeptTensor):
                results[name] = kind(self._state, value)
        return AliasedArrays(results, self._output_aliases) if self._output_aliases else results

    def _prepare(
        self, inputs: Inputs, outputs: Destinations | None, retention: Retention | None = None
    ) -> PreparedCall:
        try:
            given, bound = inputs.items(), () if outputs is None else outputs.items()
        except AttributeError:
            raise InvalidArgumentError(
                f"inputs and outputs are given by name, in a dict; the inputs are {list(self._input_types)}"
            ) from None
        if self._input_aliases or self._output_aliases:
            given = by_name(inputs, self._input_aliases).items()
            bound = by_name(outputs or {}, self._output_aliases).items()
        return self._api.prepare(
            self.name,
            {name: self._input(name, value) for name, value in given},
            {name: _destination(name, value) for name, value in bound} if bound else {},
            retention,
        )

    def _input(self, name: str, value: ArrayLike | SharedTensor | Import | DeviceTensorBase) -> Operand:
        if isinstance(value, _BY_ID):
            return value.id
        if isinstance(value, SharedTensor):
            return value
        try:
            if name in self._string_inputs and not (isinstance(value, np.ndarray) and _is_numeric(value)):
                return as_strings(name, value)
            array = np.asarray(value, order="C")
            if type(value) in (list, tuple, int, float):  # Python's numbers have no width of their own
                declared = self._input_types.get(name, array.dtype)
                if array.dtype.kind == "i" or array.dtype.kind == declared.kind:
                    array = np.asarray(value, declared)
        except (ValueError, TypeError, OverflowError) as error:
            raise InvalidArgumentError(f"input {name!r} cannot be made into an array: {error}") from None
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _is_numeric(array: Array) -> bool:
    """The runtime rejects it for an input of strings, and says which type it expected."""
    return array.dtype.kind not in "OSTU"


def _destination(name: str, value: object) -> Operand:
    if isinstance(value, Import):
        return value.id
    if isinstance(value, SharedTensor):
        if not value.array.flags.writeable:
            raise InvalidArgumentError(f"output {name!r} needs writable memory, got a read-only tensor")
        return value
    if isinstance(value, np.ndarray) and value.flags.writeable:
        # Only the runtime can order a write to shared memory after that of a run which was given up.
        return as_shared_tensor(value) or value
    raise InvalidArgumentError(
        f"output {name!r} needs an import, a shared tensor or a writable array, got {type(value).__name__}"
    )
