"""Import requests, from gRPC or from the local socket."""

from collections.abc import Hashable, Sequence

from clinfer.descriptions import Direction
from clinfer.errors import InvalidArgumentError, PermissionDeniedError
from clinfer.v1 import runtime_pb2 as pb
from clinfer.wire.messages import dtype_from_proto
from clinfer_server.runtime import Engine, RegionSlice, open_segment, slice_in_descriptor
from clinfer_server.runtime.memory.regions import NamedMode


def require_local(local: bool) -> None:
    if not local:
        raise PermissionDeniedError("only callers on the server's machine may name a segment")


class Importer:
    def __init__(self, engine: Engine, named_shm: NamedMode) -> None:
        self._engine = engine
        self._named_shm: NamedMode = named_shm

    def import_tensors(
        self,
        request: pb.ImportRequest,
        direction: Direction,
        *,
        local: bool,
        descriptors: Sequence[int] = (),
        owner: Hashable = None,
        caller: Hashable = None,
    ) -> pb.ImportResponse:
        """The imports last as long as their `owner`, and count towards the `caller`'s share of mappings."""
        slices: dict[str, RegionSlice] = {}
        for tensor in request.tensors:
            if tensor.name in slices:
                raise InvalidArgumentError(f"tensor {tensor.name!r} is given twice")
            slices[tensor.name] = self._region_slice(tensor, local, descriptors, caller)
        imports = self._engine.import_tensors(request.network, direction, slices, owner)
        return pb.ImportResponse(
            imports={
                k: pb.Import(id=v.id, zero_copy=v.zero_copy, reason=v.reason) for k, v in imports.items()
            }
        )

    def _region_slice(
        self, tensor: pb.SharedTensor, local: bool, descriptors: Sequence[int], caller: Hashable
    ) -> RegionSlice:
        layout = tensor.offset, dtype_from_proto(tensor.name, tensor.dtype), tuple(tensor.shape)
        if tensor.HasField("segment"):
            require_local(local)
            return RegionSlice(open_segment(tensor.segment, self._named_shm, caller), *layout)
        if not tensor.HasField("descriptor"):
            raise InvalidArgumentError(f"tensor {tensor.name!r} needs a descriptor or a segment, got neither")
        if tensor.descriptor >= len(descriptors):
            raise InvalidArgumentError(
                f"tensor {tensor.name!r} uses descriptor {tensor.descriptor}, but {len(descriptors)} came "
                "with the request; descriptors travel only on the local socket"
            )
        return slice_in_descriptor(descriptors[tensor.descriptor], *layout, caller)
