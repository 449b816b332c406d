"""Region slices, and tensor views: slices with a shape, which keep each backend's import of their memory."""

import math
import mmap
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from clinfer.descriptions import Shape
from clinfer.errors import InvalidArgumentError
from clinfer.tensor_info import Array, DType
from clinfer.wire.workloads import check_shape
from clinfer_server.backends.protocol import Backend, DmaBufTensor, HostTensor, ImportedDmaBuf
from clinfer_server.runtime.memory.dma_bufs import DmaBufRange
from clinfer_server.runtime.memory.regions import (
    Region,
    Registration,
    allocate_region,
    check_fit,
    map_descriptor,
    region_over,
)

Extent = tuple[tuple[int, int], int, int]
"""A file, and the first byte and the end of a range in it."""

_KEPT_VIEWS = 32


@dataclass(frozen=True, eq=False)
class RegionSlice:
    """A tensor at a byte offset in a region. With no shape, it is room for an output of `size` bytes."""

    region: Region
    offset: int
    dtype: DType
    shape: Shape | None
    size: int | None = None
    extent: Extent = field(init=False)

    def __post_init__(self) -> None:
        if self.dtype.hasobject:
            raise InvalidArgumentError("shared memory holds numbers; send strings inline")
        size = self.size or 0
        if self.shape is not None:
            size = _byte_size(self.dtype, self.shape)
            if self.size is not None and self.size < size:
                raise InvalidArgumentError(
                    f"{self.dtype} {list(self.shape)} needs {size} bytes, got a window of {self.size}"
                )
        check_fit(self.offset, self.size or size, self.region.size)
        start = self.region.start + self.offset
        object.__setattr__(self, "extent", (self.region.file, start, start + size))

    @property
    def registration(self) -> Registration | None:
        return self.region.registration

    def as_view(self) -> "TensorView":
        """A view of the slice for one call, which later calls may reuse."""
        key, recent = (self.offset, self.dtype, self.shape), self.region.recent
        view = recent.get(key)
        if view is None:
            if len(recent) >= _KEPT_VIEWS:
                recent.clear()
            view = recent[key] = self.new_view()
        return view

    def new_view(self) -> "TensorView":
        return DmaBufView(self) if self.region.dma_buf else TensorView(self)

    def fit(self, name: str, shape: Shape) -> "TensorView":
        """The start of this slice, as the output `name` now that its shape is known."""
        if (needed := _byte_size(self.dtype, shape)) > (self.size or 0):
            raise InvalidArgumentError(
                f"output {name!r} has shape {list(shape)}: expected room for {needed} bytes, got {self.size}"
            )
        return RegionSlice(self.region, self.offset, self.dtype, shape).as_view()


class TensorView:
    """A region slice that is ready for runs. The backends' imports close when the last reference goes."""

    def __init__(self, region_slice: RegionSlice, whole: "TensorView | None" = None) -> None:
        """A view of the start of `whole` shares its imports."""
        if region_slice.shape is None:
            raise InvalidArgumentError("a tensor in shared memory needs a shape")
        self.dtype = region_slice.dtype
        self.shape = region_slice.shape
        self.extent = region_slice.extent
        self.nbytes = self.extent[2] - self.extent[1]
        self.segment = region_slice.region.segment
        self.registration = region_slice.registration
        self.mapped = region_slice.region.memory is not None
        self.is_warm = False
        self._offset, self._whole = region_slice.offset, whole
        self._tensors: dict[Backend, HostTensor] = {}
        self._reasons: dict[Backend, str] = {}
        if region_slice.region.memory is not None:
            self.array: Array = np.ndarray(
                self.shape, self.dtype, region_slice.region.memory, region_slice.offset
            )

    def on(self, backend: Backend) -> HostTensor:
        """The mapped memory, imported by the backend if it can be."""
        return self._tensors.get(backend) or self._import(backend)

    def in_host_memory(self) -> "TensorView":
        """A view whose `array` holds the tensor now."""
        return self

    def copy_reason(self, backend: Backend) -> str:
        """Why the backend has to copy this memory, or "" if it does not."""
        if not self.mapped:
            return "named segments are read and written through a copy (--named-shm copy)"
        self.on(backend)
        return self._reasons.get(backend, "")

    def fit(self, name: str, shape: Shape) -> "TensorView":
        if shape != self.shape:
            raise InvalidArgumentError(
                f"output {name!r}: expected shape {shape} for these inputs, got memory of shape {self.shape}."
                " If its size depends on the inputs' values, take it inline"
            )
        return self

    def checked(self) -> "TensorView":
        """Itself, if its named segment is still whole."""
        if self.segment:
            self.segment.check(self._offset + self.nbytes)
        return self

    def map_pages(self) -> None:
        """Prefault the pages: a fault costs more than a simple kernel spends on the page."""
        self.array.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE].sum()

    def read_into(self, array: Array) -> None:
        """For a named segment that is not mapped."""
        assert self.segment
        self.segment.read(self._offset, array)

    def write(self, result: Array) -> Array:
        if self.mapped:
            self.array[...] = result
            return self.array
        assert self.segment
        self.segment.write(self._offset, result)
        return result

    def _import(self, backend: Backend) -> HostTensor:
        if self._whole and self.nbytes:
            self._reasons[backend] = self._whole.copy_reason(backend)
            return HostTensor(self.array, self._whole.on(backend).imported)
        imported = backend.import_memory(self.array) if self.nbytes else "it is empty"
        if isinstance(imported, str):
            self._reasons[backend] = imported
            return self._tensors.setdefault(backend, HostTensor(self.array))
        weakref.finalize(self, imported.close).atexit = False
        return self._tensors.setdefault(backend, HostTensor(self.array, imported))


