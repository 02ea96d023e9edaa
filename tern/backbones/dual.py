"""Pretrained models with both an image and a text half, whichever library loads them."""

from tern.backbones.clip_text import ClipText
from tern.backbones.open_clip_model import shared_width
from tern.backbones.open_clip_text import OpenClipText
from tern.backbones.pretrained import OPEN_CLIP, dual_encoder_config, model_type
from tern.backbones.text import TextBackbone


def text_half(name: str) -> TextBackbone:
    return OpenClipText(name) if model_type(name) == OPEN_CLIP else ClipText(name)


def vector_width(name: str) -> int:
    """Of the space that both halves share."""
    if model_type(name) == OPEN_CLIP:
        return shared_width(name)
    config = dual_encoder_config(name)
    return config["projection_dim"] if config["model_type"] == "clip" else config["vision_config"]["hidden_size"]
