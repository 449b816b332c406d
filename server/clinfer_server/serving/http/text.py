"""Embeddings in OpenAI's form, and reranking in the form that Cohere and Jina share."""

import base64
from abc import ABC, abstractmethod
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AliasChoices, BeforeValidator, Field

from clinfer.errors import InvalidArgumentError
from clinfer.tensor_info import Array
from clinfer.wire.fields import Buffer
from clinfer_server.serving.failures import public
from clinfer_server.serving.http.replies import dumps, elements
from clinfer_server.serving.http.requests import Schema, read_json
from clinfer_server.serving.workload import Result, Workload

MAX_TEXTS = 2048
"""In a request, as at OpenAI."""


def _texts(given: object) -> object:
    """Token ids are those of the caller's tokenizer, and would mean other words to this model."""
    if isinstance(given, list) and given and isinstance(given[0], int | list):
        raise ValueError(
            "expected text, got token ids; with LangChain's OpenAIEmbeddings, "
            "pass check_embedding_ctx_length=False"
        )
    return [given] if isinstance(given, str) else given


def _document(given: object) -> object:
    return given["text"] if isinstance(given, dict) and "text" in given else given


_Some = Field(min_length=1, max_length=MAX_TEXTS, fail_fast=True)


class _TextRequest(Schema, ABC):
    model: str
    truncate: bool = Field(False, validation_alias=AliasChoices("truncate", "truncation"))

    @abstractmethod
    def workload(self) -> Workload: ...

    @abstractmethod
    def answer(self, output: Array, tokens: int) -> dict[str, Any]: ...

    def reply(self, result: Result) -> list[Buffer]:
        output, counts = map(np.asarray, result.outputs.values())
        return [dumps(self.answer(output, int(counts.sum())))]

    def _workload(self, output: str, **texts: list[str]) -> Workload:
        inputs = {name: np.array(each, object) for name, each in texts.items()}
        if self.truncate:
            inputs["truncate"] = np.array([True])
        return Workload(self.model, inputs, {output: None, "token_count": None}, version="")

    @classmethod
    def read(cls, body: Buffer) -> tuple[Workload, Self]:
        try:
            request = read_json(cls, bytes(body))
        except Exception as exception:
            return Workload("", error=public(exception)), cls.model_construct()
        return request.workload(), request


class Embeddings(_TextRequest):
    input: Annotated[list[str], _Some, BeforeValidator(_texts)]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Field(gt=0)] | None = None

    def workload(self) -> Workload:
        return self._workload("embedding", text=self.input)

    def answer(self, output: Array, tokens: int) -> dict[str, Any]:
        rows = output.astype(np.float32, copy=False)
        if self.dimensions:
            rows = _shortened(rows, self.dimensions)
        encode = _base64 if self.encoding_format == "base64" else elements
        data = [{"object": "embedding", "index": at, "embedding": encode(row)} for at, row in enumerate(rows)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "model": self.model, "data": data, "usage": usage}


class Rerank(_TextRequest):
    query: str
    documents: Annotated[list[Annotated[str, BeforeValidator(_document)]], _Some]
    top_n: Annotated[int, Field(gt=0)] | None = None
    return_documents: bool | None = None

    def workload(self) -> Workload:
        return self._workload("score", text=[self.query], text_pair=self.documents)

    def answer(self, output: Array, tokens: int) -> dict[str, Any]:
        results = [
            {"index": index, "relevance_score": output[index].item()}
            | ({"document": {"text": self.documents[index]}} if self.return_documents else {})
            for index in np.argsort(-output, kind="stable")[: self.top_n].tolist()
        ]
        return {"model": self.model, "results": results, "usage": {"total_tokens": tokens}}


def _shortened(rows: Array, size: int) -> Array:
    """The start of each row, scaled to the length of the whole, so a unit vector stays one."""
    if size > rows.shape[1]:
        raise InvalidArgumentError(f"dimensions: this model has {rows.shape[1]}, got {size}")
    whole, start = (np.linalg.norm(each, axis=1, keepdims=True) for each in (rows, rows[:, :size]))
    return np.asarray(rows[:, :size] * (whole / np.where(start, start, 1)), np.float32)


def _base64(row: Array) -> str:
    return base64.b64encode(row.tobytes()).decode()
