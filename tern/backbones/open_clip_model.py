"""Loading a model through open_clip, an optional library, from files that are already on disk."""

from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any

import torch

from tern.backbones.model_files import open_clip_weights
from tern.backbones.pretrained import pretrained_config
from tern.errors import TernError


@contextmanager
def opening(name: str) -> Iterator[tuple[Any, str]]:
    """Yield the library and its own name for the model, to a block that only loads."""
    try:
        import open_clip
    except ImportError as error:
        raise TernError(
            f"{name} is an open_clip model, which needs tern's `open-clip` extra: pip install open-clip-torch"
        ) from error
    weights = open_clip_weights(name)
    assert weights is not None
    try:
        yield open_clip, f"local-dir:{weights.parent}"
    except TernError:
        raise
    except Exception as error:  # it hands the config to its classes unchecked, so a bad one can raise anything
        cause = " ".join(str(error).split())[:300].removesuffix(".")
        raise TernError(
            f"Cannot load the open_clip model {name!r}: {type(error).__name__}: {cause}. "
            "Its open_clip_config.json, weights and tokenizer files must be whole and belong together."
        ) from error


def shared_width(name: str) -> int:
    with opening(name) as (open_clip, source):
        return int(open_clip.get_model_config(source)["embed_dim"])


def load_open_clip(name: str) -> tuple[Any, Any]:
    """The frozen model, with its towers as `visual` and `text`, and its transform of a photo."""
    with opening(name) as (open_clip, source), TemporaryDirectory() as scratch, torch.random.fork_rng(devices=[]):
        config = open_clip.get_model_config(source)
        traits, families = open_clip.traits_from_config(config), open_clip.ModelFamily
        if traits.family not in (families.CLIP, families.COCA) or traits.requires_naflex_data:
            raise TernError(f"{name} is not a CLIP, SigLIP or CoCa of a fixed image size. Choose one that is.")
        text = dict(config["text_cfg"])
        if text.get("hf_model_name"):  # open_clip would ask the hub for that model's config at every load
            pretrained_config(text["hf_model_name"]).save_pretrained(scratch)
            text |= {"hf_model_name": scratch, "hf_model_pretrained": False}
        elif not config.get("custom_text"):
            text["use_pad_mask"] = False  # which it ignores in such a model, until the text tower is set apart
        model, transform = open_clip.create_model_from_pretrained(source, force_custom_text=True, text_cfg=text)
    return model.requires_grad_(False).eval(), transform
