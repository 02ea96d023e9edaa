"""The towers of a model with heads on CLIP or SigLIP: linear residual adapters, which start as the identity.

The single vector goes through a head, a rotation and the hubness correction, each of which is optional. Where the
scorer uses words and regions, they have heads too.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tern.backbones.image import ImageBackbone
from tern.backbones.text import TextBackbone
from tern.data.batches import ImageBatch
from tern.data.ragged import Ragged
from tern.models.encoding import Encoding
from tern.models.head_scorers import COSINE_WEIGHT_IN_LOSS, Fused
from tern.models.rotation import Rotation
from tern.models.scorer import Scorer
from tern.models.settings import HeadSettings
from tern.models.towers import ImageTower, TextTower

# Words and regions were not pretrained to match, so their heads need higher learning rates than the single vectors'.
_TOKEN_LR_MULTIPLIER = 10.0
_WORD_WEIGHT_LR_MULTIPLIER = 300.0
# The sum of a caption's word weights in training. It is half the cosine's weight, which in effect doubles the margin
# for the words' term.
_WORD_WEIGHTS_IN_TRAINING = COSINE_WEIGHT_IN_LOSS / 2


class ImageHeads(ImageTower):
    """Adapts the pretrained model's vector of the whole image, and its regions."""

    keeps_regions = True

    def __init__(self, backbone: ImageBackbone, scorer: Scorer, hubness: nn.Module, settings: HeadSettings) -> None:
        super().__init__(backbone)
        self.head = Residual(backbone.width) if settings.vector_heads else Normalize()
        self.hubness = hubness
        self.rotation = Rotation(backbone.width) if settings.rotate else nn.Identity()
        self.region_head = Residual(backbone.width, _TOKEN_LR_MULTIPLIER) if scorer.uses_tokens else None

    def forward(self, regions: ImageBatch) -> Encoding:
        vectors = self.hubness(self.rotation(self.head(regions.whole)))
        if self.region_head is None:
            return Encoding(vectors)
        return Encoding(vectors, regions.features.map(self.region_head).map(self.rotation))


class TextHeads(TextTower):
    """Adapts the pretrained model's vector of a caption, which is its last state, and its words.

    For the `Fused` scorer, a word vector's norm is its weight: `strength` times a softmax over the caption's words.
    """

    keeps_words = True
    strength: Tensor  # 0 until the model is calibrated, so that an untrained model scores like the pretrained one

    def __init__(self, backbone: TextBackbone, scorer: Scorer, hubness: nn.Module, settings: HeadSettings) -> None:
        super().__init__(backbone)
        self.head = Residual(backbone.width) if settings.vector_heads else Normalize()
        self.hubness = hubness
        self.rotation = Rotation(backbone.width) if settings.rotate else nn.Identity()
        self.word_head = Residual(backbone.width, _TOKEN_LR_MULTIPLIER) if scorer.uses_tokens else None
        self.importance = None
        if isinstance(scorer, Fused):
            self.importance = ZeroLinear(backbone.width, 1, _WORD_WEIGHT_LR_MULTIPLIER, bias=False)
            self.register_buffer("strength", torch.zeros(()))

    def forward(self, states: Ragged) -> Encoding:
        vectors = self.hubness(self.rotation(self.head(states.last())))
        if self.word_head is None:
            return Encoding(vectors)
        words = self.words(states)
        tokens = self.word_head(words.values)
        if self.importance is not None:
            logits = self.importance(F.normalize(words.values, dim=1))
            total = _WORD_WEIGHTS_IN_TRAINING if self.training else self.strength
            tokens = total * _softmax_within_sequences(words.with_values(logits)) * tokens
        return Encoding(vectors, words.with_values(self.rotation(tokens)))


class Normalize(nn.Module):
    """Stands in for a head where there is none: scales [items, width] to unit length."""

    def forward(self, states: Tensor) -> Tensor:
        return F.normalize(states, dim=1)


class ZeroLinear(nn.Linear):
    """A linear layer that starts at zero. Its output is scaled, which under Adam multiplies its learning rate."""

    def __init__(self, inputs: int, outputs: int, lr_multiplier: float, *, bias: bool = True) -> None:
        super().__init__(inputs, outputs, bias)
        self.lr_multiplier = lr_multiplier
        for weight in self.parameters():
            nn.init.zeros_(weight)

    def forward(self, states: Tensor) -> Tensor:
        return self.lr_multiplier * super().forward(states).float()


class Residual(ZeroLinear):
    """normalize(x + Wx + b), for the normalised input x of [items, width]."""

    def __init__(self, width: int, lr_multiplier: float = 1.0) -> None:
        super().__init__(width, width, lr_multiplier)

    def forward(self, states: Tensor) -> Tensor:
        states = F.normalize(states, dim=1)
        return F.normalize(states + super().forward(states), dim=1)


def _softmax_within_sequences(logits: Ragged) -> Tensor:
    """[tokens, 1] -> the same"""
    padding = logits.padding
    return padding.unpad(logits.padded().masked_fill(~padding.mask[..., None], -torch.inf).softmax(1))