class DmaBufView(TensorView):
    """A tensor in a dma-buf. Its `array` is staging memory, which holds the tensor only after a copy.

    A request's lease has the dma-buf to itself, so no other uses the staging memory or the imports.
    """

    def __init__(self, region_slice: RegionSlice) -> None:
        super().__init__(region_slice)
        self.dma_buf = cast(DmaBufRange, region_slice.region.dma_buf)
        self._staging = TensorView(slice_over(self.array))
        self._imports: dict[Backend, ImportedDmaBuf | str] = {}

    def on(self, backend: Backend) -> HostTensor:
        if imported := self.import_for_run(backend):
            self.dma_buf.check_fences(writes=False)
            return HostTensor(self.array, imported)
        return self.in_host_memory().on(backend)

    def import_for_run(self, backend: Backend) -> ImportedDmaBuf | None:
        """None if this run has to copy."""
        imported = self._import_dma_buf(backend)
        return None if isinstance(imported, str) or not imported.is_verified() else imported

    def is_bound_in_place(self, tensor: HostTensor, backend: Backend) -> bool:
        return tensor.imported is self._imports.get(backend, "")

    def in_host_memory(self) -> TensorView:
        self.dma_buf.copy_to_staging()
        return self._staging

    def copy_reason(self, backend: Backend) -> str:
        imported = self._import_dma_buf(backend)
        return imported if isinstance(imported, str) else ""

    def write(self, result: Array) -> Array:
        self.array[...] = result
        self.dma_buf.copy_from_staging()
        return self.array

    def _import_dma_buf(self, backend: Backend) -> ImportedDmaBuf | str:
        if backend not in self._imports:
            source = self.dma_buf
            tensor = DmaBufTensor(source.descriptor, source.offset, self.array, source.copy_to_staging)
            imported = self._imports[backend] = cast(ImportedDmaBuf | str, backend.import_memory(tensor))
            if not isinstance(imported, str):
                weakref.finalize(self, imported.close).atexit = False
        return self._imports[backend]


class BoundaryBuffers:
    """Importable memory for the tensors that pass between stages, kept from run to run. One run at a time."""

    def __init__(self) -> None:
        self._buffers: dict[str, tuple[Region, TensorView]] = {}

    def take(self, name: str, dtype: DType, shape: Shape) -> TensorView:
        """Every shape uses the start of one import: a device can pin a page only once, and slowly."""
        size = _byte_size(dtype, shape)
        if name not in self._buffers or self._buffers[name][0].size < size:
            region = allocate_region(1 << size.bit_length())
            self._buffers[name] = (
                region,
                TensorView(RegionSlice(region, 0, np.dtype(np.uint8), (region.size,))),
            )
        region, whole = self._buffers[name]
        return TensorView(RegionSlice(region, 0, dtype, shape), whole)


def allocate_view(dtype: DType, shape: Shape) -> TensorView:
    """A tensor in new, importable memory of the runtime's own."""
    return TensorView(RegionSlice(allocate_region(max(_byte_size(dtype, shape), 1)), 0, dtype, shape))


def slice_over(array: Array) -> RegionSlice:
    """An array of this process as a region slice. It is used in place, so it cannot be rearranged first."""
    if not array.flags.c_contiguous or not array.dtype.isnative or array.dtype.hasobject:
        raise InvalidArgumentError(
            "an imported array must hold numbers in C order and native byte order, "
            f"got {array.dtype.str} with strides {array.strides}; pass it to run() instead"
        )
    return RegionSlice(region_over(array), 0, array.dtype, array.shape)


def slice_in_descriptor(
    descriptor: int, offset: int, dtype: DType, shape: Shape, caller: Hashable = None
) -> RegionSlice:
    """Only the tensor is mapped, so the slices of one large block do not each count as the whole."""
    return RegionSlice(map_descriptor(descriptor, offset, _byte_size(dtype, shape), caller), 0, dtype, shape)


def _byte_size(dtype: DType, shape: Shape) -> int:
    return math.prod(check_shape("a tensor in shared memory", shape)) * dtype.itemsize
