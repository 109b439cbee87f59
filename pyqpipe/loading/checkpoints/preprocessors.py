"""How a checkpoint prepares images: by one of transformers' image processors, or by timm's settings."""

import math
import re
from collections.abc import Mapping
from typing import Any

from pyqpipe.loading.checkpoints.files import PREPROCESSOR, Checkpoint, read_json
from pyqpipe.loading.checkpoints.settings import Settings
from pyqpipe.session.usage import ImageRules

_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_CLIP = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
_COMMON = {"size": 224, "crop_size": 224, "resample": 3, "image_mean": 0.5, "image_std": 0.5}
_CROPS = {"do_center_crop": True}
# Each processor's own defaults. With `_shorter`, a size that is one number is that of the shorter side.
_PROCESSORS: dict[str, dict[str, Any]] = {
    "Beit": {},
    "Bit": {"_shorter": True, **_CROPS, **_CLIP},
    "CLIP": {"_shorter": True, **_CROPS, **_CLIP},
    "ConvNext": {"_shorter": True, "size": 384, "crop_pct": 0.875},
    "DeiT": {"size": 256, **_CROPS},
    "MobileNetV1": {"_shorter": True, "size": 256, "resample": 2, **_CROPS},
    "MobileNetV2": {"_shorter": True, "size": 256, "resample": 2, **_CROPS},
    "MobileViT": {"_shorter": True, "crop_size": 256, "do_normalize": False, "do_flip_channel_order": True, **_CROPS},
    "Segformer": {"size": 512, "resample": 2, **_IMAGENET},
    "Siglip": {"_shorter": True, "size": {"height": 224, "width": 224}},
    "ViT": {"resample": 2},
}
_BY_MODEL_TYPE = {
    **dict.fromkeys(("vit", "vit_mae", "vit_msn", "swin", "swinv2"), "ViT"),
    **dict.fromkeys(("convnext", "convnextv2", "cvt", "regnet", "resnet"), "ConvNext"),
    **{"beit": "Beit", "deit": "DeiT", "dinov2": "Bit"},
}
# These are for labels, for batches, or for what every image gets here.
_HARMLESS = ("do_convert_rgb", "do_reduce_labels", "reduce_labels", "processor_class", "return_tensors", "device")


def _size(settings: Settings, name: str, is_shorter: bool) -> int | list[int]:
    value = settings.get(name)
    size: Any = {key: side for key, side in value.items() if side is not None} if isinstance(value, dict) else value
    if isinstance(size, dict) and size.keys() in ({"shortest_edge"}, {"height", "width"}):
        size, is_shorter = size.get("shortest_edge") or [size.get("height"), size.get("width")], True
    sides = size if isinstance(size, list) else [size, size]
    if len(sides) != 2 or not all(type(side) is int and 0 < side < 1 << 14 for side in sides):
        raise settings.refusal(name, "It knows a shortest_edge, or a height and a width.")
    return size if is_shorter else sides


def _numbers(settings: Settings, name: str) -> list[float]:
    numbers = value if isinstance(value := settings.get(name), list) else [value]
    least = 0 if name.endswith("std") else -math.inf
    if not numbers or not all(type(each) in (int, float) and least < each < math.inf for each in numbers):
        raise settings.refusal(name, "It must be a number, or one for each channel.")
    return numbers


def _kind(checkpoint: Checkpoint, fields: Mapping[str, Any]) -> str:
    key = "image_processor_type" if fields.get("image_processor_type") else "feature_extractor_type"
    named = re.sub(r"(ImageProcessor(Fast|Pil)?|FeatureExtractor)$", "", str(fields.get(key) or ""))
    if (kind := named or _BY_MODEL_TYPE.get(str(checkpoint.config.get("model_type")))) not in _PROCESSORS:
        raise Settings(fields, file=PREPROCESSOR).refusal(
            key, f"It knows those of {', '.join(_PROCESSORS)}. Export the model to ONNX, and give it arrays."
        )
    return str(kind)


