"""JPEG and PNG files into RGB pixels, as transformers' `load_image` gives them."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from clinfer.errors import InvalidArgumentError
from clinfer.tensor_info import Array
from clinfer_server.media.limits import check_size, too_large

_FORMATS = ("JPEG", "PNG")


class ImageFile:
    """Only its header is read until `pixels` is called."""

    def __init__(self, label: str, data: bytes | str) -> None:
        """A string holds base64, which may be in a data URL."""
        self._label = label
        with self._refusing():
            file = io.BytesIO(_from_base64(data) if isinstance(data, str) else data)
            self._image = Image.open(file, formats=_FORMATS)
        self.width, self.height = self._image.size
        check_size(label, self.height, self.width)

    def pixels(self) -> Array:
        """[height, width, 3], turned as its EXIF orientation says, and without its transparency."""
        with self._refusing(), self._image as image:
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode == "I;16":  # Pillow would clip it at 255, which is nearly black
                return np.repeat((np.asarray(image) >> 8).astype(np.uint8)[..., None], 3, axis=2)
            image.info.pop("transparency", None)
            return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except UnidentifiedImageError:
            raise InvalidArgumentError(
                f"{self._label} is not a JPEG or PNG file, or its header is damaged"
            ) from None
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise too_large(self._label, "more") from None
        except MemoryError:
            raise
        except Exception as error:  # Pillow's parsers raise many kinds
            raise InvalidArgumentError(f"{self._label} is damaged: {str(error)[:200]}") from None


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text.partition(",")[2] if text.startswith("data:") else text)
    except ValueError:
        raise UnidentifiedImageError from None
