"""The family of any other timm or transformers vision model: its last feature map is pooled into a grid of regions."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from transformers import AutoImageProcessor, AutoModel

from tern.backbones.family import BackboneFamily
from tern.backbones.image import ImageBackbone
from tern.backbones.pretrained import load_pretrained, pretrained_config
from tern.backbones.traceable import resize
from tern.data.batches import ImageBatch
from tern.data.ragged import Ragged
from tern.errors import TernError
from tern.io.photo_workers import InputSize
from tern.runtime.devices import device_of

_CELLS_PER_SIDE = 6
_MIN_CELLS_IN_PLACE = 0.6  # the fraction of cells that must respond most to their own quarter; see `check`


class GridFamily(BackboneFamily):
    def image_backbone(self) -> ImageBackbone:
        return FeatureGrid(self.name)


class FeatureGrid(ImageBackbone):
    """The regions are 6 x 6 cells of the feature map, or fewer if the map is smaller. The whole image is its mean."""

    has_boxes = True
    has_whole = True
    is_traceable = True
    input_size: InputSize
    colour_offset: Tensor  # [3]
    colour_matrix: Tensor  # [3, 3]
    _layout_is_known = False  # True if the model outputs a square feature map, and not a sequence of tokens

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        config = pretrained_config(name)
        timm_arguments = getattr(config, "model_args", None) or {}
        timm_arguments.pop("num_classes", None)  # timm saves it, and transformers would pass it a second time
        model = load_pretrained(AutoModel, name, config=config, dtype=torch.float32)
        self.model = getattr(model, "vision_model", model)
        if self.model.main_input_name != "pixel_values":
            raise TernError(f"{name} is not a vision model. Use siglip2, detr or a vision backbone's name.")
        if hasattr(self.model.config, "mask_ratio"):  # a masked autoencoder would drop most patches
            self.model.config.mask_ratio = 0.0

        # Processors crop, each in its own way, but the grid should cover the whole photo. So `preprocess` resizes
        # photos itself, and the processor's size and colour normalisation are measured on four single-colour images.
        swatches = [Image.new("RGB", (224, 224), colour) for colour in ("#000", "#f00", "#0f0", "#00f")]
        processor = load_pretrained(AutoImageProcessor, name)
        try:
            pixels = processor(images=swatches, return_tensors="pt").pixel_values
            with torch.no_grad():
                self.width = self._feature_maps(pixels[:1]).shape[1]
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
            raise self._refusal(f"it gives no map of features for a photo ({error})") from error
        height, width = pixels.shape[-2:]
        self.input_size = InputSize(width, height, Image.Resampling.BICUBIC)
        colours = pixels[:, :, height // 2, width // 2]
        self.register_buffer("colour_offset", colours[0], persistent=False)
        self.register_buffer("colour_matrix", (colours[1:] - colours[0]) / 255, persistent=False)

    def preprocess(self, photo: Image.Image) -> dict[str, Tensor]:
        size = self.input_size
        return {"pixels": torch.from_numpy(np.array(photo.resize((size.width, size.height), size.squeeze)))}

    def forward(self, photos: Sequence[dict[str, Tensor]]) -> ImageBatch:
        cells, boxes, whole = self._encode(torch.stack([photo["pixels"] for photo in photos]))
        return ImageBatch(Ragged.of(cells), Ragged.of(boxes), whole)

    def traceable_forward(self, photos: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        size = (self.input_size.height, self.input_size.width)
        new_sizes = torch.tensor(size).expand_as(sizes)
        return self._encode(resize(photos, sizes, new_sizes, size, Image.Resampling.BICUBIC, as_pillow=True))

    @torch.no_grad()
    def check(self) -> None:
        """Refuse a model whose tokens are not its patches, row by row.

        Each quarter of a noise image is perturbed in turn. If the tokens are in that order, most cells of the map
        respond most strongly to the quarter that they lie in.
        """
        if self._layout_is_known:
            return
        width, height = self.input_size.width, self.input_size.height
        base, disturbance = torch.randn(2, 3, height, width, generator=torch.Generator().manual_seed(0))
        # [5, 1, height, width]: an empty mask, and then one for each quarter.
        masks = F.interpolate(torch.eye(5)[:, 1:].view(5, 1, 2, 2), (height, width))
        maps = self._feature_maps((0.1 * base + masks * (1 + disturbance)).to(device_of(self))).cpu()
        changes = (maps[1:] - maps[0]).norm(dim=1)  # [quarters, rows, columns]
        strongest_quarter = (changes / changes.mean((1, 2), keepdim=True)).argmax(0)
        overlaps = F.interpolate(masks[1:], strongest_quarter.shape, mode="area")[:, 0]  # [quarters, rows, columns]
        is_in_place = overlaps.gather(0, strongest_quarter[None]) > 0
        if is_in_place.float().mean() < _MIN_CELLS_IN_PLACE:
            raise self._refusal("its outputs do not follow the layout of the photo")

    def _encode(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[photos, height, width, 3], from 0 to 255 -> what `traceable_forward` returns."""
        maps = self._feature_maps(self._scale_colours(pixels))
        side = min(_CELLS_PER_SIDE, maps.shape[-1])
        cells = F.adaptive_avg_pool2d(maps, side).flatten(2).mT
        corners = torch.cartesian_prod(torch.arange(side), torch.arange(side)).flip(1)
        boxes = (torch.cat([corners, corners + 1], dim=1) / side).to(maps.device)
        return cells, boxes.expand(maps.shape[0], -1, -1), maps.mean((2, 3))

    def _scale_colours(self, pixels: Tensor) -> Tensor:
        """[photos, height, width, 3], from 0 to 255 -> [photos, 3, height, width], as the model takes them."""
        with torch.autocast(pixels.device.type, enabled=False):
            return (self.colour_offset + pixels.float() @ self.colour_matrix).permute(0, 3, 1, 2)

    def _feature_maps(self, pixels: Tensor) -> Tensor:
        """[photos, 3, height, width] -> [photos, feature width, rows, columns]"""
        output = self.model(pixel_values=pixels)
        states = output.last_hidden_state
        if states.ndim == 4:
            has_channels_last = states.shape[1] == states.shape[2] != states.shape[3]
            maps = states.permute(0, 3, 1, 2) if has_channels_last else states
            self._layout_is_known = maps.shape[2] == maps.shape[3]
            return maps
        # Any class and register tokens come first. They are fewer than two rows of patches, so `isqrt` ignores them.
        side = math.isqrt(states.shape[1])
        patches = states[:, -side * side :]
        original_order = getattr(output, "ids_restore", None)
        if original_order is not None:  # a masked autoencoder shuffles the patches
            patches = patches.take_along_dim(original_order[..., None], dim=1)
        return patches.mT.unflatten(2, (side, side))

    def _refusal(self, cause: str) -> TernError:
        return TernError(f"Cannot take regions from {self.name}: {cause}. Choose another backbone.")
