"""The CLIP family (Radford et al., ICML 2021), as transformers loads it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tern.backbones.clip_like import ClipLikeFamily, load_dual_encoder, use_fastest_attention
from tern.backbones.clip_like_query import TextLayout
from tern.backbones.image import ImageBackbone
from tern.backbones.pretrained import config_values, load_pretrained
from tern.backbones.traceable import FILTERS, run_resize
from tern.backbones.transforms import REDUCING_GAP, FixedResize, fixed_size_transforms
from tern.backbones.tunable_image import TunableImageBackbone
from tern.backbones.windows import boxes_in_photos, coverage, windows
from tern.data.batches import ImageBatch
from tern.data.ragged import Ragged
from tern.io.photo_workers import InputSize


class ClipFamily(ClipLikeFamily):
    text_layout = TextLayout(is_causal=True, projection="text_projection")

    def image_backbone(self) -> ImageBackbone:
        return ClipWindows(self.name)

    def embedding_width(self) -> int:
        return config_values(self.name)["projection_dim"]


class ClipWindows(TunableImageBackbone):
    """CLIP's image half. The class token represents the whole image, and each region is a window of patches.

    A window's vector is the mean of its patches, passed through the same norm and projection as the class token.
    """

    has_boxes = True
    has_whole = True
    photo_transform: FixedResize

    def __init__(self, name: str) -> None:
        from transformers import AutoImageProcessor  # slow to import

        super().__init__()
        dual_encoder, _ = load_dual_encoder(name)
        self.model = dual_encoder.vision_model
        self.projection = dual_encoder.visual_projection
        self.width = self.projection.out_features
        config = self.model.config
        processor = load_pretrained(AutoImageProcessor, name)
        self.photo_transform, self.normalize = fixed_size_transforms(name, processor, [config.image_size])
        self.is_traceable = self.photo_transform.resample in FILTERS
        self.input_size = InputSize(config.image_size, config.image_size, reducing_gap=REDUCING_GAP)
        patches_per_side = config.image_size // config.patch_size
        self.boxes = windows(patches_per_side, patches_per_side)
        self.window_means = F.normalize(coverage(self.boxes, patches_per_side, patches_per_side), p=1)

    def traceable_forward(self, photos: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        states = self.run_blocks(self._embed_pixels(run_resize(self.photo_transform, photos, sizes)))
        boxes = boxes_in_photos(self.boxes, self.photo_transform.seen_fraction(sizes.flip(1)))
        return self._pool_windows(states), boxes, self._project(states[:, 0])

    def preprocessing_key(self) -> str:
        return f"{self.photo_transform} {self.normalize}"

    def embed(self, photos: Sequence[dict[str, Tensor]]) -> Tensor:
        return self._embed_pixels(torch.stack([photo["pixels"] for photo in photos]))

    def blocks(self) -> Sequence[nn.Module]:
        return self.model.encoder.layers

    def run_block(self, block: nn.Module, states: Tensor) -> Tensor:
        return block(states, None)

    def final_layers(self) -> list[nn.Module]:
        return [self.model.post_layernorm, self.projection]

    def pool_regions(self, states: Tensor, photos: Sequence[dict[str, Tensor]]) -> ImageBatch:
        whole = self._project(states[:, 0])
        if not self.gives_tokens:
            return ImageBatch(Ragged.of(whole[:, None]), None, whole)
        boxes = boxes_in_photos(self.boxes, torch.stack([photo["seen"] for photo in photos]))
        return ImageBatch(Ragged.of(self._pool_windows(states)), Ragged.of(boxes), whole)

    def start_training(self, *, dtype: torch.dtype = torch.float32, checkpoints: bool = False) -> None:
        super().start_training(dtype=dtype, checkpoints=checkpoints)
        use_fastest_attention(self.model)

    def _embed_pixels(self, pixels: Tensor) -> Tensor:
        """[photos, height, width, 3], from 0 to 255 -> [photos, positions, hidden width]."""
        return self.model.pre_layrnorm(self.model.embeddings(self.normalize(pixels).permute(0, 3, 1, 2)))

    def _pool_windows(self, states: Tensor) -> Tensor:
        """[photos, positions, hidden width] -> [photos, windows, width]."""
        return self._project(self.window_means.to(states.device, non_blocking=True) @ states[:, 1:])

    def _project(self, states: Tensor) -> Tensor:
        return self.projection(self.model.post_layernorm(states))
