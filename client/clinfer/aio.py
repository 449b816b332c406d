"""The client for asyncio: the same objects, whose waiting leaves the event loop free.

async with clinfer.aio.connect("127.0.0.1:8001") as client:
    net = await client.network("resnet50")
    logits = (await net.run({"pixel_values": image}))["logits"]
"""

import asyncio
from asyncio import to_thread
from collections import abc
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Generator, Mapping
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from functools import partial
from time import monotonic
from typing import Any, Generic, ParamSpec, Self, TypeVar, Unpack

from clinfer import binding, client, network
from clinfer.descriptions import Import, NetworkInfo
from clinfer.device_tensor import DeviceTensorBase
from clinfer.errors import DeadlineExceededError
from clinfer.profile import Profile
from clinfer.remote import api
from clinfer.remote.async_runner import AsyncRunner
from clinfer.retention import Step
from clinfer.runtime_api import Outputs, Progress
from clinfer.sequence import Steps
from clinfer.shared_memory import SharedTensor
from clinfer.tensor_info import Array

P = ParamSpec("P")
T = TypeVar("T", bound=AbstractAsyncContextManager[Any])


class Opening(Generic[T]):
    """Either `await` it, or use it in `async with`, which also closes what it opens."""

    def __init__(self, opened: Awaitable[T]) -> None:
        self._opened = opened

    def __await__(self) -> Generator[Any, None, T]:
        return self._opened.__await__()

    async def __aenter__(self) -> T:
        self._value = await self._opened
        return self._value

    async def __aexit__(self, *_: object) -> None:
        await self._value.__aexit__(None, None, None)


def _opening(open_blocking: Callable[P, Any], wrap: Callable[[Any], T]) -> Callable[P, Opening[T]]:
    async def open_and_wrap(*args: P.args, **kwargs: P.kwargs) -> T:
        return wrap(await to_thread(open_blocking, *args, **kwargs))

    return lambda *args, **kwargs: Opening(open_and_wrap(*args, **kwargs))


class _Closing:
    _blocking: binding.Binding | client.Client | Steps

    async def close(self) -> None:
        await to_thread(self._blocking.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Binding(_Closing):
    _blocking: binding.Binding

    def __init__(self, blocking: binding.Binding, runner: AsyncRunner) -> None:
        self._blocking, self._runner = blocking, runner
        self.inputs, self.input_imports = blocking.inputs, blocking.input_imports
        self.outputs, self.output_imports = blocking.outputs, blocking.output_imports

    async def run(self, *, timeout: float | None = None) -> Outputs:
        self.outputs.update(await self._runner.run(self._blocking._call, timeout))
        return self.outputs


class DeviceTensor(DeviceTensorBase):
    async def numpy(self) -> Array:
        return await to_thread(self._state.api.read_tensor, self.id)

    async def release(self) -> None:
        await to_thread(self._release)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.release()


class Sequence(_Closing):
    """Steps that are awaited side by side run in the order in which they began."""

    _blocking: Steps

    def __init__(self, network: "Network", steps: Steps) -> None:
        self._network, self._blocking = network, steps
        self._turn = asyncio.Lock()

    async def run(
        self,
        inputs: network.Inputs,
        outputs: network.Destinations | None = None,
        *,
        keep: Collection[str] = (),
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """If it raises or is cancelled, the next step finds the state as it was."""
        began = monotonic()
        try:
            async with asyncio.timeout(timeout):
                await self._turn.acquire()
        except TimeoutError:
            raise DeadlineExceededError("the deadline passed while an earlier step ran") from None
        try:
            with self._blocking.next() as step:
                left = timeout and timeout - (monotonic() - began)
                return await self._network._run(inputs, outputs, keep, step, left)
        finally:
            self._turn.release()


class Network(network.Described):
    def __init__(self, blocking: network.Network, runner: AsyncRunner) -> None:
        super().__init__(blocking.info)
        self._blocking, self._runner = blocking, runner

    async def run(
        self,
        inputs: network.Inputs,
        outputs: network.Destinations | None = None,
        *,
        keep: Collection[str] = (),
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """Cancelling the task cancels the request."""
        return await self._run(inputs, outputs, keep, None, timeout)

    def sequence(self) -> Sequence:
        self._check_has_state()
        return Sequence(self, Steps(self._blocking._state))

    def bind(self, shapes: Mapping[str, abc.Sequence[int]] | None = None) -> Opening[Binding]:
        return _opening(self._blocking.bind, partial(Binding, runner=self._runner))(shapes)

    async def import_inputs(self, tensors: Mapping[str, SharedTensor | Array]) -> dict[str, Import]:
        return await to_thread(self._blocking.import_inputs, tensors)

    async def import_outputs(self, tensors: Mapping[str, SharedTensor | Array]) -> dict[str, Import]:
        return await to_thread(self._blocking.import_outputs, tensors)

    async def clear_imported(self, *imports: Import | Mapping[str, Import]) -> None:
        await to_thread(self._blocking.clear_imported, *imports)

    @asynccontextmanager
    async def profile(self) -> AsyncIterator[Profile]:
        stack = ExitStack()
        profile = await to_thread(stack.enter_context, self._blocking.profile())
        try:
            yield profile
        finally:
            await to_thread(stack.close)

    async def unload(self) -> None:
        await to_thread(self._blocking.unload)

    async def _run(
        self,
        inputs: network.Inputs,
        outputs: network.Destinations | None,
        keep: Collection[str],
        step: Step | None,
        timeout: float | None,
    ) -> dict[str, Any]:
        blocking, session = self._blocking, ""
        if keep or (step and step.starts):
            session = blocking._api.session(wait=False) or await to_thread(blocking._api.session)
        retention = blocking._retention(keep, step, session) if keep or step else None
        results = await self._runner.run(blocking._prepare(inputs, outputs, retention), timeout)
        return blocking._results(results, keep, DeviceTensor)


class Client(_Closing):
    """Wraps any blocking client, also a `clinfer_server.Runtime`."""

    _blocking: client.Client
    shared_tensor = staticmethod(client.Client.shared_tensor)
    shared_memory = staticmethod(client.Client.shared_memory)
    named_memory = staticmethod(client.Client.named_memory)
    dma_buf = staticmethod(client.Client.dma_buf)

    def __init__(self, blocking: client.Client) -> None:
        self._blocking = blocking
        self._wrap = partial(Network, runner=AsyncRunner(blocking._state))

    async def load_network(
        self,
        model: client.Model,
        *,
        name: str | None = None,
        progress: Progress | bool = False,
        **options: Unpack[client.OptionKeywords],
    ) -> Network:
        load = self._blocking.load_network
        return self._wrap(await to_thread(load, model, name=name, progress=progress, **options))

    async def validate_network(
        self, model: client.Model, **options: Unpack[client.OptionKeywords]
    ) -> NetworkInfo:
        return await to_thread(self._blocking.validate_network, model, **options)

    async def reload_network(self, name: str) -> Network:
        return self._wrap(await to_thread(self._blocking.reload_network, name))

    async def network(self, name: str) -> Network:
        return self._wrap(await to_thread(self._blocking.network, name))

    async def networks(self) -> list[Network]:
        return list(map(self._wrap, await to_thread(self._blocking.networks)))

    async def load_failures(self) -> dict[str, str]:
        return await to_thread(self._blocking.load_failures)


connect = _opening(api.connect, Client)
"""Takes the arguments of `clinfer.connect`."""
