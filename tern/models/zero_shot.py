"""A CLIP or SigLIP model as it comes."""

from typing import Any

import torch
import torch.nn.functional as F

from tern.data.batches import ImageBatch
from tern.data.ragged import Ragged
from tern.data.store import FeatureSpec
from tern.errors import TernError
from tern.models.config import PretrainedConfig
from tern.models.dual_encoder import DualEncoder
from tern.models.scoring import Encoding
from tern.models.text_tower import TextTower


class ZeroShotEncoder(DualEncoder):
    """Its image tower is the extractor, which has run already.

    Both towers are loaded by name. So its saved state leaves out their frozen weights, and has a fingerprint to know
    them by.
    """

    fingerprint: torch.Tensor
    text_backbone: TextTower

    def __init__(self, name: str, unfrozen_layers: int = 0) -> None:
        super().__init__()
        self.text_backbone = TextTower(name, unfrozen_layers)
        self.config = PretrainedConfig(name=name, width=self.text_backbone.width)
        self.features = FeatureSpec(extractor=name, width=self.config.width, has_boxes=True, has_whole=True)
        self.register_buffer("fingerprint", torch.tensor(list(self.text_backbone.both_towers), dtype=torch.uint8))
        self.register_state_dict_post_hook(_leave_out_frozen)
        self.register_load_state_dict_pre_hook(_put_back_frozen)

    def encode_images(self, images: ImageBatch) -> Encoding:
        assert images.whole is not None
        return Encoding(F.normalize(images.whole.float(), dim=1))

    def encode_texts(self, texts: Ragged) -> Encoding:
        states = self.text_backbone(texts) if texts.values.ndim == 1 else texts
        return Encoding(F.normalize(states.last().float(), dim=1))


def _frozen(model: ZeroShotEncoder, prefix: str) -> dict[str, torch.Tensor]:
    weights = model.named_parameters(remove_duplicate=False)
    towers = set(model.pretrained_parameters())
    return {prefix + name: weight for name, weight in weights if weight in towers and not weight.requires_grad}


def _leave_out_frozen(model: ZeroShotEncoder, state: dict[str, torch.Tensor], prefix: str, _: Any) -> None:
    for name in _frozen(model, prefix):
        del state[name]


def _put_back_frozen(model: ZeroShotEncoder, state: dict[str, torch.Tensor], prefix: str, *_: Any) -> None:
    if not torch.equal(model.fingerprint.cpu(), state[f"{prefix}fingerprint"].cpu()):
        raise TernError(
            f"The weights of {model.features.extractor} have changed since this run or index was made. "
            "Put the earlier ones back, or make it anew in another folder."
        )
    state.update(_frozen(model, prefix))
