"""The most that one request may hold. Each is checked before anything is tokenised or decoded."""

from clinfer.errors import InvalidArgumentError, ResourceExhaustedError

MAX_TEXTS = 1 << 14
MAX_TEXT_BYTES = 1 << 24

MAX_IMAGES = 256
MAX_SIDE = 1 << 14
MAX_PIXELS = 1 << 26
"""Of one image, before and after it is resized."""
MAX_REQUEST_PIXELS = 1 << 27


def check_size(label: str, height: int, width: int) -> None:
    if not (height and width):
        raise InvalidArgumentError(f"{label} has no pixels: it is {width} wide and {height} high")
    if max(height, width) > MAX_SIDE or height * width > MAX_PIXELS:
        raise too_large(label, f"{width:,} by {height:,}")


def too_large(label: str, size: str) -> ResourceExhaustedError:
    return ResourceExhaustedError(
        f"{label} is too large: an image may have {MAX_PIXELS:,} pixels, and {MAX_SIDE:,} on a side; "
        f"it has {size}"
    )


def check_image_count(count: int) -> None:
    if not count:
        raise InvalidArgumentError("the request holds no image")
    if count > MAX_IMAGES:
        raise ResourceExhaustedError(f"a request may have {MAX_IMAGES} images, got {count:,}")
