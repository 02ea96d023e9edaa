"""The SigLIP family (Zhai et al., ICCV 2023) and SigLIP 2, as transformers loads them.

SigLIP pools an image's patches with an attention head. Here that head also pools each window of patches, so that
regions lie in the same space as texts.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tern.backbones.clip_like import ClipLikeFamily, use_fastest_attention
from tern.backbones.clip_like_query import TextLayout
from tern.backbones.image import ImageBackbone
from tern.backbones.pretrained import config_values, load_pretrained, model_type
from tern.backbones.traceable import FILTERS, run_resize
from tern.backbones.transforms import REDUCING_GAP, FixedResize, NaflexResize, Normalize, fixed_size_transforms
from tern.backbones.tunable_image import TunableImageBackbone
from tern.backbones.windows import coverage, windows
from tern.data.batches import ImageBatch
from tern.data.ragged import Ragged
from tern.errors import TernError
from tern.io.photo_workers import InputSize


class SiglipFamily(ClipLikeFamily):
    text_layout = TextLayout(is_causal=False, projection="text_model.head")

    def image_backbone(self) -> ImageBackbone:
        # transformers gives the type `siglip2` only to NaFlex. A SigLIP 2 of a fixed size is a `siglip`.
        if model_type(self.name).startswith("siglip2"):
            return NaflexWindows(self.name)
        return SiglipWindows(self.name)

    def embedding_width(self) -> int | None:
        config = config_values(self.name)
        return config["vision_config"]["hidden_size"] if "text_config" in config else None


@dataclass(frozen=True)
class WindowBatch(ImageBatch):
    """Regions, with the patch states that they were pooled from, so that `pool` can embed any other box."""

    patches: Sequence[Tensor] = ()  # [rows, columns, width] for each photo


class _SiglipImage(TunableImageBackbone):
    """The base class of SigLIP's two kinds of image half: fixed-size and NaFlex."""

    has_boxes = True
    has_whole = True
    normalize: Normalize

    def __init__(self, name: str, model_class: type) -> None:
        super().__init__()
        self.model = load_pretrained(model_class, name, dtype=torch.float32)
        if not self.model.use_head:
            raise TernError(f"Cannot load the model {name!r}: it has no pooling head. Give a SigLIP that has one.")
        self.width = self.model.config.hidden_size

    def preprocessing_key(self) -> str:
        return f"{self.photo_transform} {self.normalize}"

    def blocks(self) -> Sequence[nn.Module]:
        return self.model.encoder.layers

    def run_block(self, block: nn.Module, states: Tensor, mask: Tensor | None = None) -> Tensor:
        return block(states, mask)

    def final_layers(self) -> list[nn.Module]:
        return [self.model.post_layernorm, self.model.head]

    def final_lora_layers(self) -> list[nn.Module]:
        return [self.model.head.mlp]

    def start_training(self, *, dtype: torch.dtype = torch.float32, checkpoints: bool = False) -> None:
        super().start_training(dtype=dtype, checkpoints=checkpoints)
        use_fastest_attention(self.model)

    def pool(self, patches: Tensor, boxes: Tensor) -> Tensor:
        """One photo's patches, [rows, columns, width], and any boxes, [boxes, 4] -> [boxes, width]."""
        covered = coverage(boxes, *patches.shape[:2])
        return _attention_pool(self.model.head, patches.flatten(0, 1)[None], covered[None])[0]


