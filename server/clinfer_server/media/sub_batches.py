"""Joins a request's resized images into runs, and the outputs of its runs into one answer."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from clinfer.errors import InvalidArgumentError
from clinfer.tensor_info import Array

Tensors = Mapping[str, Array]


def rows_of(sub_batch: Tensors) -> int:
    return len(next(iter(sub_batch.values())))


def regrouped(sub_batches: Sequence[Tensors], max_rows: int) -> Iterator[Tensors]:
    """The same rows in order, in sub-batches of up to `max_rows`. Rows of different shapes stay apart."""
    if len(sub_batches) == 1 and rows_of(sub_batches[0]) <= max_rows:
        yield sub_batches[0]
        return
    for _, group in itertools.groupby(
        sub_batches, lambda sub_batch: [x.shape[1:] for x in sub_batch.values()]
    ):
        alike = list(group)
        whole = {name: np.concatenate([sub_batch[name] for sub_batch in alike]) for name in alike[0]}
        for start in range(0, rows_of(whole), max_rows):
            yield {name: array[start : start + max_rows] for name, array in whole.items()}


def joined(results: Sequence[Tensors], rows: Sequence[int], order: Array | None) -> dict[str, Array]:
    """Each output with a row for each text or image, in the request's order. Zeros pad the shorter rows."""
    if len(results) == 1 and order is None:
        return dict(results[0])
    places = np.split(np.arange(sum(rows)) if order is None else order, np.cumsum(rows[:-1], dtype=int))
    outputs = {}
    for name, first in results[0].items():
        arrays = [result[name] for result in results]
        if any(x.shape[:1] != (n,) or x.ndim != first.ndim for x, n in zip(arrays, rows, strict=True)):
            raise InvalidArgumentError(f"output {name!r} has no row for each item; send them one at a time")
        sizes = [max(each) for each in zip(*(x.shape[1:] for x in arrays), strict=True)]
        outputs[name] = whole = np.full((sum(rows), *sizes), "" if first.dtype.hasobject else 0, first.dtype)
        for array, place in zip(arrays, places, strict=True):
            index: tuple[Any, ...] = (place, *map(slice, array.shape[1:]))
            whole[index] = array
    return outputs
