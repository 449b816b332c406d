"""The transfer functions. Importing this package registers them all."""

from clinfer_server.passes.batch_axis.transfer import compute, control_flow, movement  # noqa: F401
from clinfer_server.passes.batch_axis.transfer.context import TRANSFER_FUNCTIONS, Signature, TransferContext
from clinfer_server.passes.batch_axis.transfer.row_numbers import is_non_negative, transfer_row_numbers
from clinfer_server.passes.batch_axis.transfer.shape_arithmetic import evaluate

__all__ = [
    "TRANSFER_FUNCTIONS",
    "Signature",
    "TransferContext",
    "evaluate",
    "is_non_negative",
    "transfer_row_numbers",
]
