"""`RuntimeApi` for a server, and `connect`."""

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import grpc

from clinfer.client import Client
from clinfer.defaults import ADDRESS
from clinfer.descriptions import Direction, Import, NetworkInfo, NetworkOptions, Shape
from clinfer.dma_buf import DmaBuf
from clinfer.errors import (
    Error,
    InternalError,
    InvalidArgumentError,
    InvalidModelError,
    UnsupportedError,
)
from clinfer.profile import Profile
from clinfer.remote.calls import CallFactory
from clinfer.remote.endpoint import Endpoint, Transport
from clinfer.remote.session import Session
from clinfer.retention import Retention
from clinfer.runtime_api import Operand, Outputs, Pending, PreparedCall, Progress
from clinfer.shared_memory import NamedMemory, SharedTensor
from clinfer.tensor_info import Array, TensorInfo
from clinfer.v1 import runtime_pb2 as pb
from clinfer.wire import frames, messages
from clinfer.wire.fields import parse

CHUNK_BYTES = 1 << 20


def connect(
    address: str = ADDRESS,
    *,
    transport: Transport = "auto",
    token: str | None = None,
    tls: grpc.ChannelCredentials | None = None,
    wait: float = 0,
) -> Client:
    """Connect to a server, waiting up to `wait` seconds for it to start.

    Workloads take its local socket if that can be reached, unless `transport` is "grpc".
    `token` defaults to $CLINFER_TOKEN, and `tls` to the files that $CLINFER_TLS_CA,
    $CLINFER_TLS_CLIENT_CERT and $CLINFER_TLS_CLIENT_KEY name.
    """
    if transport not in ("auto", "grpc"):
        raise InvalidArgumentError(f"transport is 'auto' or 'grpc', got {transport!r}")
    endpoint = Endpoint(address, transport, token or os.environ.get("CLINFER_TOKEN"), tls)
    try:
        endpoint.connect(wait)
    except Error:
        endpoint.close()
        raise
    return Client(RemoteApi(endpoint))