class SiglipWindows(_SiglipImage):
    """The image half of a SigLIP that resizes every photo to a fixed size, whatever its aspect ratio."""

    photo_transform: FixedResize

    def __init__(self, name: str) -> None:
        from transformers import AutoImageProcessor, SiglipVisionModel  # slow to import

        super().__init__(name, SiglipVisionModel)
        side = self.model.config.image_size
        patch_size = self.model.config.patch_size
        patches_per_side = side // patch_size
        # The model ignores a rim that is narrower than a patch, so it takes any size that has as many patches.
        sides = range(patches_per_side * patch_size, (patches_per_side + 1) * patch_size)
        processor = load_pretrained(AutoImageProcessor, name)
        self.photo_transform, self.normalize = fixed_size_transforms(name, processor, sides)
        self.is_traceable = self.photo_transform.resample in FILTERS
        self.input_size = InputSize(side, side, reducing_gap=REDUCING_GAP)
        self.grid = (patches_per_side, patches_per_side)
        self.boxes = windows(*self.grid)
        self.coverage = _coverage_of_whole_and_windows(self.grid, patches_per_side**2)[None]

    def traceable_forward(self, photos: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        states = self.run_blocks(self._embed_pixels(run_resize(self.photo_transform, photos, sizes)))
        vectors = _attention_pool(self.model.head, self.model.post_layernorm(states), self.coverage)
        return vectors[:, 1:], self.boxes.expand(vectors.shape[0], -1, -1), vectors[:, 0]

    def embed(self, photos: Sequence[dict[str, Tensor]]) -> Tensor:
        return self._embed_pixels(torch.stack([photo["pixels"] for photo in photos]))

    def pool_regions(self, states: Tensor, photos: Sequence[dict[str, Tensor]]) -> ImageBatch:
        patches = self.model.post_layernorm(states)
        if not self.gives_tokens:
            whole = _attention_pool(self.model.head, patches, self.coverage[:, :1])
            return ImageBatch(Ragged.of(whole), None, whole[:, 0])
        vectors = _attention_pool(self.model.head, patches, self.coverage)
        boxes = Ragged.of([self.boxes] * len(photos)).to(vectors.device)
        return WindowBatch(Ragged.of(vectors[:, 1:]), boxes, vectors[:, 0], list(patches.unflatten(1, self.grid)))

    def _embed_pixels(self, pixels: Tensor) -> Tensor:
        """[photos, height, width, 3], from 0 to 255 -> [photos, positions, hidden width]."""
        return self.model.embeddings(self.normalize(pixels).permute(0, 3, 1, 2))


class NaflexWindows(_SiglipImage):
    """The image half of a NaFlex SigLIP 2, which keeps a photo's aspect ratio, so the patch grid varies by photo.

    Each photo's patches are padded to the same number, and attention and pooling leave the padding out.
    """

    photo_transform: NaflexResize

    def __init__(self, name: str) -> None:
        from transformers import Siglip2ImageProcessor, Siglip2VisionModel  # slow to import

        super().__init__(name, Siglip2VisionModel)
        processor = load_pretrained(Siglip2ImageProcessor, name)
        self.photo_transform = NaflexResize.of(processor)
        self.normalize = Normalize.of(processor)
        side = math.ceil(math.sqrt(processor.max_num_patches)) * processor.patch_size
        self.input_size = InputSize(side, side, reducing_gap=REDUCING_GAP)

    def embed(self, photos: Sequence[dict[str, Tensor]]) -> Tensor:
        patches = torch.stack([photo["pixels"] for photo in photos])
        normalized = self.normalize(patches.unflatten(2, (-1, 3))).flatten(2)
        return self.model.embeddings(normalized, torch.stack([photo["grid"] for photo in photos]))

    def block_arguments(self, photos: Sequence[dict[str, Tensor]]) -> tuple[Tensor]:
        """The mask that is added to the attention's logits, [photos, 1, 1, positions]: -inf for padding, or else 0."""
        return (self._is_patch(photos).log()[:, None, None],)

    def pool_regions(self, states: Tensor, photos: Sequence[dict[str, Tensor]]) -> ImageBatch:
        states = self.model.post_layernorm(states)
        if not self.gives_tokens:
            whole = _attention_pool(self.model.head, states, self._is_patch(photos)[:, None])
            return ImageBatch(Ragged.of(whole), None, whole[:, 0])
        grids = [(rows, columns) for rows, columns in torch.stack([photo["grid"] for photo in photos]).tolist()]
        covered = torch.stack([_coverage_of_whole_and_windows(grid, states.shape[1]) for grid in grids])
        vectors = _attention_pool(self.model.head, states, covered)
        boxes = Ragged.of([windows(*grid) for grid in grids]).to(vectors.device)
        patches = [padded[: math.prod(grid)].unflatten(0, grid) for padded, grid in zip(states, grids, strict=True)]
        return WindowBatch(Ragged.of(vectors[:, 1:]), boxes, vectors[:, 0], patches)

    def _is_patch(self, photos: Sequence[dict[str, Tensor]]) -> Tensor:
        """[photos, positions]: 1 for a patch of the photo, and 0 for padding."""
        counts = torch.stack([photo["grid"] for photo in photos]).prod(1, keepdim=True)
        return (torch.arange(self.photo_transform.max_patches, device=counts.device) < counts).float()


def _attention_pool(head: Any, patches: Tensor, covered: Tensor) -> Tensor:
    """SigLIP's pooling head, for many boxes at once: [photos, patches, width] -> [photos, boxes, width].

    `covered`, [photos or 1, boxes, patches], is the fraction c of each patch that lies in each box. A box attends to
    its patches with the weights softmax(q·k + log c), where q is the head's one learnt query.

    The products are rearranged so that no patch is projected: the query is multiplied into the keys' weights first, and
    the values' weights are applied after the pooling.
    """
    attention = head.attention
    to_query, to_key, to_value = attention.in_proj_weight.unflatten(0, (3, attention.num_heads, -1))
    query_bias, _, value_bias = attention.in_proj_bias.unflatten(0, (3, attention.num_heads, -1))
    # Logits in low precision would distort the attention weights.
    with torch.autocast(patches.device.type, enabled=False):
        query = (to_query @ head.probe.flatten() + query_bias) * attention.head_dim**-0.5  # [heads, head width]
        logits = patches.float() @ (query[:, None] @ to_key)[:, 0].T  # [photos, patches, heads]
    log_covered = covered.log().to(patches.device, non_blocking=True)
    weights = (logits.mT[:, None] + log_covered[:, :, None]).softmax(3)  # [photos, boxes, heads, patches]
    means = (weights.flatten(1, 2) @ patches).unflatten(1, weights.shape[1:3])  # [photos, boxes, heads, width]
    values = torch.einsum("pbhw,hvw->pbhv", means, to_value) + value_bias
    pooled = attention.out_proj(values.flatten(2))
    return pooled + head.mlp(head.layernorm(pooled))


def _coverage_of_whole_and_windows(grid: tuple[int, int], positions: int) -> Tensor:
    """[1 + windows, positions]: the `coverage` of the whole image and of each window. Padding gets 0."""
    whole = torch.ones(1, math.prod(grid))
    covered = torch.cat([whole, coverage(windows(*grid), *grid)])
    return F.pad(covered, (0, positions - math.prod(grid)))
