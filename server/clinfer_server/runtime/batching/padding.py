"""Pads the requests of a batch with zeros to the longest, and cuts their outputs back."""

from collections.abc import Sequence

import numpy as np

from clinfer.runtime_api import Outputs
from clinfer.tensor_info import Array
from clinfer_server.passes.length_axis import LengthProof, RequestSizes


class Padding:
    def __init__(self, proof: LengthProof, requests: Sequence[RequestSizes]) -> None:
        self.inputs = proof.inputs
        self._proof = proof
        self._requests = requests
        self._longest = max(requests, key=lambda request: request.length)

    @property
    def fits(self) -> bool:
        return all(request.fits_in(self._longest) for request in self._requests)

    def join(self, name: str, parts: Sequence[Array], batch_axis: int) -> Array:
        length_axis, shape = self.inputs[name], list(parts[0].shape)
        shape[batch_axis] = sum(part.shape[batch_axis] for part in parts)
        shape[length_axis] = self._longest.length
        joined = np.zeros(shape, parts[0].dtype)
        place, first = [slice(None)] * len(shape), 0
        for part in parts:
            place[batch_axis] = slice(first, first := first + part.shape[batch_axis])
            place[length_axis] = slice(part.shape[length_axis])
            joined[tuple(place)] = part
        return joined

    def row_inputs(self, rows: Sequence[int]) -> dict[str, Array]:
        return self._proof.row_inputs(self._requests, rows, self._longest)

    def cut(self, request: int, outputs: Outputs) -> None:
        """Replace each of that request's outputs by a view without the padding."""
        for name, place in self._requests[request].outputs.items():
            outputs[name] = outputs[name][place]
