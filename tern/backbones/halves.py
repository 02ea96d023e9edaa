"""Loads the image half or the text half of a pretrained model by its name, frozen or ready for fine-tuning."""

from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

import torch
from torch import nn

from tern.backbones.deferred import DeferredImageBackbone, DeferredTextBackbone
from tern.backbones.family import BackboneFamily, family_of
from tern.backbones.frozen import attach_fingerprint, leave_out_frozen
from tern.backbones.image import ImageBackbone
from tern.backbones.pretrained import canonical_name, model_type
from tern.backbones.text import TextBackbone
from tern.backbones.tuning import Tunable, Tuning
from tern.data.store import FeatureSpec
from tern.errors import TernError

Backbone = TypeVar("Backbone", bound=nn.Module)

_in_use: WeakValueDictionary[tuple[str, torch.device], ImageBackbone] = WeakValueDictionary()


def load_backbone(name: str, device: torch.device) -> ImageBackbone:
    """The frozen image half of a model, by its alias, Hugging Face name or folder. A process holds one copy of it."""
    name = canonical_name(name)
    backbone = _in_use.get((name, device))
    if backbone is None:
        backbone = family_of(name).image_backbone().requires_grad_(False).to(device).eval()
        _in_use[name, device] = backbone
    return backbone


def tuned_image_half(name: str, tuning: Tuning, features: FeatureSpec, *, only_encodes: bool = False) -> ImageBackbone:
    """The image half, unfrozen as `tuning` says. With `only_encodes`, it is loaded when it is first used."""
    family = family_of(name)

    def load() -> ImageBackbone:
        return _with_tuning(family.image_backbone(), name, tuning)

    return DeferredImageBackbone(load, features) if only_encodes else load()


def text_half(name: str, tuning: Tuning | None = None, *, only_encodes: bool = False) -> TextBackbone:
    """The text half, frozen or else unfrozen as `tuning` says. Unless it is to be trained, it is loaded on demand.

    Its `state_dict` holds only the weights that train, and a fingerprint by which to recognise the rest.
    """
    family = family_of(name)
    width = _embedding_width(family)
    fingerprint = family.fingerprint()

    def load() -> TextBackbone:
        if family.fingerprint() != fingerprint:  # this may run long after the model was opened
            raise TernError(f"The weights of {name} have changed since the model was loaded. Load it again.")
        backbone = family.text_backbone()
        backbone.frozen = tuning is None
        return _with_tuning(backbone, name, tuning)

    if tuning is not None and not only_encodes:
        backbone = load()
    else:
        backbone = DeferredTextBackbone(load, partial(family.query_encoder, tuning), width, frozen=tuning is None)
    attach_fingerprint(backbone, name, fingerprint)
    return backbone


def is_dual_encoder(name: str) -> bool:
    """Whether the model has both an image half and a text half."""
    return family_of(name).embedding_width() is not None


def vector_width(name: str) -> int:
    """The width of a dual encoder's embeddings. Any other model is refused."""
    return _embedding_width(family_of(name))


def _embedding_width(family: BackboneFamily) -> int:
    width = family.embedding_width()
    if width is None:
        raise TernError(
            f"{family.name} is a {model_type(family.name)} model. Give a run, or a CLIP or SigLIP with both its "
            "towers. Another kind needs a family in TERN_CONFIG_DIR that lists it in model_types "
            "and has an embedding_width."
        )
    return width


def _with_tuning(backbone: Backbone, name: str, tuning: Tuning | None) -> Backbone:
    """Freeze the backbone except for what `tuning` trains, and leave the frozen weights out of its `state_dict`."""
    backbone.requires_grad_(False).eval()
    leave_out_frozen(backbone)
    if tuning is not None:
        if not isinstance(backbone, Tunable):
            raise TernError(
                f"{name} cannot be unfrozen, as transformers' CLIP and SigLIP can. "
                "Use experiment=siglip2, with model.unfrozen_layers=0."
            )
        backbone.unfreeze(tuning)
    return backbone
