"""Text or images are preprocessed, unless a front end has done that, and then run as ordinary calls."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from clinfer.descriptions import Direction, Shape
from clinfer.errors import InvalidArgumentError
from clinfer.runtime_api import Outputs
from clinfer.tensor_info import DType, TensorInfo
from clinfer_server.backends.cancellation import Cancelled
from clinfer_server.media import sub_batches
from clinfer_server.media.preprocessor import (
    FAILURE,
    IMAGE,
    TEXT,
    TOKEN_COUNT,
    Preprocessed,
    StalePreprocessorError,
    check_in_time,
    holds_strings,
    may_split,
    preprocessing_threads,
)
from clinfer_server.runtime.dispatcher import Call, Dispatcher
from clinfer_server.runtime.gather import Gather
from clinfer_server.runtime.memory.imports import ImportTable
from clinfer_server.runtime.memory.views import RegionSlice
from clinfer_server.runtime.network import LoadedNetwork
from clinfer_server.runtime.scheduling.job import Completion, Outcome
from clinfer_server.runtime.scheduling.scheduler import RetiredError, RunSlot
from clinfer_server.runtime.state.sessions import TENSOR_PREFIX
from clinfer_server.tracebacks import detached

if TYPE_CHECKING:
    from clinfer_server.media.resizer import Resizer

_IMAGES_IN_A_RUN = 16


class MediaDispatcher:
    """It stands before the dispatcher, and passes any other request on."""

    def __init__(
        self, dispatcher: Dispatcher, find: Callable[[str], LoadedNetwork], imports: ImportTable, depth: int
    ) -> None:
        self.dispatch, self.imports, self.queue_depth = dispatcher.submit, imports, depth
        self.retainer = dispatcher.retainer
        self.threads = preprocessing_threads()
        self._dispatcher, self._find = dispatcher, find

    def submit(self, call: Call, done: Completion) -> RunSlot | None:
        """As `Dispatcher.submit`."""
        if not (TEXT in call.inputs or IMAGE in call.inputs or call.preprocessor):
            return self.dispatch(call, done)
        try:
            network = call.only_on or self._find(call.network)
            if call.preprocessor or self._is_for_preprocessor(network, call):
                return _MediaCall(self, network, call, done).start()
        except Exception as error:
            done(detached(error))
            return None
        return self.dispatch(call, done)

    def warm_up(self, call: Call) -> None:
        if not self._is_for_preprocessor(self._find(call.network), call):
            self._dispatcher.warm_up(call)

    def close(self) -> None:
        self.threads.shutdown(wait=False)

    def layout(self, network: LoadedNetwork, name: str, operand: Any) -> tuple[DType, Shape]:
        if isinstance(operand, str) and operand.startswith(TENSOR_PREFIX):
            operand = self.retainer.sessions.find(operand, f"the device tensor given for input {name!r}")
        elif isinstance(operand, str):
            operand = self.imports.find(operand, (network.info.name, "input", name))
        return operand.dtype, operand.shape

    def _is_for_preprocessor(self, network: LoadedNetwork, call: Call) -> bool:
        name = network.processing.preprocessor.input.name if network.processing else ""
        if not name or name not in call.inputs:
            return False
        return name not in network.ports[0] or not _is_own(
            network, name, *self.layout(network, name, call.inputs[name])
        )


def _is_own(network: LoadedNetwork, name: str, dtype: DType | None, shape: Shape) -> bool:
    """Whether the model has an input of this name itself, and the tensor fits it."""
    if not (port := network.ports[0].get(name)):
        return False
    try:
        port.check(port.dtype if dtype is None else dtype, shape)
    except InvalidArgumentError:
        return False
    return True


def _resizer(network: LoadedNetwork) -> "Resizer":
    assert network.processing
    assert network.processing.resizer
    return network.processing.resizer


def import_target(
    network: LoadedNetwork, direction: Direction, name: str, given: RegionSlice
) -> tuple[LoadedNetwork, RegionSlice]:
    """The network that reads this input, and the slice as it does: frames go to the resizer."""
    if not (network.resizer and (direction, name) == ("input", IMAGE)) or _is_own(
        network, name, given.dtype, given.shape or ()
    ):
        return network, given
    return network.resizer, replace(
        given, shape=_resizer(network).geometry.frames_shape(given.dtype, given.shape or ())
    )


def output_infos(
    network: LoadedNetwork, shapes: Mapping[str, Shape], cancelled: Cancelled | None, *, open_sizes: bool
) -> list[TensorInfo]:
    """As the network's own method, which this extends to the shape of frames."""
    if network.resizer and IMAGE in shapes and not _is_own(network, IMAGE, None, shapes[IMAGE]):
        shape = _resizer(network).geometry.frames_shape(np.dtype(np.uint8), shapes[IMAGE])
        taps = {name: table.shape for name, table in _resizer(network).geometry.taps(*shape[1:3]).items()}
        infos = network.resizer.output_infos({IMAGE: shape, **taps}, cancelled, open_sizes=False)
        shapes = {_resizer(network).feeds[info.name]: cast(Shape, info.shape) for info in infos}
    return network.output_infos(shapes, cancelled, open_sizes=open_sizes)


