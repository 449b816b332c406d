"""A tokenizer's files, and which of a model's inputs take what it gives."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, get_args

from pydantic import BaseModel
from tokenizers import Tokenizer, normalizers

from clinfer.errors import InvalidArgumentError, InvalidModelError
from clinfer.tensor_info import TensorInfo, shape_text
from clinfer_server.media.config_files import ModelConfig, read_json, read_text
from clinfer_server.media.folders import CONFIG
from clinfer_server.media.sentence_transformers import TransformerConfig, read_library_config
from clinfer_server.media.settings import TokenInput
from clinfer_server.media.text import Tokenization

_ROLES = {name: name for name in get_args(TokenInput)} | {
    "input_word_ids": "input_ids",
    "input_mask": "attention_mask",
    "input_type_ids": "token_type_ids",
    "segment_ids": "token_type_ids",
}
"""transformers' names, and TensorFlow's."""
_NO_LIMIT = 10**9
"""transformers writes 1e30 for a length that it does not know."""


class _TokenizerConfig(BaseModel):
    model_max_length: float | None = None
    truncation_side: Literal["left", "right"] = "right"


def read_tokenization(path: Path, max_length: int | None, ids: TensorInfo) -> Tokenization:
    """From tokenizer.json and the files beside it. `max_length` overrides theirs, and `ids` is the input."""
    folder = path.parent
    own = read_json(folder / "tokenizer_config.json", _TokenizerConfig)
    model = read_json(folder / CONFIG, ModelConfig)
    transformer = read_json(folder / "sentence_bert_config.json", TransformerConfig)
    try:
        tokenizer = Tokenizer.from_str(read_text(path))
        if transformer.do_lower_case:
            others = [tokenizer.normalizer] if tokenizer.normalizer is not None else []
            tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])
        compiled = tokenizer.compile()
    except ValueError as error:
        raise InvalidModelError(f"cannot read {path} as a tokenizer: {str(error)[:200]}") from None
    limits = [
        int(x) for x in (own.model_max_length, model.max_position_embeddings) if x and 0 < x < _NO_LIMIT
    ]
    limits += [size for size in (ids.shape or ())[1:] if isinstance(size, int)]
    max_length = max_length or transformer.max_seq_length or min(limits, default=None)
    if not max_length:
        raise InvalidArgumentError(
            f"nothing beside {path} says how many tokens the model takes; set `max_length`"
        )
    pad_id = model.pad_token_id or (tokenizer.padding.pad_id if tokenizer.padding else 0)
    return Tokenization(compiled, max_length, pad_id, own.truncation_side, read_library_config(folder).prompt)


def token_inputs(inputs: Sequence[TensorInfo], names: Mapping[TokenInput, str]) -> dict[str, TensorInfo]:
    """The model's inputs by transformers' names for them. `names` has those that the settings give."""
    roles = _ROLES | {name: role for role, name in names.items()}
    found = {roles.get(info.name) or roles.get(info.alias or "", ""): info for info in inputs}
    if "" in found or "input_ids" not in found or len(found) < len(inputs):
        raise InvalidArgumentError(
            f"text gives the inputs {list(get_args(TokenInput))}, and the model takes "
            f"{[info.name for info in inputs][:8]}; if only the names differ, set `token_inputs`"
        )
    ids = found["input_ids"]
    if ids.shape is not None and (
        len(ids.shape) != 2 or (isinstance(ids.shape[0], int) and ids.shape[0] != 1)
    ):
        raise InvalidArgumentError(
            f"text needs {ids.name!r} to be [1 or open, length], but it is {shape_text(ids.shape)}"
        )
    return found
