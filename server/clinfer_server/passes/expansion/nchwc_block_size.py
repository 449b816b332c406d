"""Refuses an NCHWc model that was saved on a processor with another block size.

No field says which size a file has, and weights read with the wrong one give wrong results. But trained
filters, channels and taps each have a scale of their own, which the wrong size shuffles away.
"""

import math
from collections.abc import Sequence

import numpy as np

from clinfer.errors import UnsupportedError
from clinfer.tensor_info import Array
from clinfer_server.graph import Graph
from clinfer_server.graph.inference.onnxruntime_schemas import onnxruntime_block_size
from clinfer_server.graph.structure import all_nodes, constants_by_name
from clinfer_server.passes.expansion.nchwc import DOMAIN, plain_weights

_BLOCK_SIZES = (8, 16)
_LEAST_RATIO = 1.25
"""Trained networks score about twice as high with their own size."""
_LEAST_DEVIATIONS = 6
"""So that chance does not refuse weights that have no structure."""


def check_block_size(graph: Graph) -> None:
    constants = constants_by_name(graph)
    names = {node.inputs[1] for node in all_nodes(graph) if node.domain == DOMAIN and node.inputs[1:]}
    weights = [each for name in names if (each := constants.get(name)) is not None]
    weights = [each for each in weights if each.ndim == 4 and each.size]
    if weights and not _suits(weights, onnxruntime_block_size()):
        raise UnsupportedError(
            "ONNX Runtime saved this model at ORT_ENABLE_ALL, with weights laid out for a processor of "
            "another vector width. Use the original model, or save it at ORT_ENABLE_EXTENDED"
        )


def _suits(weights: Sequence[Array], block: int) -> bool:
    if not block or (own := _score(weights, block)) is None:
        return False
    scales = sum(sum(each.shape[:2]) + math.prod(each.shape[2:]) for each in weights)
    limit = _LEAST_RATIO * own + _LEAST_DEVIATIONS * math.sqrt(4 * scales)
    return not any((_score(weights, other) or 0) > limit for other in _BLOCK_SIZES if other != block)


def _score(weights: Sequence[Array], block: int) -> float | None:
    """None if the shapes do not fit the block size."""
    if any(each.shape[0] % block or (each.shape[1] > block and each.shape[1] % block) for each in weights):
        return None
    return sum(_explained_variance(plain_weights(each, block)) for each in weights)


def _explained_variance(weights: Array) -> float:
    """An analysis of variance of the magnitudes by filter, channel and tap. Chi-squared for random ones."""
    sizes = np.abs(weights, dtype=np.float64).reshape(*weights.shape[:2], -1)
    with np.errstate(all="ignore"):
        means = [sizes.mean(axis=others) for others in ((1, 2), (0, 2), (0, 1))]
        share = sum(each.var() for each in means) / sizes.var()
    return float(sizes.size * share) if np.isfinite(share) else 0.0
