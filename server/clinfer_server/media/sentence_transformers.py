"""The files of sentence-transformers: how a model's tokens become one embedding, or a pair's score."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, PositiveInt

from clinfer.errors import InvalidModelError, UnsupportedError
from clinfer_server.media.config_files import ModelConfig, is_present, read_json
from clinfer_server.media.heads import Dense, Head

_MODES = {
    "cls": ("pooling_mode_cls_token", "cls"),
    "max": ("pooling_mode_max_tokens", "max"),
    "mean": ("pooling_mode_mean_tokens", "mean"),
    "mean_sqrt_len_tokens": ("pooling_mode_mean_sqrt_len_tokens", "mean_sqrt_len"),
    "weightedmean": ("pooling_mode_weightedmean_tokens", "weighted_mean"),
    "lasttoken": ("pooling_mode_lasttoken", "last"),
}
"""A mode's name in newer files -> its flag in older ones, and its name here. Results join in this order."""
_ACTIVATIONS = {"Identity": "Identity", "Tanh": "Tanh", "Sigmoid": "Sigmoid", "ReLU": "Relu"}
"""PyTorch's classes, and ONNX's operators."""


class TransformerConfig(BaseModel):
    """sentence_bert_config.json"""

    max_seq_length: int | None = None
    do_lower_case: bool = False


class LibraryConfig(BaseModel):
    """config_sentence_transformers.json"""

    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    activation_fn: str | None = None
    truncate_dim: PositiveInt | None = None

    @property
    def prompt(self) -> str:
        return self.prompts.get(self.default_prompt_name or "") or ""


class _Module(BaseModel):
    path: str
    type: str


class _DenseConfig(BaseModel):
    activation_function: str = "Tanh"
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


def read_library_config(folder: Path) -> LibraryConfig:
    return read_json(folder / "config_sentence_transformers.json", LibraryConfig)


def read_head(folder: Path, config: ModelConfig, *, reads_pooling: bool) -> Head:
    """Without `reads_pooling`, the settings say how to pool, and the folder need not."""
    library = read_library_config(folder)
    activation = (
        library.activation_fn
        or config.sentence_transformers.get("activation_fn")
        or config.sbert_ce_default_activation_function
    )
    head = Head(score_activation=_operator(str(activation or "Sigmoid")), truncate_dim=library.truncate_dim)
    is_pooled = False
    for module in read_json(folder / "modules.json", list[_Module], absent="[]"):
        kind, path = module.type.rpartition(".")[2], folder / module.path
        if kind == "Pooling":
            is_pooled = True
            if reads_pooling and is_present(path / "config.json"):
                head = replace(head, pooling=_read_modes(path / "config.json", bool(library.prompt)))
        elif kind == "Dense" and is_pooled and not head.normalize:
            head = replace(head, dense=(*head.dense, _read_dense(path)))
        elif kind == "Normalize":
            head = replace(head, normalize=True)
        elif kind not in ("Transformer", "Dropout"):
            raise UnsupportedError(f"modules.json has a {kind} module there, which is not supported")
    return head


def _read_modes(path: Path, has_prompt: bool) -> tuple[str, ...]:
    config = read_json(path, dict[str, Any])
    if has_prompt and not config.get("include_prompt", True):
        raise UnsupportedError(f"{path} leaves the default prompt out of the pooling, which is not supported")
    given = config.get("pooling_mode") or [mode for mode, (flag, _) in _MODES.items() if config.get(flag)]
    modes = list(map(str, given if isinstance(given, list) else [given]))
    if not set(modes) <= _MODES.keys():
        raise UnsupportedError(f"{path}: expected pooling modes among {list(_MODES)}, got {modes}")
    return tuple(_MODES[mode][1] for mode in modes)


def _read_dense(folder: Path) -> Dense:
    config, path = read_json(folder / "config.json", _DenseConfig, absent=None), folder / "model.safetensors"
    try:
        tensors = {name: each.astype(np.float32) for name, each in safetensors.numpy.load_file(path).items()}
        return Dense(
            tensors["linear.weight"], tensors.get("linear.bias"), _operator(config.activation_function)
        )
    except (OSError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise InvalidModelError(f"cannot read a Dense module's weights from {path}: {error}") from None


def _operator(activation: str) -> str:
    if (name := activation.rpartition(".")[2]) not in _ACTIVATIONS:
        raise UnsupportedError(f"expected an activation among {list(_ACTIVATIONS)}, got {activation[:200]!r}")
    return _ACTIVATIONS[name]
