"""A model with the files and settings that give it text, images or labels."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from clinfer.errors import InvalidArgumentError, UnsupportedError
from clinfer.tensor_info import TensorInfo, shape_text
from clinfer_server.formats.metadata import Model, lines_of, within_limit
from clinfer_server.formats.reader import ModelSource, Reader, open_model
from clinfer_server.graph.declarations import as_declared
from clinfer_server.media import folders
from clinfer_server.media.config_files import ModelConfig, first_mistake, is_present, read_json, read_text
from clinfer_server.media.heads import Head, with_head
from clinfer_server.media.image_processors import read_image_settings
from clinfer_server.media.images import ImagePreprocessor
from clinfer_server.media.processing import Processing
from clinfer_server.media.resizer import PIXEL_MASK, Resizer
from clinfer_server.media.sentence_transformers import read_head
from clinfer_server.media.settings import ImageSettings, ProcessingSettings, TokenInput
from clinfer_server.media.text import TextPreprocessor
from clinfer_server.media.tokenizer_files import read_tokenization, token_inputs

log = logging.getLogger(__name__)

M = TypeVar("M", bound=BaseModel)

_TEXT_SETTINGS = {"tokenizer", "token_inputs", "max_length", "pooling", "normalize"}


class ProcessedSource:
    """What the settings ask for must work. A model that its folder's files do not fit is served bare."""

    def __init__(self, source: ModelSource, given: Mapping[str, Any]) -> None:
        """`given` is as `NetworkOptions.processing`. Its paths are taken from its key `relative_to`."""
        given = dict(given)
        self._base = Path(given.pop("relative_to", ""))
        self._settings = settings = _validated(ProcessingSettings, given, "the settings")
        self._folder = folders.snapshot(source) if isinstance(source, Path) and source.is_dir() else None
        if settings.file and not self._folder:
            raise InvalidArgumentError(
                "the setting `file` chooses a model in a folder, and this is no folder"
            )
        self._model = folders.model_file(self._folder, settings.file) if self._folder else source
        self._config = (
            read_json(self._folder / folders.CONFIG, ModelConfig) if self._folder else ModelConfig()
        )
        self._tokenizer = (
            self._base / settings.tokenizer if settings.tokenizer else self._own(folders.TOKENIZER)
        )
        self._asks_for_text = asked = sorted(settings.model_fields_set & _TEXT_SETTINGS)
        if asked and (settings.image or not self._tokenizer):
            problem = (
                "`image` is set too" if settings.image else "there is no tokenizer.json; set `tokenizer`"
            )
            raise InvalidArgumentError(f"the setting `{asked[0]}` is for text, but {problem}")
        if settings.image:
            self._tokenizer = None

    def open(self, scratch: Path | None) -> Reader:
        settings = self._settings
        labels = tuple(lines_of(read_text(self._base / settings.labels))) if settings.labels else None
        head = self._head(self._tokenizer.parent) if self._tokenizer else None
        read = open_model(self._model, scratch)
        return partial(_read, read, head, settings.token_inputs, labels or self._config.labels, bool(labels))

    def processing(self, inputs: Sequence[TensorInfo]) -> Processing | None:
        """For the model that was read, which has these inputs."""
        reasons = []
        if self._tokenizer:
            try:
                roles = token_inputs(inputs, self._settings.token_inputs)
            except InvalidArgumentError as error:
                if self._asks_for_text:
                    raise
                reasons.append(str(error))
            else:
                tokenization = read_tokenization(
                    self._tokenizer, self._settings.max_length, roles["input_ids"]
                )
                return Processing(TextPreprocessor(tokenization, roles))
        image = self._settings.image.model_dump(exclude_unset=True) if self._settings.image else None
        if path := self._own(folders.IMAGE_PROCESSOR):
            try:
                image = self._image_settings(path, inputs, image or {})
            except UnsupportedError as error:
                reasons.append(str(error))
        if image is not None:
            resizer = Resizer(_validated(ImageSettings, image, str(path)), inputs)
            return Processing(ImagePreprocessor(resizer.geometry), resizer)
        if self._folder:
            absent = f"there is no {folders.TOKENIZER} or {folders.IMAGE_PROCESSOR}"
            log.warning("%s takes only its own tensors: %s", self._model, "; ".join(reasons) or absent)
        return None

    def _own(self, name: str) -> Path | None:
        return self._folder / name if self._folder and is_present(self._folder / name) else None

    def _head(self, folder: Path) -> Head:
        pooling, normalize = self._settings.pooling, self._settings.normalize
        if pooling == "none":
            return Head(pooling=())
        head = read_head(folder, read_json(folder / folders.CONFIG, ModelConfig), reads_pooling=not pooling)
        if pooling:
            head = replace(head, pooling=(pooling,), overrides_export=True)
        else:
            head = replace(head, pooling=head.pooling or None)
        if normalize is False and head.normalize and head.pooling:  # an export has normalised its own
            head = replace(head, overrides_export=True)
        return head if normalize is None else replace(head, normalize=normalize)

    def _image_settings(
        self, path: Path, inputs: Sequence[TensorInfo], given: dict[str, Any]
    ) -> dict[str, Any]:
        names = [info.name for info in inputs]
        if not self._settings.image and not set(names) <= {"pixel_values", PIXEL_MASK}:
            raise UnsupportedError(f"an image gives 'pixel_values', and the model takes {names[:8]}")
        own = read_image_settings(path, self._config.model_type)
        if "size" in given and own["resize"] == own["size"]:
            own["resize"] = "stretch"
        return own | given


def _validated(kind: type[M], given: Mapping[str, Any], where: str) -> M:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        raise InvalidArgumentError(f"{where}: {first_mistake(error)}") from None


def _read(
    read: Reader,
    head: Head | None,
    names: Mapping[TokenInput, str],
    labels: tuple[str, ...],
    must_label: bool,
    signature: str | None,
) -> Model:
    """In a compile worker."""
    graph, metadata = read(signature)
    outputs = [as_declared(graph.tensors[name], graph) for name in graph.outputs]
    labelled = [info.name for info in outputs if labels and (info.shape or ())[-1:] == (len(labels),)]
    if must_label and not labelled:
        shapes = ", ".join(shape_text(info.shape) for info in outputs)
        raise InvalidArgumentError(
            f"the file of `labels` has {len(labels)} lines, but the outputs are {shapes}"
        )
    if not must_label:  # a detector's logits have a last class for "nothing"
        labelled = [name for name in graph.outputs if labels and name == "logits"]
    metadata = replace(
        metadata, labels=within_limit([*metadata.labels.items(), *((n, labels) for n in labelled)])
    )
    try:
        roles = token_inputs([metadata.annotate("input", graph.tensors[x]) for x in graph.inputs], names)
    except InvalidArgumentError:
        return Model(graph, metadata)
    mask = roles.get("attention_mask")
    return Model(with_head(graph, head, mask.name if mask else None) if head else graph, metadata)
