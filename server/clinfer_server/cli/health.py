"""The command `clinfer health`."""

from typing import Annotated

from clinfer import defaults
from clinfer.errors import UnavailableError
from clinfer_server.cli import options
from clinfer_server.cli.options import option


def health(
    address: options.Address = defaults.ADDRESS,
    timeout: Annotated[float, option("timeout", "Seconds to wait for the answer.", min=0, max=86400)] = 5,
) -> None:
    """Exit with 0 if a server is ready, and with 1 if it is not. It needs no token."""
    import grpc
    from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
    from grpc_health.v1.health_pb2_grpc import HealthStub

    from clinfer.remote.channel import open_channel
    from clinfer.wire.status import from_rpc_error

    with open_channel(address) as channel:
        try:
            reply = HealthStub(channel).Check(HealthCheckRequest(), timeout=timeout)  # type: ignore[attr-defined]
        except grpc.RpcError as error:
            raise from_rpc_error(error, address) from None
    if reply.status != HealthCheckResponse.SERVING:
        raise UnavailableError(f"the server at {address} is starting or stopping")
    print("ready")
