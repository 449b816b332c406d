"""The best classes of an output that has labels."""

from typing import NamedTuple

import numpy as np

from clinfer.tensor_info import Array, Labels

_BEST = 5


class Class(NamedTuple):
    label: str
    score: float | None = None


def best_classes(labels: Labels, array: Array) -> list[list[Class]]:
    """For each row of scores, the highest first; or for each class number, its class."""

    def name(index: int) -> str:
        return str(labels[index]) if 0 <= index < len(labels) else f"class {index}"

    if array.dtype.kind not in "fiu" or not array.size:
        return []
    # Scores may be quantised, and then they are in bytes.
    if array.dtype.kind == "f" or (array.itemsize == 1 and array.shape[-1:] == (len(labels),)):
        rows = array.reshape(-1, *array.shape[-1:] or [1])
        best = np.argsort(-rows.astype(float), kind="stable")[:, :_BEST].tolist()
        return [[Class(name(i), row[i].item()) for i in order] for row, order in zip(rows, best, strict=True)]
    return [[Class(name(number))] for number in array.ravel().tolist()]
