"""Texts into token ids, sorted by length into sub-batches that need little padding."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from tokenizers import CompiledTokenizer, Encoding, Truncation

from clinfer import strings
from clinfer.errors import InvalidArgumentError, ResourceExhaustedError
from clinfer.tensor_info import Array, TensorInfo
from clinfer_server.media.limits import MAX_TEXT_BYTES, MAX_TEXTS
from clinfer_server.media.preprocessor import (
    TEXT,
    TEXT_PAIR,
    TRUNCATE,
    Preprocessed,
    Preprocessor,
    holds_strings,
)

_SUB_BATCH_ROWS, _SUB_BATCH_TOKENS = 64, 2048
"""Other callers wait for a sub-batch. The batcher joins sub-batches where that is quicker on the device."""
_PADDING_SHARE, _PADDING_TOKENS = 1 / 16, 16
"""A sub-batch may have the larger of these. The second is about what a run of its own costs on a CPU."""
_QUICK_TEXTS, _QUICK_CHARACTERS = 32, 4096


@dataclass(frozen=True)
class Tokenization:
    tokenizer: CompiledTokenizer
    max_length: int
    """In tokens, with the special ones."""
    pad_id: int = 0
    truncation_side: Literal["left", "right"] = "right"
    prompt: str = ""


class TextPreprocessor(Preprocessor):
    def __init__(self, tokenization: Tokenization, inputs: Mapping[str, TensorInfo]) -> None:
        """`inputs` are the model's, by transformers' names for them."""
        super().__init__(TEXT, TEXT_PAIR, TRUNCATE)
        self._tokenization, self._inputs = tokenization, inputs
        rows, length = inputs["input_ids"].shape or (None, None)
        self._max_rows = rows if isinstance(rows, int) else _SUB_BATCH_ROWS
        self._fixed_length = length if isinstance(length, int) else None
        self._max_length = min(tokenization.max_length, self._fixed_length or tokenization.max_length)
        self._truncation = Truncation(self._max_length, "longest_first", tokenization.truncation_side)

    def is_quick(self, inputs: Mapping[str, Any]) -> bool:
        arrays = [value for value in inputs.values() if holds_strings(value)]
        return all(x.size <= _QUICK_TEXTS and sum(map(len, x.flat)) <= _QUICK_CHARACTERS for x in arrays)

    def _preprocess(self, inputs: Mapping[str, Any], may_split: bool) -> Preprocessed:
        encodings = self._encode(inputs)
        lengths = [len(encoding) for encoding in encodings]
        self._check_lengths(lengths)
        token_count = np.array(lengths, np.int32)
        if not may_split or len(lengths) == 1:
            return Preprocessed([self._sub_batch(encodings)], None, token_count)
        order = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
        padded = [self._fixed_length or lengths[index] for index in order]
        groups = split_by_length(padded, self._max_rows, may_pad="attention_mask" in self._inputs)
        sub_batches = [self._sub_batch([encodings[index] for index in order[group]]) for group in groups]
        return Preprocessed(sub_batches, np.array(order, np.int32), token_count)

    def _encode(self, inputs: Mapping[str, Any]) -> list[Encoding]:
        texts: Sequence[Any] = [self._tokenization.prompt + text for text in _texts(TEXT, inputs[TEXT])]
        if TEXT_PAIR in inputs:
            texts = _pairs(texts, _texts(TEXT_PAIR, inputs[TEXT_PAIR]))
        truncation = self._truncation if TRUNCATE in inputs and _flag(inputs[TRUNCATE]) else None
        try:
            return self._tokenization.tokenizer.encode_batch(texts, padding=None, truncation=truncation)
        except ValueError as error:
            raise InvalidArgumentError(f"the tokenizer refuses this text: {str(error)[:200]}") from None

    def _check_lengths(self, lengths: list[int]) -> None:
        if (longest := max(lengths)) > self._max_length:
            raise InvalidArgumentError(
                f"text {lengths.index(longest)} is too long: it has {longest:,} tokens, and the model takes "
                f"{self._max_length:,}; shorten it, or set {TRUNCATE!r} to have it cut"
            )
        if 0 in lengths:
            raise InvalidArgumentError(f"text {lengths.index(0)} has no tokens, and the model needs one")

    def _sub_batch(self, encodings: Sequence[Encoding]) -> dict[str, Array]:
        """Padded on the right, where each text has the positions that it has alone."""
        lengths = np.array([len(encoding) for encoding in encodings])
        positions = np.arange(self._fixed_length or lengths.max())
        mask = positions < lengths[:, None]
        if "attention_mask" not in self._inputs and not (self._fixed_length or mask.all()):
            raise InvalidArgumentError(
                "the model has no attention mask, so take the outputs of a list inline"
            )
        sub_batch = {}
        for role, info in self._inputs.items():
            sub_batch[info.name] = array = np.zeros(mask.shape, info.dtype)
            if role == "input_ids":
                array[...] = self._tokenization.pad_id
                array[mask] = [token for encoding in encodings for token in encoding.ids]
            elif role == "token_type_ids":
                array[mask] = [kind for encoding in encodings for kind in encoding.type_ids]
            else:
                array[...] = mask if role == "attention_mask" else positions
        return sub_batch


def split_by_length(lengths: Sequence[int], max_rows: int, *, may_pad: bool) -> Iterator[slice]:
    """Runs of these lengths, which descend. Each run is padded to its first."""
    start = padding = 0
    for index, length in enumerate(lengths):
        rows, padding = index + 1 - start, padding + lengths[start] - length
        tokens = rows * lengths[start]
        allowed = max(tokens * _PADDING_SHARE, _PADDING_TOKENS) if may_pad else 0
        if rows > 1 and (rows > max_rows or tokens > _SUB_BATCH_TOKENS or padding > allowed):
            yield slice(start, index)
            start, padding = index, 0
    yield slice(start, len(lengths))


def _texts(name: str, value: Any) -> list[str]:
    """Any shape will do: Triton's clients often send [n, 1]."""
    if not holds_strings(value):
        raise InvalidArgumentError(f"input {name!r}: expected strings, sent inline")
    if not value.size:
        raise InvalidArgumentError(f"input {name!r} holds no text")
    _check_limits(value.size, 0)
    _check_limits(value.size, strings.utf8_bytes(name, value))
    texts: list[str] = value.ravel().tolist()
    return texts


def _pairs(texts: Sequence[str], others: Sequence[str]) -> list[tuple[str, str]]:
    if len(texts) == 1:
        _check_limits(len(others), len(texts[0].encode()) * len(others))
        return [(texts[0], other) for other in others]
    if len(texts) != len(others):
        raise InvalidArgumentError(
            f"{TEXT_PAIR!r} has {len(others)} texts, so {TEXT!r} needs as many or one; got {len(texts)}"
        )
    return list(zip(texts, others, strict=True))


def _check_limits(count: int, size: int) -> None:
    if count > MAX_TEXTS or size > MAX_TEXT_BYTES:
        given = f"{count:,} texts" if count > MAX_TEXTS else f"{size:,} bytes"
        raise ResourceExhaustedError(
            f"a request may have {MAX_TEXTS:,} texts of {MAX_TEXT_BYTES:,} bytes in all, got {given}"
        )


def _flag(value: object) -> bool:
    if not (isinstance(value, np.ndarray) and value.dtype == bool and value.size == 1):
        raise InvalidArgumentError(f"input {TRUNCATE!r}: expected one bool, sent inline")
    return bool(value.item())
