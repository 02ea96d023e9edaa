"""The CLIP family (Radford et al., ICML 2021), as transformers loads it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from tern.backbones.clip_like import ClipLikeFamily, load_dual_encoder, use_fastest_attention
from tern.backbones.clip_like_query import TextLayout
from tern.backbones.image import ImageBackbone, TraceablePreprocess
from tern.backbones.pretrained import config_values, load_pretrained
from tern.backbones.traceable import FILTERS, run_processor
from tern.backbones.tunable_image import TunableImageBackbone
from tern.backbones.windows import coverage, windows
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
    input_size: InputSize

    def __init__(self, name: str) -> None:
        from transformers import AutoImageProcessor  # slow to import

        super().__init__()
        self.processor = load_pretrained(AutoImageProcessor, name)
        dual_encoder, _ = load_dual_encoder(name)
        self.model = dual_encoder.vision_model
        self.projection = dual_encoder.visual_projection
        self.width = self.projection.out_features
        config = self.model.config
        self.input_size = InputSize(config.image_size, config.image_size)
        patches_per_side = config.image_size // config.patch_size
        self.boxes = windows(patches_per_side, patches_per_side)
        self.window_means = F.normalize(coverage(self.boxes, patches_per_side, patches_per_side), p=1)

    def preprocess(self, photo: Image.Image) -> dict[str, Tensor]:
        pixel_values = self.processor(images=photo, return_tensors="pt").pixel_values
        return {"pixel_values": pixel_values, "boxes": self._boxes_in(torch.tensor(photo.size))}

    def traceable_preprocess(self) -> TraceablePreprocess | None:
        def preprocess(photo: Tensor) -> dict[str, Tensor]:
            size = torch.stack([torch.scalar_tensor(photo.shape[1]), torch.scalar_tensor(photo.shape[0])])
            pixel_values = run_processor(self.processor, self.input_size, photo)
            return {"pixel_values": pixel_values, "boxes": self._boxes_in(size)}

        return preprocess if self.processor.resample in FILTERS else None

    def preprocessing_key(self) -> str:
        return self.processor.to_json_string()

    def embed(self, pixel_values: Tensor) -> Tensor:
        return self.model.pre_layrnorm(self.model.embeddings(pixel_values))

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
        regions = self._project(self.window_means.to(states.device, non_blocking=True) @ states[:, 1:])
        return ImageBatch(Ragged.of(regions), Ragged.of([photo["boxes"] for photo in photos]), whole)

    def start_training(self, *, dtype: torch.dtype = torch.float32, checkpoints: bool = False) -> None:
        super().start_training(dtype=dtype, checkpoints=checkpoints)
        use_fastest_attention(self.model)

    def _project(self, states: Tensor) -> Tensor:
        return self.projection(self.model.post_layernorm(states))

    def _boxes_in(self, size: Tensor) -> Tensor:
        """[windows, 4]: the windows' boxes, as fractions of an original photo whose width and height are `size`.

        If the processor crops, CLIP sees only the photo's central square, so the windows cover only that.
        """
        is_cropped = self.processor.do_center_crop and self.processor.size.get("shortest_edge")
        seen_fraction = size.min() / size if is_cropped else torch.ones(2)
        return 0.5 + (self.boxes - 0.5) * seen_fraction.repeat(2)
