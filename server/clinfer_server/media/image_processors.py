"""transformers' image processors: what preprocessor_config.json means, as `ImageSettings`."""

import re
from pathlib import Path
from typing import Any, get_args

from clinfer.errors import InvalidModelError, UnsupportedError
from clinfer_server.media.config_files import read_json
from clinfer_server.media.settings import Resample

_BICUBIC = {"resample": 3}
_CROPPED = {"do_center_crop": True, "crop_size": 224}
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_CLIP = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
_SHORTEST = {"default_to_square": False}
_DETR = {"size": 800, "max_size": 1333, **_SHORTEST, **_IMAGENET}

_COMMON: dict[str, Any] = {
    "do_resize": True,
    "size": 224,
    "default_to_square": True,
    "resample": 2,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
}
DEFAULTS: dict[str, dict[str, Any]] = {
    "Beit": {"size": 256, **_BICUBIC, **_CROPPED},
    "Bit": {**_SHORTEST, **_BICUBIC, **_CROPPED, **_CLIP},
    "Blip": {"size": 384, **_BICUBIC, **_CLIP},
    "CLIP": {**_SHORTEST, **_BICUBIC, **_CROPPED, **_CLIP},
    "ConditionalDetr": _DETR,
    "ConvNext": {"size": 384, "crop_pct": 0.875, **_SHORTEST},
    "DeformableDetr": _DETR,
    "DeiT": {"size": 256, **_BICUBIC, **_CROPPED},
    "Detr": _DETR,
    "MobileNetV1": {"size": 256, **_SHORTEST, **_CROPPED},
    "MobileNetV2": {"size": 256, **_SHORTEST, **_CROPPED},
    "MobileViT": {
        **_SHORTEST,
        **_CROPPED,
        "crop_size": 256,
        "do_normalize": False,
        "do_flip_channel_order": True,
    },
    "Pvt": _IMAGENET,
    "RTDetr": {"size": 640, "do_normalize": False, **_IMAGENET},
    "Segformer": {"size": 512, **_IMAGENET},
    "Siglip": _BICUBIC,
    "ViT": {},
}
"""What each class assumes where its file is silent. Other classes have steps of their own."""

_BY_MODEL_TYPE = {kind.lower(): kind for kind in DEFAULTS} | {"resnet": "ConvNext", "swin": "ViT"}
"""Older files do not name their class."""
_SUFFIX = re.compile("(ImageProcessor(Fast|Pil)?|FeatureExtractor)$")
_LEAST_UNCROPPED = 384
"""From this size on, ConvNeXT's processor stretches an image."""


def read_image_settings(path: Path, model_type: str) -> dict[str, Any]:
    """Raises UnsupportedError for a processor whose steps are not known."""
    given = {key: value for key, value in read_json(path, dict[str, Any]).items() if value is not None}
    name = str(given.get("image_processor_type") or given.get("feature_extractor_type") or "")
    kind = _SUFFIX.sub("", name) or _BY_MODEL_TYPE.get(model_type.replace("_", ""), "")
    if kind not in DEFAULTS or "pad_size" in given:
        raise UnsupportedError(
            f"the steps of {name or 'the processor'} in {path.name} are not known; "
            "give them in the settings' table `image`"
        )
    config = _COMMON | DEFAULTS[kind] | given
    try:
        return {
            **_sizes(config, kind),
            "resample": get_args(Resample)[config["resample"]],
            "scale": config["rescale_factor"] if config["do_rescale"] else 1,
            "mean": config["image_mean"] if config["do_normalize"] else 0,
            "std": config["image_std"] if config["do_normalize"] else 1,
            "bgr": bool(config.get("do_flip_channel_order")),
            "layout": "NCHW",
        }
    except (LookupError, TypeError, ArithmeticError) as error:
        raise InvalidModelError(f"cannot read the size or the filter in {path}: {error!r}") from None


def _sizes(config: dict[str, Any], kind: str) -> dict[str, Any]:
    resize, longest = config["size"], config.get("max_size")
    if isinstance(resize, dict) and "shortest_edge" in resize:
        resize, longest = resize["shortest_edge"], resize.get("longest_edge")
    elif config["default_to_square"] or not isinstance(resize, int):
        resize = _height_and_width(resize)
    size = _height_and_width(config["crop_size"]) if config.get("do_center_crop") else None
    if not config["do_resize"]:
        resize = "none"
    elif kind == "ConvNext":
        size = [resize, resize]
        resize = int(resize / config["crop_pct"]) if resize < _LEAST_UNCROPPED else size
    elif isinstance(resize, list):
        size = size or resize
    return {"resize": resize, "size": size, "longest_edge": longest}


def _height_and_width(size: Any) -> list[int]:
    if isinstance(size, dict):
        return [size["height"], size["width"]]
    return [size, size] if isinstance(size, int) else list(size)
