"""The gRPC service inference.GRPCInferenceService, but for inference itself, which front ends read."""

import threading

from clinfer import __version__
from clinfer.errors import NotFoundError, UnsupportedError
from clinfer_server.runtime import Engine
from clinfer_server.runtime.versions import pinned_name
from clinfer_server.serving.grpc.call import ServerCall
from clinfer_server.serving.metrics.request_log import RequestLog
from clinfer_server.serving.models.repository import Repository
from clinfer_server.serving.models.scan import as_text
from clinfer_server.serving.oip import descriptions
from clinfer_server.serving.oip import inference_pb2 as pb
from clinfer_server.serving.oip.regions import Regions, find

EXTENSIONS = (
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "schedule_policy",
    "sequence",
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
            self._repository.find(request.name, request.version)
        except NotFoundError:
            return pb.ModelReadyResponse(ready=False)
        return pb.ModelReadyResponse(ready=True)

    def ServerMetadata(self, _: pb.ServerMetadataRequest, call: ServerCall) -> pb.ServerMetadataResponse:
        return pb.ServerMetadataResponse(name="clinfer", version=__version__, extensions=EXTENSIONS)

    def ModelMetadata(self, request: pb.ModelMetadataRequest, call: ServerCall) -> pb.ModelMetadataResponse:
        network, served = self._repository.find(request.name, request.version)
        is_of_all = served and served.name == request.name and not request.version
        versions = self._repository.versions(request.name) if is_of_all else [network.info.version]
        return descriptions.metadata(network.info, served, versions)

    def ModelConfig(self, request: pb.ModelConfigRequest, call: ServerCall) -> pb.ModelConfigResponse:
        network, served = self._repository.find(request.name, request.version)
        return pb.ModelConfigResponse(config=descriptions.config(network.info, served))

    def ModelStatistics(
        self, request: pb.ModelStatisticsRequest, call: ServerCall
    ) -> pb.ModelStatisticsResponse:
        if request.name:
            self._repository.find(request.name, request.version)
        reply, series = pb.ModelStatisticsResponse(), self._log.snapshot()
        counts = {network.name: network for network in self._engine.statistics().networks}
        for info, served in self._repository.loaded():
            name = served.name if served else info.name
            is_asked = request.name in ("", name, info.name) and request.version in ("", info.version)
            if is_asked and info.name in counts:
                requests = [each for (network, _), each in series.items() if network == info.name]
                reply.model_stats.append(
                    descriptions.statistics(counts[info.name], name, info.version, requests)
                )
        return reply

    def RepositoryIndex(
        self, request: pb.RepositoryIndexRequest, call: ServerCall
    ) -> pb.RepositoryIndexResponse:
        """A network that is ready has a reason if its last reload failed."""
        reply, failures, loaded = pb.RepositoryIndexResponse(), self._engine.load_failures, set()
        for info, served in self._repository.loaded():
            name, reason = served.name if served else info.name, failures.get(info.name)
            reply.models.add(name=name, version=info.version, state="READY", reason=reason)
            loaded |= {info.name, pinned_name(name, info.version)}
        for name, choice in () if request.ready else self._repository.catalog().choices.items():
            if choice.why_none and name not in loaded:
                reply.models.add(name=name, state="UNAVAILABLE", reason=as_text(choice.why_none))
            for network, model in choice.networks(name).items():
                if network not in loaded:
                    reason = failures.get(network, "unloaded")
                    reply.models.add(name=name, version=model.version, state="UNAVAILABLE", reason=reason)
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
            if request.model_name not in self._repository.catalog().names:  # Triton's clients unload twice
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