def _from_transformers(checkpoint: Checkpoint, fields: Mapping[str, Any]) -> ImageRules:
    defaults = _PROCESSORS[kind := _kind(checkpoint, fields)]
    given = {name: value for name, value in fields.items() if value is not None}
    settings = Settings(_COMMON | defaults | given, file=PREPROCESSOR)
    settings.ignore(
        *_HARMLESS, "image_processor_type", "feature_extractor_type", "crop_size", "image_mean", "image_std"
    )
    settings.only(do_resize=True, do_pad=False, data_format="channels_first", use_square_size=False)
    settings.only(default_to_square=not defaults.get("_shorter"), disable_grouping=False)
    size = _size(settings, "size", defaults.get("_shorter", False))
    crop = _size(settings, "crop_size", False) if settings.flag("do_center_crop") else None
    if kind == "ConvNext":
        settings.only(do_center_crop=False)
        if not isinstance(size, int):
            raise settings.refusal("size", "This processor takes a shortest_edge.")
        share, crop = settings.number("crop_pct"), [size, size]
        size = int(size / share) if size < 384 else crop
    if isinstance(crop := crop or size, int):
        raise settings.refusal("size", "With no crop after it, the images would differ in size.")
    if any(side < kept for side, kept in zip(size if isinstance(size, list) else [size] * 2, crop, strict=True)):
        raise settings.refusal("crop_size", "It must be no larger than the resized image.")
    if type(resample := settings.get("resample")) is not int or resample not in _FILTERS:
        raise settings.refusal("resample", f"It knows {_FILTERS}.")
    factor = settings.number("rescale_factor", 1 / 255)
    top = 255 * (factor if settings.flag("do_rescale", True) else 1)  # what white becomes
    normalizes = settings.flag("do_normalize", True)
    if kind == "MobileViT" and normalizes:
        raise settings.refusal("do_normalize", "This processor does not normalize.")
    mean, std = (_numbers(settings, name) for name in ("image_mean", "image_std")) if normalizes else ([0.0], [1.0])
    bgr = kind == "MobileViT" and settings.flag("do_flip_channel_order")
    settings.ignore(*["do_flip_channels"] * (kind == "MobileViT"))
    settings.refuse_unread()
    mean, std = ([each / top for each in numbers] for numbers in (mean, std))
    return ImageRules(size, crop, mean, std, _FILTERS[resample], bgr, rounds_down=True)


def _from_timm(config: Settings) -> ImageRules:
    if not isinstance(fields := config.get("pretrained_cfg"), dict):
        raise config.refusal("pretrained_cfg", "It must hold named settings.")
    settings = Settings(fields, "pretrained_cfg.")
    settings.only(crop_border_pixels=0)
    crop = shape[1:] if isinstance(shape := settings.get("input_size"), list) else []
    if len(crop) != 2 or not all(type(side) is int and side > 0 for side in crop):
        raise settings.refusal("input_size", "It must give the channels, the height and the width.")
    if (share := settings.number("crop_pct", 0.875)) > 1:
        raise settings.refusal("crop_pct", "It must be at most 1.")
    size = [math.floor(side / share) for side in crop]
    squashes = settings.choice("crop_mode", ("center", "squash"), "center") == "squash"
    if not squashes and size[0] != size[1]:
        raise settings.refusal("input_size", "It knows only square crops at the centre.")
    mean, std = (_numbers(settings, name) for name in ("mean", "std"))
    interpolation = settings.choice("interpolation", list(_FILTERS.values()), "bicubic")
    return ImageRules(size if squashes else size[0], crop, mean, std, interpolation)


def image_rules(checkpoint: Checkpoint) -> ImageRules | None:
    """None if it has no settings for images."""
    if "pretrained_cfg" in checkpoint.config:
        return _from_timm(checkpoint.config)
    fields = read_json(checkpoint.folder / PREPROCESSOR)
    return _from_transformers(checkpoint, fields) if fields and "sampling_rate" not in fields else None
