"""A network's resizer: a second, small network, from frames of any size to the model's input."""

from collections.abc import Sequence

import numpy as np

import clinfer
from clinfer.descriptions import Shape
from clinfer.errors import InvalidArgumentError
from clinfer.graph import Tensor
from clinfer.tensor_info import Array, Dimension, TensorInfo, shape_text, type_text
from clinfer_server.media.geometry import Geometry
from clinfer_server.media.preprocessor import IMAGE
from clinfer_server.media.resampling import cast, resized
from clinfer_server.media.settings import ImageSettings

PIXELS, PIXEL_MASK = "pixels", "pixel_mask"

_LUMA = (0.299, 0.587, 0.114)


class Resizer:
    """Raises if the settings do not fit the model's inputs."""

    def __init__(self, settings: ImageSettings, inputs: Sequence[TensorInfo]) -> None:
        self._settings = settings
        self._mask = next((info for info in inputs if info.name == PIXEL_MASK), None)
        others = [info for info in inputs if info is not self._mask]
        if len(others) != 1 or len(shape := others[0].shape or ()) != 4:
            given = ", ".join(f"{each.name!r} {shape_text(each.shape)}" for each in inputs)
            raise InvalidArgumentError(f"an image needs a model with one input of 4 axes; this has {given}")
        self._input = others[0]
        self._is_planar = self._layout(shape) == "NCHW"
        self._channels, *sizes = shape[1:] if self._is_planar else (shape[3], *shape[1:3])
        self.geometry = self._geometry(sizes)
        self.feeds = {PIXELS: self._input.name} | ({PIXEL_MASK: PIXEL_MASK} if self._mask else {})
        """The model's input for each of the resizer's outputs."""

    def open_shapes(self) -> dict[str, Shape] | None:
        """The model's inputs for one image, if the settings fix a size that the model leaves open."""
        if not (size := self.geometry.size) or all(isinstance(x, int) for x in (self._input.shape or ())[1:]):
            return None
        channels = 1 if self._channels == 1 else 3
        shapes: dict[str, Shape] = {
            self._input.name: (1, channels, *size) if self._is_planar else (1, *size, channels)
        }
        if self._mask:
            pairs = zip(self._mask.shape or [None] * 3, (1, *size), strict=False)
            shapes[PIXEL_MASK] = tuple(own if isinstance(own, int) else new for own, new in pairs)
        return shapes

    def to_onnx(self) -> bytes:
        graph = clinfer.Graph(opset=18)
        frames = graph.input(IMAGE, ("batch", "height", "width", 3), "uint8")
        height, width = self.geometry.size or ("new_height", "new_width")
        images = resized(frames, height, width, self._settings.fill)
        pixels = self._normalised(images)
        graph.output(PIXELS, pixels if self._is_planar else graph.op("Transpose", pixels, perm=[0, 2, 3, 1]))
        if self._mask:
            graph.output(PIXEL_MASK, _ones(self._mask, images))
        return graph.to_onnx()

    def _layout(self, shape: Sequence[Dimension]) -> str:
        fitting = [name for name, axis in (("NCHW", 1), ("NHWC", 3)) if shape[axis] in (1, 3)]
        if self._settings.layout:
            channels = shape[1 if self._settings.layout == "NCHW" else 3]
            fitting = [self._settings.layout] if channels in (1, 3) or not isinstance(channels, int) else []
        if len(fitting) != 1:
            raise InvalidArgumentError(
                f"input {self._input.name!r} has the shape {shape_text(shape)}: it needs 1 or 3 channels, "
                "on the axis that the setting `image.layout` names"
            )
        return fitting[0]

    def _geometry(self, declared: Sequence[Dimension]) -> Geometry:
        settings, size = self._settings, self._settings.size
        fixed = [each for each in declared if isinstance(each, int)]
        if "size" not in settings.model_fields_set and len(fixed) == 2:
            size = fixed
        if any(
            isinstance(own, int) and own != new for own, new in zip(declared, size or (0, 0), strict=True)
        ):
            raise InvalidArgumentError(
                f"input {self._input.name!r} has the shape {shape_text(self._input.shape)}, but images would "
                f"have {size or 'any size'}; set `image.size` to the model's height and width"
            )
        if not size and settings.resize in ("stretch", "letterbox"):
            raise InvalidArgumentError("the model leaves an image's size open; give it in `image.size`")
        resize = size if size and settings.resize == "stretch" else settings.resize
        return Geometry(
            (size[0], size[1]) if size else None,
            (resize[0], resize[1]) if isinstance(resize, list) else resize,
            settings.longest_edge,
            settings.resample,
            settings.antialias,
        )

    def _normalised(self, images: Tensor) -> Tensor:
        """`mean` and `std` are in the order of the model's channels."""
        graph, settings, info = images.graph, self._settings, self._input
        x = cast(images, np.float32)
        if self._channels == 1:
            if isinstance(settings.mean, list) or isinstance(settings.std, list):
                raise InvalidArgumentError("the model takes grey images, so `mean` and `std` are one number")
            x = graph.op("ReduceSum", x * _by_channel(_LUMA), [1])
        elif settings.bgr:
            x = graph.op("Slice", x, [2], [-4], [1], [-1])
        # A model that takes bytes is given the pixels themselves, unless the settings say more.
        if info.dtype != np.uint8 or settings.model_fields_set & {"scale", "mean", "std"}:
            x = (x * settings.scale - _by_channel(settings.mean)) / _by_channel(settings.std)
            if info.dtype.kind in "iu" and info.quantization:
                x = x / info.quantization.scale[0] + info.quantization.zero_point[0]
        if info.dtype.kind in "iu":
            x = graph.op("Clip", graph.op("Round", x), np.iinfo(info.dtype).min, np.iinfo(info.dtype).max)
        elif info.dtype.kind != "f":
            raise InvalidArgumentError(f"input {info.name!r} cannot hold pixels as {type_text(info.dtype)}")
        return cast(x, info.dtype)


def _by_channel(values: float | Sequence[float]) -> Array:
    return np.array(values, np.float32).reshape(-1, 1, 1)


def _ones(mask: TensorInfo, images: Tensor) -> Tensor:
    """No pixel is padding. Some exports fix the mask's size, since the model resizes it."""
    graph = images.graph
    sizes = [
        graph.constant([size])
        if isinstance(size, int)
        else graph.op("Shape", images, start=axis, end=axis + 1)
        for axis, size in zip((0, 2, 3), mask.shape or [None] * 3, strict=False)
    ]
    return graph.op("Expand", graph.constant(1, mask.dtype), graph.op("Concat", *sizes, axis=0))
