"""Converts a photo's colours from its embedded ICC profile to sRGB, which models and browsers assume."""

import io
from functools import lru_cache
from itertools import product

import numpy as np
from PIL import Image, ImageCms

_PROBE_LEVELS = (0, 32, 96, 160, 224, 255)
_ROUNDING = 1  # the many sRGB profiles differ from each other by this much


def transform_to_srgb(photo: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """The transform from its `input_mode`, which is RGB, CMYK or L. None where the colours stay as they are."""
    profile = photo.info.get("icc_profile")
    if not profile or not isinstance(profile, bytes) or photo.mode == "LAB":
        return None
    if photo.mode == "CMYK":
        return _transform(profile, "CMYK")
    return _transform(profile, "L" if Image.getmodebase(photo.mode) == "L" else "RGB")


@lru_cache(maxsize=16)  # building a transform takes longer than applying it, and a library has few profiles
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:  # it is damaged, or for another kind of photo. A viewer ignores it too
        return None
    return None if mode == "RGB" and _changes_nothing(transform) else transform


def _changes_nothing(transform: ImageCms.ImageCmsTransform) -> bool:
    """Whether the profile is sRGB itself, as most are. Its name would not tell: "sRGB linear" is not."""
    colours = np.array([list(product(_PROBE_LEVELS, repeat=3))], np.uint8)
    converted = np.asarray(transform.apply(Image.fromarray(colours)), int)
    return bool(np.abs(converted - colours).max() <= _ROUNDING)