class RemoteApi:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._metadata = endpoint.metadata
        self._calls = CallFactory(endpoint.pool)
        self._session = Session(endpoint)

    def load(
        self, name: str, model: Path | bytes, options: NetworkOptions, progress: Progress | None
    ) -> NetworkInfo:
        with self._endpoint.calling() as stub, _upload(name, model, options, progress) as parts:
            for reply in stub.LoadNetwork(parts, metadata=self._metadata):
                if reply.HasField("network"):
                    return messages.network_from_proto(reply.network)
                if progress:
                    progress("compile", reply.progress.compiled, reply.progress.total)
        raise InternalError("the server ended the load without describing the network")

    def validate(self, name: str, model: Path | bytes, options: NetworkOptions) -> NetworkInfo:
        with self._endpoint.calling() as stub, _upload(name, model, options, None) as parts:
            return messages.network_from_proto(stub.ValidateNetwork(parts, metadata=self._metadata))

    def reload(self, network: str) -> NetworkInfo:
        with self._endpoint.calling() as stub:
            reply = stub.ReloadNetwork(pb.ReloadNetworkRequest(network=network), metadata=self._metadata)
        return messages.network_from_proto(reply)

    def unload(self, network: str) -> None:
        with self._endpoint.calling() as stub:
            stub.UnloadNetwork(pb.UnloadNetworkRequest(network=network), metadata=self._metadata)

    def networks(self) -> Sequence[NetworkInfo]:
        with self._endpoint.calling() as stub:
            reply = stub.ListNetworks(pb.ListNetworksRequest(), metadata=self._metadata)
        return [messages.network_from_proto(network) for network in reply.networks]

    def load_failures(self) -> Mapping[str, str]:
        with self._endpoint.calling() as stub:
            return dict(stub.ListNetworks(pb.ListNetworksRequest(), metadata=self._metadata).failures)

    def describe(self, network: str, shapes: Mapping[str, Shape] | None = None) -> NetworkInfo:
        with self._endpoint.calling() as stub:
            wanted = None if shapes is None else messages.shapes_to_proto(shapes)
            request = pb.GetNetworkRequest(network=network, shapes=wanted, open_sizes=True)
            return messages.network_from_proto(stub.GetNetwork(request, metadata=self._metadata))

    def output_infos(self, network: str, shapes: Mapping[str, Shape]) -> Sequence[TensorInfo]:
        return self.describe(network, shapes).outputs

    def import_tensors(
        self, network: str, direction: Direction, tensors: Mapping[str, SharedTensor | Array]
    ) -> dict[str, Import]:
        request = pb.ImportRequest(network=network)
        descriptors: dict[int, int] = {}
        for name, tensor in tensors.items():
            if not isinstance(tensor, SharedTensor):
                raise InvalidArgumentError(
                    f"a server imports what client.shared_tensor() makes; {name!r} is {type(tensor).__name__}"
                )
            shared = request.tensors.add(
                name=name,
                dtype=messages.dtype_to_proto(name, tensor.array.dtype),
                shape=tensor.array.shape,
                offset=tensor.offset,
            )
            if isinstance(tensor.memory, NamedMemory):
                shared.segment = tensor.memory.current_name()
            else:
                shared.descriptor = descriptors.setdefault(tensor.memory.fileno(), len(descriptors))
        method = frames.IMPORT_INPUTS if direction == "input" else frames.IMPORT_OUTPUTS
        reply = self._endpoint.exchange_as_owner(method, request.SerializeToString(), list(descriptors))
        imports = parse(pb.ImportResponse, reply).imports
        return {
            name: Import(imports[name].id, imports[name].zero_copy, imports[name].reason) for name in tensors
        }

    def clear_imported(self, ids: Sequence[str], *, wait: bool = True) -> None:
        with self._endpoint.calling() as stub:
            stub.ClearImported(pb.ClearImportedRequest(ids=ids, no_wait=not wait), metadata=self._metadata)

    def prepare(
        self,
        network: str,
        inputs: Mapping[str, Operand],
        outputs: Mapping[str, Operand],
        retention: Retention | None = None,
    ) -> PreparedCall:
        if SharedTensor in map(type, (*inputs.values(), *outputs.values())):
            return partial(self._run_importing, network, inputs, outputs, retention)
        return self._calls.prepare(network, inputs, outputs, retention)  # type: ignore[arg-type]

    def session(self, *, wait: bool = True) -> str:
        self.check_usable()
        return self._session.id(wait=wait)

    def read_tensor(self, tensor_id: str) -> Array:
        with self._endpoint.calling() as stub:
            reply = stub.ReadTensor(pb.ReadTensorRequest(id=tensor_id), metadata=self._metadata)
        return messages.array_from_proto(reply)

    def release(self, ids: Sequence[str]) -> None:
        with self._endpoint.calling() as stub:
            stub.Release(pb.ReleaseRequest(ids=ids), metadata=self._metadata)

    def warm_up(self, network: str, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> None:
        request = self._calls.prepare(network, inputs, outputs).request
        with suppress(Error):  # a gRPC stream cannot, and a run will report any other cause
            self._endpoint.pool.exchange(request, None, None, True, frames.WARM_UP_WORKLOAD)

    def set_profiling(self, network: str, enabled: bool) -> None:
        with self._endpoint.calling() as stub:
            stub.SetProfiling(
                pb.SetProfilingRequest(network=network, enabled=enabled), metadata=self._metadata
            )

    def profile(self, network: str) -> Profile:
        with self._endpoint.calling() as stub:
            reply = stub.GetProfile(pb.GetProfileRequest(network=network), metadata=self._metadata)
        return messages.profile_from_proto(reply)

    def check_usable(self) -> None:
        self._endpoint.check_usable()

    def close(self) -> None:
        self._endpoint.close()

    def _run_importing(
        self,
        network: str,
        inputs: Mapping[str, Operand],
        outputs: Mapping[str, Operand],
        retention: Retention | None,
        timeout: float | None,
        future: Pending | None,
    ) -> Outputs:
        with ExitStack() as stack:
            given = stack.enter_context(self._imported(network, "input", inputs))
            bound = stack.enter_context(self._imported(network, "output", outputs))
            return self._calls.prepare(network, given, bound, retention)(timeout, future)

    @contextmanager
    def _imported(
        self, network: str, direction: Direction, operands: Mapping[str, Operand]
    ) -> Iterator[dict[str, Array | str]]:
        """The operands with their shared tensors imported, or as plain arrays if the server is remote."""
        shared = {name: value for name, value in operands.items() if isinstance(value, SharedTensor)}
        plain = {name: v.array if isinstance(v, SharedTensor) else v for name, v in operands.items()}
        ids: dict[str, str] = {}
        if shared:
            with suppress(UnsupportedError):
                ids = {
                    name: made.id for name, made in self.import_tensors(network, direction, shared).items()
                }
        try:
            with ExitStack() as inline:
                for tensor in () if ids else shared.values():
                    if isinstance(tensor.memory, DmaBuf):
                        inline.enter_context(tensor.memory.cpu_access())
                yield plain | ids
        finally:
            if ids:
                request = pb.ClearImportedRequest(ids=ids.values()).SerializeToString()
                with suppress(Error):  # they went with their network or their server
                    self._endpoint.exchange_as_owner(frames.CLEAR_IMPORTED, request, ())


@contextmanager
def _upload(
    name: str, model: Path | bytes, options: NetworkOptions, progress: Progress | None
) -> Iterator[Iterator[pb.ModelUpload]]:
    """Arguments are checked first, since gRPC reads the parts on its own thread and hides its errors."""
    if isinstance(model, Path) and model.is_dir():
        raise InvalidModelError(f"{model} is a folder; upload a file, or use `clinfer serve NAME=FOLDER`")
    if options.processing:
        raise UnsupportedError("an upload takes no `processing`; give it in the server's settings file")
    header = pb.ModelUpload.Header(name=name, options=messages.options_to_proto(options))
    try:
        header.size = len(model) if isinstance(model, bytes) else model.stat().st_size
        file: BinaryIO = io.BytesIO(model) if isinstance(model, bytes) else model.open("rb")
    except OSError as error:
        raise InvalidModelError(f"cannot read {error.filename}: {error.strerror}") from None

    def parts() -> Iterator[pb.ModelUpload]:
        yield pb.ModelUpload(header=header)
        sent = 0
        while chunk := file.read(CHUNK_BYTES):
            yield pb.ModelUpload(chunk=chunk)
            sent += len(chunk)
            if progress:
                progress("upload", sent, header.size)

    with file:
        yield parts()
