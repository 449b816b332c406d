"""The clinfer client. Start with `clinfer.connect`."""

from importlib import import_module
from typing import TYPE_CHECKING

from clinfer.errors import CancelledError as CancelledError
from clinfer.errors import DeadlineExceededError as DeadlineExceededError
from clinfer.errors import DeviceError as DeviceError
from clinfer.errors import Error as Error
from clinfer.errors import ExternalWeightsError as ExternalWeightsError
from clinfer.errors import InternalError as InternalError
from clinfer.errors import InvalidArgumentError as InvalidArgumentError
from clinfer.errors import InvalidModelError as InvalidModelError
from clinfer.errors import NotFoundError as NotFoundError
from clinfer.errors import PermissionDeniedError as PermissionDeniedError
from clinfer.errors import ResourceExhaustedError as ResourceExhaustedError
from clinfer.errors import UnauthenticatedError as UnauthenticatedError
from clinfer.errors import UnavailableError as UnavailableError
from clinfer.errors import UnsupportedError as UnsupportedError

if TYPE_CHECKING:
    from clinfer import aio as aio
    from clinfer.binding import Binding as Binding
    from clinfer.client import Client as Client
    from clinfer.descriptions import Import as Import
    from clinfer.descriptions import NetworkInfo as NetworkInfo
    from clinfer.device_tensor import DeviceTensor as DeviceTensor
    from clinfer.dma_buf import DmaBuf as DmaBuf
    from clinfer.graph import Graph as Graph
    from clinfer.network import Network as Network
    from clinfer.profile import Profile as Profile
    from clinfer.remote.api import connect as connect
    from clinfer.sequence import Sequence as Sequence
    from clinfer.shared_memory import SharedMemory as SharedMemory
    from clinfer.shared_memory import SharedTensor as SharedTensor
    from clinfer.tensor_info import TensorInfo as TensorInfo

__version__ = "0.1.0"

# These need NumPy and gRPC, which are slow to import, so each is imported when it is first used.
_MODULE_OF = {
    "Binding": "binding",
    "Client": "client",
    "DeviceTensor": "device_tensor",
    "DmaBuf": "dma_buf",
    "Graph": "graph",
    "Import": "descriptions",
    "Network": "network",
    "NetworkInfo": "descriptions",
    "Profile": "profile",
    "Sequence": "sequence",
    "SharedMemory": "shared_memory",
    "SharedTensor": "shared_memory",
    "TensorInfo": "tensor_info",
    "connect": "remote.api",
}


def __getattr__(name: str) -> object:
    if name == "aio":
        return import_module("clinfer.aio")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'clinfer' has no attribute {name!r}")
    return getattr(import_module(f"clinfer.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_MODULE_OF, "aio"]
