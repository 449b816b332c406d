"""A network's settings for text and images. Each overrides what the model's folder says."""

from typing import Annotated, Literal, TypeAlias

from pydantic import BaseModel, Field, FiniteFloat

from clinfer_server.media.limits import MAX_SIDE

Pooling: TypeAlias = Literal["mean", "cls", "last", "max", "mean_sqrt_len", "weighted_mean"]
TokenInput: TypeAlias = Literal["input_ids", "attention_mask", "token_type_ids", "position_ids"]
Resample: TypeAlias = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]
"""In the order of Pillow's numbers for them."""

_Side: TypeAlias = Annotated[int, Field(ge=1, le=MAX_SIDE)]
_Size: TypeAlias = Annotated[list[_Side], Field(min_length=2, max_length=2)]
_Divisor: TypeAlias = Annotated[FiniteFloat, Field(gt=0)]


class ImageSettings(BaseModel, strict=True, extra="forbid"):
    """An image is resized, cropped or padded to `size` about its centre, and normalised."""

    size: _Size | None = None
    """Height and width. If it is not set, the model's; and if it is None, whatever resizing gives."""
    resize: Literal["stretch", "letterbox", "none"] | _Side | _Size = "stretch"
    """To `size`, to fit inside it, not at all, to this shortest edge, or to this height and width."""
    longest_edge: _Side | None = None
    resample: Resample = "bilinear"
    antialias: bool = True
    fill: Annotated[int, Field(ge=0, le=255)] = 0
    scale: FiniteFloat = 1 / 255
    mean: FiniteFloat | Annotated[list[FiniteFloat], Field(min_length=3, max_length=3)] = 0.0
    std: _Divisor | Annotated[list[_Divisor], Field(min_length=3, max_length=3)] = 1.0
    bgr: bool = False
    layout: Literal["NCHW", "NHWC"] | None = None


class ProcessingSettings(BaseModel, strict=True, extra="forbid"):
    file: str | None = None
    """The model to serve, of those in a folder."""
    tokenizer: str | None = None
    token_inputs: dict[TokenInput, str] = {}
    """The model's names for them, if they are unusual."""
    max_length: Annotated[int, Field(ge=1)] | None = None
    pooling: Pooling | Literal["none"] | None = None
    normalize: bool | None = None
    labels: str | None = None
    """A file with a class's name on each line."""
    image: ImageSettings | None = None
