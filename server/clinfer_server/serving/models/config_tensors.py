"""The inputs and outputs that a config.pbtxt declares: what callers see, and what the model has."""

from collections.abc import Sequence
from pathlib import Path

from clinfer.descriptions import Direction, Shape
from clinfer.errors import InvalidArgumentError
from clinfer.tensor_info import Dimension, TensorInfo, shape_text, type_text
from clinfer_server.serving.models.config_file import batch_axis, dtype_of, file_in
from clinfer_server.serving.oip.model_config_pb2 import ModelConfig, ModelInput, ModelOutput

OPEN = -1


class DeclaredTensor:
    """`dims` is the shape that callers see and `shape` the model's, each with any batch axis."""

    def __init__(self, config: ModelConfig, field: ModelInput | ModelOutput) -> None:
        self.name = field.name
        self.dtype = dtype_of(field.name, field.data_type)
        self.dims = (*batch_axis(config), *field.dims)
        self.shape = (*batch_axis(config), *field.reshape.shape) if field.HasField("reshape") else self.dims
        self._label = f"{'input' if isinstance(field, ModelInput) else 'output'} {field.name!r}"
        self._max_batch = config.max_batch_size
        self._last: tuple[Shape | None, Shape] = None, ()
        if min((*self.dims, *self.shape), default=0) < OPEN:
            raise InvalidArgumentError(f"{self._label}: a size is -1 or more")
        if _fixed_counts(self.dims) != _fixed_counts(self.shape):
            raise InvalidArgumentError(
                f"{self._label}: dims {list(field.dims)} and reshape {list(field.reshape.shape)} "
                "must have as many elements before, between and after their open sizes"
            )

    @property
    def info(self) -> TensorInfo:
        """As the model has it. The batch axis has a name, which says that all inputs share it."""
        shape: tuple[Dimension, ...] = _with_none(self.shape)
        return TensorInfo(self.name, self.dtype, ("batch", *shape[1:]) if self._max_batch else shape)

    def check_against(self, info: TensorInfo) -> None:
        if self.dtype != info.dtype:
            raise InvalidArgumentError(
                f"{self._label} is {type_text(self.dtype)} in config.pbtxt, and "
                f"{type_text(info.dtype)} in the model"
            )
        if info.shape is not None and not _agree(self.shape, dims_of(info)):
            raise InvalidArgumentError(
                f"{self._label} has the shape {list(self.shape)} in config.pbtxt"
                f"{', with the axis that max_batch_size adds' if self._max_batch else ''}, "
                f"and {shape_text(info.shape)} in the model"
            )

    def for_model(self, given: Shape) -> Shape:
        """The model's shape for an input, which may also be sent in that."""
        last, converted = self._last
        if given != last:
            converted = _convert(given, self.dims, self.shape) if _agree(given, self.dims) else given
            if not _agree(converted, self.shape):
                raise InvalidArgumentError(
                    f"{self._label}: expected shape {shape_text(_with_none(self.dims))}, got {list(given)}"
                )
            if self._max_batch and given[0] > self._max_batch:
                raise InvalidArgumentError(
                    f"{self._label} has {given[0]} rows, and the model's max_batch_size is {self._max_batch}"
                )
            self._last = given, converted
        return converted

    def for_caller(self, made: Shape) -> Shape:
        if not _agree(made, self.shape):
            raise InvalidArgumentError(
                f"{self._label} is {list(made)}, and its reshape in config.pbtxt is {list(self.shape)}"
            )
        return _convert(made, self.shape, self.dims)


def declared(config: ModelConfig, direction: Direction) -> dict[str, DeclaredTensor]:
    tensors: dict[str, DeclaredTensor] = {}
    for field in config.input if direction == "input" else config.output:
        if field.name in tensors:
            raise InvalidArgumentError(f"{direction} {field.name!r} is listed twice")
        tensors[field.name] = DeclaredTensor(config, field)
    return tensors


def dims_of(info: TensorInfo) -> list[int]:
    """The protocol cannot say that a rank is open."""
    return [OPEN] if info.shape is None else [size if isinstance(size, int) else OPEN for size in info.shape]


def read_labels(config: ModelConfig, folder: Path) -> dict[str, tuple[str, ...]]:
    """By output. A file has a line for each class."""
    labels = {}
    for output in config.output:
        if output.label_filename:
            path = file_in(folder, output.label_filename, "label_filename")
            try:
                labels[output.name] = tuple(path.read_text("utf-8-sig").removesuffix("\n").split("\n"))
            except UnicodeDecodeError:
                raise InvalidArgumentError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    return labels


def _with_none(dims: Shape) -> tuple[int | None, ...]:
    return tuple(None if size == OPEN else size for size in dims)


def _agree(one: Sequence[int], other: Sequence[int]) -> bool:
    return len(one) == len(other) and all(a == b or OPEN in (a, b) for a, b in zip(one, other, strict=True))


def _convert(shape: Shape, before: Shape, after: Shape) -> Shape:
    """The open sizes keep their order."""
    open_sizes = (size for size, pattern in zip(shape, before, strict=True) if pattern == OPEN)
    return tuple(next(open_sizes) if pattern == OPEN else pattern for pattern in after)


def _fixed_counts(dims: Shape) -> list[int]:
    """The product of each run of fixed sizes, with an empty run before, between and after open ones."""
    counts = [1]
    for size in dims:
        if size == OPEN:
            counts.append(1)
        else:
            counts[-1] *= size
    return counts
