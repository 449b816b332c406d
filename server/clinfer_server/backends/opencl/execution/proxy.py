"""A network's inputs and outputs as kernels see them: its own buffer, or memory that was imported."""

from clinfer.tensor_info import TensorInfo
from clinfer_server.backends.opencl.device.buffers import Imported, Memory
from clinfer_server.backends.opencl.device.device_context import DeviceContext
from clinfer_server.backends.protocol import HostTensor


def grown(context: DeviceContext, memory: Memory, size: int) -> Memory:
    """Memory of at least that size. With room to spare it grows by a quarter or more, so that inputs which
    get a little longer each time seldom need a new buffer."""
    if size <= memory.size:
        return memory
    ample = max(size, min(memory.size * 5 // 4, context.device.handle.max_mem_alloc_size))
    has_room = context.memory.used + ample <= context.memory.limit // 2
    return memory.at_least(context, ample if has_room else size)


class ImportLocks:
    """Non-blocking locks on the imports that one run is using.

    OpenCL does not define a buffer that two queues use at once, nor two buffers over the same memory.
    """

    def __init__(self, context: DeviceContext) -> None:
        self._holders: dict[Imported, object] = context.import_holders
        self._held: list[Imported] = []

    def acquire(self, memory: Imported) -> bool:
        """False if it has to be copied. Runs lock before they look for overlaps, so a race is seen."""
        if self._holders.setdefault(memory, self) is not self:
            return False
        if memory in self._held:
            return True
        for other in self._holders.copy():
            if other is not memory and other.start < memory.end and memory.start < other.end:
                del self._holders[memory]
                return False
        self._held.append(memory)
        return True

    def release(self) -> None:
        while self._held:
            del self._holders[self._held.pop()]


class Proxy:
    """Stands for one input or output. Binding it to other memory changes only kernel arguments."""

    def __init__(self, context: DeviceContext, info: TensorInfo) -> None:
        self._context, self._declared = context, info
        self._shape: tuple[int, ...] | None = None
        self.own: Memory | None = None
        self.memory: Memory | None = None

    @property
    def info(self) -> TensorInfo:
        """The bound tensor's shape, type and quantisation."""
        declared = self._declared
        shape = declared.shape if self._shape is None else self._shape
        return TensorInfo(declared.name, declared.dtype, shape, declared.quantization)

    def bind(self, tensor: HostTensor, locks: ImportLocks) -> Memory:
        """Use the tensor's import if it can be locked, or else the proxy's own buffer."""
        array, imported, _ = tensor
        self._shape, size = array.shape, array.nbytes
        if isinstance(imported, Imported):
            if locks.acquire(imported):
                self.memory = imported
                return imported
            size = size or imported.size  # working memory has no array, since none of it goes to the host
        own = self.own or Memory(self._context.allocate(size))
        self.memory = self.own = grown(self._context, own, size)
        return self.memory
