"""Every failure that clinfer reports. Each class stands for one gRPC status."""


class Error(Exception):
    """The base of all clinfer failures; the message names the cause and what to do."""


class InvalidArgumentError(Error):
    """A request does not fit the network: a wrong name, type, shape, size or index."""


class InvalidModelError(InvalidArgumentError):
    """A model is damaged, inconsistent, or not a model."""


class ExternalWeightsError(InvalidModelError):
    """An uploaded model keeps weights in other files, which the server will not look for."""


class UnsupportedError(Error):
    """A valid model needs something that none of the chosen backends can do."""


class NotFoundError(Error):
    """No such network, import, device tensor, sequence or device."""


class ResourceExhaustedError(Error):
    """A stated limit or the device's memory would be exceeded."""


class DeviceError(Error):
    """The OpenCL driver failed."""


class DeadlineExceededError(Error):
    """A request's deadline passed before it was answered."""


class CancelledError(Error):
    """The caller gave a request up before it ran."""


class PermissionDeniedError(Error):
    """The server's settings do not allow this."""


class UnauthenticatedError(Error):
    """The server asks for a token, and got none or another."""


class UnavailableError(Error):
    """The server cannot be reached, or the client can no longer be used."""


class InternalError(Error):
    """A fault in clinfer itself. The server's log has the details."""
