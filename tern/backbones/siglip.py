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
from PIL import Image
from torch import Tensor, nn

from tern.backbones.clip_like import ClipLikeFamily, use_fastest_attention
from tern.backbones.clip_like_query import TextLayout
from tern.backbones.image import ImageBackbone, TraceablePreprocess
from tern.backbones.pretrained import config_values, load_pretrained, model_type
from tern.backbones.traceable import FILTERS, run_processor
from tern.backbones.tunable_image import TunableImageBackbone
from tern.backbones.windows import coverage, windows
from tern.data.batches import ImageBatch
from tern.data.ragged import Ragged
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


class _SiglipImage(ImageBackbone):
    """The base class of SigLIP's two kinds of image half: fixed-size and NaFlex."""

    has_boxes = True
    has_whole = True
    input_size: InputSize

    def __init__(self, name: str, model_class: type) -> None:
        from transformers import AutoImageProcessor  # slow to import

        super().__init__()
        self.processor = load_pretrained(AutoImageProcessor, name)
        self.model = load_pretrained(model_class, name, dtype=torch.float32)
        self.width = self.model.config.hidden_size

    def preprocess(self, photo: Image.Image) -> dict[str, Tensor]:
        return dict(self.processor(images=photo, return_tensors="pt"))

    def pool(self, patches: Tensor, boxes: Tensor) -> Tensor:
        """One photo's patches, [rows, columns, width], and any boxes, [boxes, 4] -> [boxes, width]."""
        covered = coverage(boxes, *patches.shape[:2])
        return _attention_pool(self.model.head, patches.flatten(0, 1)[None], covered[None])[0]


class SiglipWindows(TunableImageBackbone, _SiglipImage):
    """The image half of a SigLIP that resizes every photo to a fixed size, whatever its aspect ratio."""

    input_size: InputSize

    def __init__(self, name: str) -> None:
        from transformers import SiglipVisionModel

        super().__init__(name, SiglipVisionModel)
        side = self.model.config.image_size
        size = self.processor.size
        is_squeezed = self.processor.do_resize and size.get("width") == side and size.get("height") == side
        self.input_size = InputSize(side, side, Image.Resampling(self.processor.resample) if is_squeezed else None)
        patches_per_side = side // self.model.config.patch_size
        self.grid = (patches_per_side, patches_per_side)
        self.boxes = windows(*self.grid)
        self.coverage = _coverage_of_whole_and_windows(self.grid, patches_per_side**2)[None]

    def traceable_preprocess(self) -> TraceablePreprocess | None:
        def preprocess(photo: Tensor) -> dict[str, Tensor]:
            return {"pixel_values": run_processor(self.processor, self.input_size, photo)}

        return preprocess if self.processor.resample in FILTERS else None

    def preprocessing_key(self) -> str:
        return self.processor.to_json_string()

    def embed(self, pixel_values: Tensor) -> Tensor:
        return self.model.embeddings(pixel_values)

    def blocks(self) -> Sequence[nn.Module]:
        return self.model.encoder.layers

    def run_block(self, block: nn.Module, states: Tensor) -> Tensor:
        return block(states, None)

    def final_layers(self) -> list[nn.Module]:
        return [self.model.post_layernorm, self.model.head]

    def final_lora_layers(self) -> list[nn.Module]:
        return [self.model.head.mlp]

    def pool_regions(self, states: Tensor, photos: Sequence[dict[str, Tensor]]) -> ImageBatch:
        patches = self.model.post_layernorm(states)
        if not self.gives_tokens:
            whole = _attention_pool(self.model.head, patches, self.coverage[:, :1])
            return ImageBatch(Ragged.of(whole), None, whole[:, 0])
        vectors = _attention_pool(self.model.head, patches, self.coverage)
        boxes = Ragged.of([self.boxes] * len(photos)).to(vectors.device)
        return WindowBatch(Ragged.of(vectors[:, 1:]), boxes, vectors[:, 0], list(patches.unflatten(1, self.grid)))

    def start_training(self, *, dtype: torch.dtype = torch.float32, checkpoints: bool = False) -> None:
        super().start_training(dtype=dtype, checkpoints=checkpoints)
        use_fastest_attention(self.model)


class NaflexWindows(_SiglipImage):
    """The image half of a NaFlex SigLIP 2, which keeps a photo's aspect ratio, so the patch grid varies by photo."""

    def __init__(self, name: str) -> None:
        from transformers import Siglip2VisionModel

        super().__init__(name, Siglip2VisionModel)
        self.model.use_head = False  # `forward` pools the whole image along with the windows
        side = math.ceil(math.sqrt(self.processor.max_num_patches)) * self.processor.patch_size
        self.input_size = InputSize(side, side)

    def forward(self, photos: Sequence[dict[str, Tensor]]) -> WindowBatch:
        inputs = {name: torch.cat([photo[name] for photo in photos]) for name in photos[0]}
        grids = [(rows, columns) for rows, columns in inputs["spatial_shapes"].tolist()]
        states = self.model(**inputs).last_hidden_state
        covered = torch.stack([_coverage_of_whole_and_windows(grid, states.shape[1]) for grid in grids])
        vectors = _attention_pool(self.model.head, states, covered)
        boxes = Ragged.of([windows(*grid) for grid in grids]).to(vectors.device)
        patches = [padded[: math.prod(grid)].unflatten(0, grid) for padded, grid in zip(states, grids, strict=True)]
        return WindowBatch(Ragged.of(vectors[:, 1:]), boxes, vectors[:, 0], patches)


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
