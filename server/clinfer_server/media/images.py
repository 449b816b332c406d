"""Image files into the inputs of a network's resizer: pixels, and the taps for their size."""

from collections.abc import Mapping
from typing import Any

from clinfer_server.media.decoding import ImageFile
from clinfer_server.media.geometry import Geometry
from clinfer_server.media.limits import check_image_count
from clinfer_server.media.preprocessor import IMAGE, Preprocessed, Preprocessor


class ImagePreprocessor(Preprocessor):
    """Each file is a sub-batch."""

    def __init__(self, geometry: Geometry) -> None:
        super().__init__(IMAGE)
        self._geometry = geometry

    def is_quick(self, inputs: Mapping[str, Any]) -> bool:
        """Never: a few bytes can hold many pixels."""
        return False

    def _preprocess(self, inputs: Mapping[str, Any], may_split: bool) -> Preprocessed:
        check_image_count(inputs[IMAGE].size)
        files = [ImageFile(f"image {index}", data) for index, data in enumerate(inputs[IMAGE].flat)]
        self._geometry.check_pixels([(file.height, file.width) for file in files])
        frames = (file.pixels() for file in files)
        return Preprocessed([{IMAGE: x[None], **self._geometry.taps(*x.shape[:2])} for x in frames])
