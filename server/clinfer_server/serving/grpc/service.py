"""The gRPC service clinfer.v1.Runtime, but for its workloads, which front ends read."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import replace
from queue import SimpleQueue

from clinfer.v1 import runtime_pb2 as pb
from clinfer.wire import messages
from clinfer.wire.workloads import check_total
from clinfer_server.backends.cancellation import wait_for
from clinfer_server.runtime import Engine
from clinfer_server.serving.auth import is_local
from clinfer_server.serving.grpc.call import ServerCall
from clinfer_server.serving.grpc.uploads import Uploads
from clinfer_server.serving.imports import Importer
from clinfer_server.serving.models.repository import Repository

_TENSOR_OVERHEAD = 1024
"""More than a message needs beside a tensor's data."""


class RuntimeService:
    def __init__(
        self,
        engine: Engine,
        info: pb.ServerInfo,
        importer: Importer,
        repository: Repository,
        threads: Executor,
        cancel_streams: Callable[[list[str]], None],
        started: threading.Event,
    ) -> None:
        """`started` is set once the networks given at start are loaded."""
        self._engine = engine
        self._info = info
        self._importer = importer
        self._repository = repository
        self._threads = threads
        self._cancel_streams = cancel_streams
        self._started = started
        self._uploads = Uploads(threads, folder=engine.settings.cache_folder)
        self._sessions: set[threading.Event] = set()
        self._is_stopping = False

    def stop(self) -> None:
        """End the sessions' calls, which a drain would wait for. Requests in progress keep their tensors."""
        self._is_stopping = True
        for ended in self._sessions.copy():
            ended.set()

    def GetServerInfo(self, _: pb.GetServerInfoRequest, call: ServerCall) -> pb.ServerInfo:
        return self._info

    def LoadNetwork(
        self,
        parts: Iterator[pb.ModelUpload],
        call: ServerCall,
        send: Callable[[pb.LoadNetworkResponse], None],
    ) -> pb.LoadNetworkResponse:
        """Another thread sends the progress, or a caller that did not read it would hold up other loads."""
        counts: SimpleQueue[tuple[int, int] | None] = SimpleQueue()

        def report() -> None:
            for compiled, total in iter(counts.get, None):
                progress = pb.LoadNetworkResponse.Progress(compiled=compiled, total=total)
                send(pb.LoadNetworkResponse(progress=progress))

        with self._uploads.receive(parts, call.cancel) as upload:
            reporting = self._threads.submit(report)
            try:
                info = self._repository.load_upload(*upload, lambda *done: counts.put(done), call.has_ended)
            finally:
                counts.put(None)
        del upload
        reporting.result()
        return pb.LoadNetworkResponse(network=messages.network_to_proto(info))

    def ValidateNetwork(self, parts: Iterator[pb.ModelUpload], call: ServerCall) -> pb.NetworkInfo:
        with self._uploads.receive(parts, call.cancel) as upload:
            return messages.network_to_proto(self._engine.validate(*upload, call.has_ended))

    def ReloadNetwork(self, request: pb.ReloadNetworkRequest, call: ServerCall) -> pb.NetworkInfo:
        return messages.network_to_proto(self._repository.load(request.network, call.has_ended))

    def UnloadNetwork(self, request: pb.UnloadNetworkRequest, call: ServerCall) -> pb.UnloadNetworkResponse:
        self._repository.unload(request.network)
        return pb.UnloadNetworkResponse()

    def ListNetworks(self, _: pb.ListNetworksRequest, call: ServerCall) -> pb.ListNetworksResponse:
        wait_for(self._started.wait, call.has_ended)
        networks = map(messages.network_to_proto, self._engine.networks())
        return pb.ListNetworksResponse(networks=networks, failures=self._engine.load_failures)

    def GetNetwork(self, request: pb.GetNetworkRequest, call: ServerCall) -> pb.NetworkInfo:
        wait_for(self._started.wait, call.has_ended)
        info = self._engine.describe(request.network)
        if request.HasField("shapes"):
            shapes = messages.shapes_from_proto(request.shapes)
            outputs = self._engine.output_infos(
                request.network, shapes, call.has_ended, open_sizes=request.open_sizes
            )
            info = replace(info, outputs=outputs)
        return messages.network_to_proto(info)

    def ImportInputs(self, request: pb.ImportRequest, call: ServerCall) -> pb.ImportResponse:
        return self._importer.import_tensors(request, "input", local=is_local(call.peer))

    def ImportOutputs(self, request: pb.ImportRequest, call: ServerCall) -> pb.ImportResponse:
        return self._importer.import_tensors(request, "output", local=is_local(call.peer))

    def ClearImported(self, request: pb.ClearImportedRequest, call: ServerCall) -> pb.ClearImportedResponse:
        self._engine.clear_imported(request.ids, call.has_ended, wait=not request.no_wait)
        return pb.ClearImportedResponse()

    def CancelStreams(self, request: pb.CancelStreamsRequest, call: ServerCall) -> pb.CancelStreamsResponse:
        self._cancel_streams(list(request.keys))
        return pb.CancelStreamsResponse()

    def OpenSession(self, _: pb.OpenSessionRequest, call: ServerCall) -> Iterator[pb.Session]:
        ended = threading.Event()
        call.on_end(ended.set)
        if permit := call.permit:
            permit.evict_last = True
        self._sessions.add(ended)
        try:
            yield pb.Session(id=self._engine.open_session(call))
            if not self._is_stopping:
                ended.wait()
        finally:
            self._sessions.remove(ended)
            if not self._is_stopping:
                self._engine.release(call)

    def ReadTensor(self, request: pb.ReadTensorRequest, call: ServerCall) -> pb.Tensor:
        array = self._engine.read_tensor(request.id)
        check_total(array.nbytes + _TENSOR_OVERHEAD)
        return messages.array_to_proto("", array)

    def Release(self, request: pb.ReleaseRequest, call: ServerCall) -> pb.ReleaseResponse:
        self._engine.release_ids(request.ids)
        return pb.ReleaseResponse()

    def SetProfiling(self, request: pb.SetProfilingRequest, call: ServerCall) -> pb.SetProfilingResponse:
        self._engine.set_profiling(request.network, request.enabled)
        return pb.SetProfilingResponse()

    def GetProfile(self, request: pb.GetProfileRequest, call: ServerCall) -> pb.Profile:
        return messages.profile_to_proto(self._engine.profile(request.network))
