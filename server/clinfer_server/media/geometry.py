"""Where an image's pixels go: the size that it is resized to, and how much of that the model gets."""

from dataclasses import dataclass

import numpy as np

from clinfer.descriptions import Shape
from clinfer.errors import InvalidArgumentError, ResourceExhaustedError
from clinfer.tensor_info import Array, DType, shape_text, type_text
from clinfer_server.media.limits import MAX_REQUEST_PIXELS, check_image_count, check_size
from clinfer_server.media.preprocessor import IMAGE
from clinfer_server.media.resampling import COLUMNS, ROWS, taps


@dataclass(frozen=True)
class Geometry:
    """As in `ImageSettings`, with "stretch" spelled as a size."""

    size: tuple[int, int] | None
    resize: str | int | tuple[int, int]
    longest_edge: int | None = None
    resample: str = "bilinear"
    antialias: bool = True

    def resized(self, height: int, width: int) -> tuple[int, int]:
        """The size before any crop."""
        if isinstance(self.resize, tuple):
            return self.resize
        if isinstance(self.resize, int):
            short, long = self._edges(self.resize, *sorted((height, width)))
            return (short, long) if height <= width else (long, short)
        if self.resize == "letterbox" and self.size:
            scale = min(self.size[0] / height, self.size[1] / width)
            return max(round(height * scale), 1), max(round(width * scale), 1)
        return height, width

    def final(self, height: int, width: int) -> tuple[int, int]:
        return self.size or self.resized(height, width)

    def taps(self, height: int, width: int) -> dict[str, Array]:
        sizes = zip((height, width), self.resized(height, width), self.final(height, width), strict=True)
        rows, columns = (taps(*each, self.resample, self.antialias) for each in sizes)
        return {ROWS: rows, COLUMNS: columns}

    def frames_shape(self, dtype: DType, shape: Shape) -> Shape:
        """The checked shape of one frame or of several, as [n, height, width, 3]."""
        if dtype != np.uint8 or len(shape) not in (3, 4) or shape[-1] != 3:
            raise InvalidArgumentError(
                f"input {IMAGE!r}: expected JPEG or PNG files as bytes, or RGB frames as uint8 "
                f"[height, width, 3] or [n, height, width, 3]; got {type_text(dtype)} {shape_text(shape)}"
            )
        count, height, width, _ = shape = (1, *shape)[-4:]
        check_image_count(count)
        check_size("the frame", height, width)
        self.check_pixels([(height, width)] * count)
        return shape

    def check_pixels(self, sizes: list[tuple[int, int]]) -> None:
        total = 0
        for index, (height, width) in enumerate(sizes):
            new_height, new_width = self.final(height, width)
            check_size(f"image {index}, once resized,", new_height, new_width)
            total += max(height * width, new_height * new_width)
        if total > MAX_REQUEST_PIXELS:
            raise ResourceExhaustedError(
                f"a request's images may have {MAX_REQUEST_PIXELS:,} pixels in all, got {total:,}"
            )

    def _edges(self, wanted: float, short: int, long: int) -> tuple[int, int]:
        """They are rounded as transformers does."""
        if self.longest_edge and long / short * wanted > self.longest_edge:
            wanted = self.longest_edge * short / long
        if round(wanted) == short:
            return short, long
        return max(round(wanted), 1), max(int(wanted * long / short), 1)