class _MediaCall:
    """One request. Its steps follow each other as completions, so no thread waits for it."""

    def __init__(
        self,
        dispatcher: MediaDispatcher,
        network: LoadedNetwork,
        call: Call,
        done: Completion,
    ) -> None:
        if not network.processing:
            raise StalePreprocessorError
        self._preprocessor = preprocessor = network.processing.preprocessor
        if call.preprocessor not in (None, preprocessor.id):
            raise StalePreprocessorError(preprocessor.id, preprocessor.pickled)
        self._dispatcher, self._network = dispatcher, network
        self._call, self._done = call, done
        self._outputs = dict(call.outputs or {})
        if preprocessor.input.name == TEXT and self._outputs.pop(TOKEN_COUNT, None):
            raise InvalidArgumentError(f"output {TOKEN_COUNT!r} comes inline only")
        self._may_split = may_split(self._outputs, call.retention)
        if call.retention and call.retention.release:  # even if this request is refused
            dispatcher.retainer.release(call.retention.release)

    def start(self) -> RunSlot | None:
        inputs: Mapping[str, Any] = self._call.inputs
        if self._call.preprocessor:
            if FAILURE in inputs:
                raise inputs[FAILURE]
            return self._run(Preprocessed.from_flat(inputs))
        if self._network.resizer and not holds_strings(inputs[IMAGE]):
            return self._run(self._frames(inputs))
        if self._preprocessor.is_quick(inputs):
            return self._preprocess()
        self._dispatcher.threads.submit(self._continue, self._preprocess)
        return None

    def _frames(self, inputs: Mapping[str, Any]) -> Preprocessed:
        """They are not read here. An import has had its first axis added already."""
        self._preprocessor.check_names(inputs)
        frames, geometry = inputs[IMAGE], _resizer(self._network).geometry
        shape = geometry.frames_shape(*self._dispatcher.layout(self._network, IMAGE, frames))
        if not isinstance(frames, str):
            frames = (
                replace(frames, shape=shape) if isinstance(frames, RegionSlice) else frames.reshape(shape)
            )
        return Preprocessed([{IMAGE: frames, **geometry.taps(*shape[1:3])}])

    def _preprocess(self) -> RunSlot | None:
        check_in_time(self._call.cancelled, self._call.deadline)
        return self._run(self._preprocessor(self._call.inputs, may_split=self._may_split))

    def _run(self, request: Preprocessed) -> RunSlot | None:
        if resizer := self._network.resizer:
            return self._gather(resizer, request.sub_batches, {}, self._run_resized)
        return self._run_model(request)

    def _run_resized(self, results: list[Outputs]) -> RunSlot | None:
        feeds = _resizer(self._network).feeds
        rows, *_ = self._network.ports[0][next(iter(feeds.values()))].info.shape or ()
        if not isinstance(rows, int):
            rows = _IMAGES_IN_A_RUN if self._may_split else sys.maxsize
        images = [{feeds[name]: array for name, array in result.items()} for result in results]
        return self._run_model(Preprocessed(list(sub_batches.regrouped(images, rows))))

    def _run_model(self, request: Preprocessed) -> RunSlot | None:
        if len(request.sub_batches) > 1 and not self._may_split:
            raise InvalidArgumentError("these items need a run each, so take the outputs inline")
        return self._gather(self._network, request.sub_batches, self._outputs, partial(self._answer, request))

    def _answer(self, request: Preprocessed, results: list[Outputs]) -> None:
        outputs = sub_batches.joined(
            results, list(map(sub_batches.rows_of, request.sub_batches)), request.order
        )
        if request.token_count is not None:
            outputs[TOKEN_COUNT] = request.token_count.copy()  # it may lie in a front end's arena
        done, self._done = self._done, lambda _: None  # if it raises, it must not get that error too
        done(outputs)

    def _gather(
        self,
        network: LoadedNetwork,
        inputs: Sequence[Mapping[str, Any]],
        outputs: Mapping[str, Any],
        then: Callable[[list[Outputs]], RunSlot | None],
    ) -> RunSlot | None:
        """Sub-batches fill at most a quarter of the queue, so that no other request is refused for them."""
        retention = self._call.retention if network is self._network and not self._may_split else None
        common = self._call._replace(outputs=outputs, key=None, only_on=network, retention=retention)
        unwanted = network.ports[1].keys() - {info.name for info in network.info.outputs} - outputs.keys()
        unwanted.difference_update(retention.keep if retention else ())

        def submit(call: Call, done: Completion) -> RunSlot | None:
            return self._dispatcher.dispatch(call, lambda outcome: done(_without(unwanted, outcome)))

        def finish(results: list[Outputs] | Exception) -> None:
            if isinstance(results, Exception):
                self._fail(results)
            else:
                self._continue(then, results)

        calls = [common._replace(inputs=each) for each in inputs]
        room = self._dispatcher.queue_depth // 4
        return Gather(submit, calls, lambda: network.scheduler.queued < room, finish).start()

    def _continue(self, step: Callable[..., RunSlot | None], *arguments: Any) -> None:
        try:
            if slot := step(*arguments):
                slot.hand_off()
        except Exception as error:
            self._fail(detached(error))

    def _fail(self, error: Exception) -> None:
        """If the network was replaced, the request starts again, so that no answer mixes two models."""
        if not isinstance(error, RetiredError) or self._call.only_on:
            self._done(error)
        elif slot := self._dispatcher.submit(self._call, self._done):
            slot.hand_off()


def _without(unwanted: set[str], outcome: Outcome) -> Outcome:
    if not unwanted or isinstance(outcome, Exception):
        return outcome
    return {name: array for name, array in outcome.items() if name not in unwanted}
