"""What turns a request's text or images into tensors, in a front end or in the engine's process."""

import pickle
import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from clinfer.errors import DeadlineExceededError, InvalidArgumentError, UnavailableError
from clinfer.retention import Retention
from clinfer.tensor_info import Array, TensorInfo
from clinfer_server.backends.cancellation import Cancelled, check_wanted

TEXT, TEXT_PAIR, TRUNCATE, IMAGE = "text", "text_pair", "truncate", "image"
EMBEDDING, SCORE, TOKEN_COUNT = "embedding", "score", "token_count"
FAILURE = "failure"
"""The only input of a request that a front end failed to preprocess. It holds the error."""


class Preprocessed(NamedTuple):
    """A request in sub-batches, each of which has the inputs of one run."""

    sub_batches: Sequence[Mapping[str, Any]]
    order: Array | None = None
    """For each of the sub-batches' rows in turn, its place in the request. None if they are in order."""
    token_count: Array | None = None

    def flattened(self) -> dict[str, Any]:
        """As the inputs of one workload."""
        flat = {
            f"{index}/{name}": x
            for index, sub_batch in enumerate(self.sub_batches)
            for name, x in sub_batch.items()
        }
        return flat | {name: x for name, x in zip(self._fields[1:], self[1:], strict=True) if x is not None}

    @classmethod
    def from_flat(cls, flat: Mapping[str, Any]) -> "Preprocessed":
        sub_batches: dict[str, dict[str, Any]] = {}
        for key, value in flat.items():
            index, is_in_sub_batch, name = key.partition("/")
            if is_in_sub_batch:
                sub_batches.setdefault(index, {})[name] = value
        return cls(list(sub_batches.values()), *map(flat.get, cls._fields[1:]))


class Preprocessor(ABC):
    """Thread-safe. A front end gets a pickled copy."""

    def __init__(self, name: str, *optional: str) -> None:
        self.id = secrets.token_hex(8)
        self.input = TensorInfo(name, np.dtype(object), ("batch",))
        self._names = (name, *optional)

    @cached_property
    def pickled(self) -> bytes:
        return pickle.dumps(self, pickle.HIGHEST_PROTOCOL)

    def __call__(self, inputs: Mapping[str, Any], *, may_split: bool) -> Preprocessed:
        self.check_names(inputs)
        return self._preprocess(inputs, may_split)

    def check_names(self, inputs: Mapping[str, Any]) -> None:
        if unknown := [name for name in inputs if name not in self._names]:
            raise InvalidArgumentError(
                f"a request with {self.input.name!r} has no input {unknown[0][:200]!r}; "
                f"expected one of {list(self._names)}"
            )

    @abstractmethod
    def is_quick(self, inputs: Mapping[str, Any]) -> bool:
        """Whether preprocessing may hold up a thread that reads requests. It raises nothing."""

    @abstractmethod
    def _preprocess(self, inputs: Mapping[str, Any], may_split: bool) -> Preprocessed: ...


class StalePreprocessorError(UnavailableError):
    """Tells a front end to preprocess a request again, with the network's present preprocessor if any."""

    def __init__(self, preprocessor_id: str = "", pickled: bytes | None = None) -> None:
        super().__init__(preprocessor_id, pickled)
        self.id, self.pickled = preprocessor_id, pickled


def holds_strings(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.hasobject


def may_split(outputs: Mapping[str, object], retention: Retention | None) -> bool:
    """Whether a request may take several runs: not if an output goes to shared memory or is kept."""
    return not (any(outputs.values()) or (retention and (retention.keep or retention.step)))


def check_in_time(cancelled: Cancelled | None, deadline: float) -> None:
    """For a request that may have waited for a thread."""
    check_wanted(cancelled)
    if monotonic() >= deadline:
        raise DeadlineExceededError("the deadline passed before the request was preprocessed")


def preprocessing_threads() -> ThreadPoolExecutor:
    """Pillow and tokenizers release the GIL for most of their work, so a process has use for a few."""
    return ThreadPoolExecutor(4, "clinfer-preprocessing")
