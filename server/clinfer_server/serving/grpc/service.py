"""The gRPC service clinfer.v1.Runtime."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import replace
from queue import SimpleQueue
from time import monotonic
from typing import TypeAlias

import grpc

from clinfer.v1 import runtime_pb2 as pb
from clinfer.wire import messages
from clinfer_server.backends.cancellation import wait_for
from clinfer_server.runtime import Engine
from clinfer_server.serving.auth import is_local
from clinfer_server.serving.grpc.streams import Streams, deadline_of, ended
from clinfer_server.serving.grpc.uploads import Uploads
from clinfer_server.serving.handler import Handlers
from clinfer_server.serving.imports import Importer
from clinfer_server.serving.models.repository import Repository

Context: TypeAlias = grpc.ServicerContext

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["Runtime"]
RAW_METHODS = ("EnqueueWorkload", "StreamWorkloads")


class RuntimeService:
    def __init__(
        self,
        engine: Engine,
        info: pb.ServerInfo,
        handlers: Handlers,
        importer: Importer,
        repository: Repository,
        threads: Executor,
        streams: Streams,
        started: threading.Event,
    ) -> None:
        """`started` is set once the networks given at start are loaded."""
        self._engine = engine
        self._info = info
        self._handlers = handlers
        self._unary = handlers("unary")
        self._importer = importer
        self._repository = repository
        self._threads = threads
        self._streams = streams
        self._started = started
        self._uploads = Uploads(threads)

    def GetServerInfo(self, _: pb.GetServerInfoRequest, context: Context) -> pb.ServerInfo:
        return self._info

    def LoadNetwork(
        self,
        parts: Iterator[pb.ModelUpload],
        context: Context,
        send: Callable[[pb.LoadNetworkResponse | None], None],
    ) -> None:
        """Another thread sends the progress, or a caller that did not read it would hold up other loads."""
        counts: SimpleQueue[tuple[int, int] | None] = SimpleQueue()

        def report() -> None:
            for compiled, total in iter(counts.get, None):
                progress = pb.LoadNetworkResponse.Progress(compiled=compiled, total=total)
                send(pb.LoadNetworkResponse(progress=progress))

        with self._uploads.receive(parts, context.cancel) as upload:
            reporting = self._threads.submit(report)
            try:
                info = self._repository.load_upload(*upload, lambda *done: counts.put(done), ended(context))
            finally:
                counts.put(None)
        del upload
        reporting.result()
        send(pb.LoadNetworkResponse(network=messages.network_to_proto(info)))
        send(None)

    def ValidateNetwork(self, parts: Iterator[pb.ModelUpload], context: Context) -> pb.NetworkInfo:
        with self._uploads.receive(parts, context.cancel) as upload:
            return messages.network_to_proto(self._engine.validate(*upload, ended(context)))

    def ReloadNetwork(self, request: pb.ReloadNetworkRequest, context: Context) -> pb.NetworkInfo:
        return messages.network_to_proto(self._repository.load(request.network, ended(context)))

    def UnloadNetwork(self, request: pb.UnloadNetworkRequest, context: Context) -> pb.UnloadNetworkResponse:
        self._repository.unload(request.network)
        return pb.UnloadNetworkResponse()

    def ListNetworks(self, _: pb.ListNetworksRequest, context: Context) -> pb.ListNetworksResponse:
        wait_for(self._started.wait, ended(context))
        return pb.ListNetworksResponse(networks=map(messages.network_to_proto, self._engine.networks()))

    def GetNetwork(self, request: pb.GetNetworkRequest, context: Context) -> pb.NetworkInfo:
        wait_for(self._started.wait, ended(context))
        info = self._engine.describe(request.network)
        if request.HasField("shapes"):
            shapes = messages.shapes_from_proto(request.shapes)
            outputs = self._engine.output_infos(
                request.network, shapes, ended(context), open_sizes=request.open_sizes
            )
            info = replace(info, outputs=outputs)
        return messages.network_to_proto(info)

    def ImportInputs(self, request: pb.ImportRequest, context: Context) -> pb.ImportResponse:
        return self._importer.import_tensors(request, "input", local=is_local(context))

    def ImportOutputs(self, request: pb.ImportRequest, context: Context) -> pb.ImportResponse:
        return self._importer.import_tensors(request, "output", local=is_local(context))

    def ClearImported(self, request: pb.ClearImportedRequest, context: Context) -> pb.ClearImportedResponse:
        self._engine.clear_imported(request.ids, ended(context), wait=not request.no_wait)
        return pb.ClearImportedResponse()

    def EnqueueWorkload(self, request: bytes, context: Context) -> bytes:
        return b"".join(
            self._unary.handle(request, monotonic(), deadline_of(context), ended(context), context.peer())
        )

    def StreamWorkloads(
        self, requests: Iterator[bytes], context: Context, send: Callable[[bytes | None], None]
    ) -> None:
        self._streams.serve(self._handlers("stream"), requests, context, send)

    def CancelStreams(self, request: pb.CancelStreamsRequest, context: Context) -> pb.CancelStreamsResponse:
        self._streams.cancel(request.keys)
        return pb.CancelStreamsResponse()

    def SetProfiling(self, request: pb.SetProfilingRequest, context: Context) -> pb.SetProfilingResponse:
        self._engine.set_profiling(request.network, request.enabled)
        return pb.SetProfilingResponse()

    def GetProfile(self, request: pb.GetProfileRequest, context: Context) -> pb.Profile:
        return messages.profile_to_proto(self._engine.profile(request.network))
