"""What a loaded network needs in order to take text or images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from clinfer.descriptions import NetworkInfo
from clinfer.tensor_info import TensorInfo
from clinfer_server.media.preprocessor import EMBEDDING, TEXT, TOKEN_COUNT, Preprocessor

if TYPE_CHECKING:
    from clinfer_server.media.resizer import Resizer


@dataclass(frozen=True)
class Processing:
    preprocessor: Preprocessor
    resizer: "Resizer | None" = None

    def described(self, bare: NetworkInfo) -> NetworkInfo:
        """The network as its callers see it."""
        outputs: Sequence[TensorInfo] = bare.outputs
        if self.preprocessor.input.name == TEXT:
            embedding = [info for info in outputs if info.name == EMBEDDING]
            outputs = [*(embedding or outputs), TensorInfo(TOKEN_COUNT, np.dtype(np.int32), ("batch",))]
        return replace(
            bare,
            inputs=[self.preprocessor.input],
            outputs=outputs,
            bare_inputs=bare.inputs,
            bare_outputs=bare.outputs,
        )
