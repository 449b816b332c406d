"""The gRPC service inference.GRPCInferenceService, but for inference itself, which front ends read."""

import threading

from clinfer import __version__
from clinfer.errors import NotFoundError, UnsupportedError
from clinfer_server.runtime import Engine
from clinfer_server.serving.grpc.call import ServerCall
from clinfer_server.serving.metrics.request_log import RequestLog
from clinfer_server.serving.models.repository import Repository
from clinfer_server.serving.oip import descriptions
from clinfer_server.serving.oip import inference_pb2 as pb
from clinfer_server.serving.oip.regions import Regions, find

EXTENSIONS = (
    "classification",
    "model_configuration",
    "model_repository",
    "statistics",
    "system_shared_memory",
)


class InferenceService:
    def __init__(
        self,
        engine: Engine,
        repository: Repository,
        regions: Regions,
        log: RequestLog,
        started: threading.Event,
    ) -> None:
        self._engine = engine
        self._repository = repository
        self._regions = regions
        self._log = log
        self._started = started

    def ServerLive(self, _: pb.ServerLiveRequest, call: ServerCall) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=True)

    def ServerReady(self, _: pb.ServerReadyRequest, call: ServerCall) -> pb.ServerReadyResponse:
        return pb.ServerReadyResponse(ready=self._started.is_set())

    def ModelReady(self, request: pb.ModelReadyRequest, call: ServerCall) -> pb.ModelReadyResponse:
        try:
            self._repository.served(request.name, request.version)
        except NotFoundError:
            return pb.ModelReadyResponse(ready=False)
        return pb.ModelReadyResponse(ready=True)

    def ServerMetadata(self, _: pb.ServerMetadataRequest, call: ServerCall) -> pb.ServerMetadataResponse:
        return pb.ServerMetadataResponse(name="clinfer", version=__version__, extensions=EXTENSIONS)

    def ModelMetadata(self, request: pb.ModelMetadataRequest, call: ServerCall) -> pb.ModelMetadataResponse:
        return descriptions.metadata(*self._repository.served(request.name, request.version))

    def ModelConfig(self, request: pb.ModelConfigRequest, call: ServerCall) -> pb.ModelConfigResponse:
        network, _ = self._repository.served(request.name, request.version)
        return pb.ModelConfigResponse(config=descriptions.config(network))

    def ModelStatistics(
        self, request: pb.ModelStatisticsRequest, call: ServerCall
    ) -> pb.ModelStatisticsResponse:
        if request.name:
            self._repository.served(request.name, request.version)
        reply, series = pb.ModelStatisticsResponse(), self._log.snapshot()
        for network in self._engine.statistics().networks:
            if request.name in ("", network.name):
                requests = [each for (name, _), each in series.items() if name == network.name]
                served = self._repository.version(network.name)
                reply.model_stats.append(descriptions.statistics(network, served, requests))
        return reply

    def RepositoryIndex(
        self, request: pb.RepositoryIndexRequest, call: ServerCall
    ) -> pb.RepositoryIndexResponse:
        reply, loaded = pb.RepositoryIndexResponse(), [network.name for network in self._engine.networks()]
        for name in loaded:
            reply.models.add(name=name, version=self._repository.version(name), state="READY")
        for name, model in () if request.ready else self._repository.scan().items():
            if name not in loaded:
                reply.models.add(name=name, version=model.version, state="UNAVAILABLE", reason="unloaded")
        return reply

    def RepositoryModelLoad(
        self, request: pb.RepositoryModelLoadRequest, call: ServerCall
    ) -> pb.RepositoryModelLoadResponse:
        if request.parameters:
            raise UnsupportedError(
                f"a load takes only a name, got {sorted(request.parameters)}; "
                "put settings in the server's --config file, or upload a model with `clinfer load`"
            )
        self._repository.load(request.model_name, call.has_ended)
        return pb.RepositoryModelLoadResponse()

    def RepositoryModelUnload(
        self, request: pb.RepositoryModelUnloadRequest, call: ServerCall
    ) -> pb.RepositoryModelUnloadResponse:
        try:
            self._repository.unload(request.model_name)
        except NotFoundError:
            if request.model_name not in self._repository.scan():  # Triton's clients unload twice freely
                raise
        return pb.RepositoryModelUnloadResponse()

    def SystemSharedMemoryStatus(
        self, request: pb.SystemSharedMemoryStatusRequest, call: ServerCall
    ) -> pb.SystemSharedMemoryStatusResponse:
        reply, owned = pb.SystemSharedMemoryStatusResponse(), self._regions.of(call.peer).copy()
        for name in [request.name] if request.name else owned:
            key, _, offset, size = find(owned, name)
            status = reply.RegionStatus(name=name, key=key, offset=offset, byte_size=size)
            reply.regions[name].CopyFrom(status)
        return reply

    def SystemSharedMemoryRegister(
        self, request: pb.SystemSharedMemoryRegisterRequest, call: ServerCall
    ) -> pb.SystemSharedMemoryRegisterResponse:
        self._regions.register(call.peer, request.name, request.key, request.offset, request.byte_size)
        return pb.SystemSharedMemoryRegisterResponse()

    def SystemSharedMemoryUnregister(
        self, request: pb.SystemSharedMemoryUnregisterRequest, call: ServerCall
    ) -> pb.SystemSharedMemoryUnregisterResponse:
        self._regions.unregister(call.peer, request.name, self._engine, call.has_ended)
        return pb.SystemSharedMemoryUnregisterResponse()

    def CudaSharedMemoryUnregister(
        self, _: pb.CudaSharedMemoryUnregisterRequest, call: ServerCall
    ) -> pb.CudaSharedMemoryUnregisterResponse:
        return pb.CudaSharedMemoryUnregisterResponse()
