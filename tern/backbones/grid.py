"""The last feature map of any timm or transformers vision backbone, averaged over a grid."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from transformers import AutoImageProcessor, AutoModel

from tern.backbones.image import ImageBackbone
from tern.backbones.pretrained import load_pretrained, pretrained_config
from tern.data.batches import ImageBatch
from tern.data.ragged import Ragged
from tern.errors import TernError
from tern.io.photo_workers import InputSize
from tern.runtime.devices import device_of

_CELLS_A_SIDE = 6


class FeatureGrid(ImageBackbone):
    """6 x 6 cells, or the backbone's own cells where it has fewer. The whole image is the map's mean."""

    has_boxes = has_whole = True
    input_size: InputSize
    _has_square_map = False

    def __init__(self, name: str) -> None:
        super().__init__()
        config = pretrained_config(name)
        (getattr(config, "model_args", None) or {}).pop(
            "num_classes", None
        )  # timm saves it; transformers gives its own
        self.name, model = name, load_pretrained(AutoModel, name, config=config, dtype=torch.float32)
        self.model = getattr(model, "vision_model", model)
        if self.model.main_input_name != "pixel_values":
            raise TernError(f"{name} is not a vision model. Use siglip2, detr or a vision backbone's name.")
        if hasattr(self.model.config, "mask_ratio"):  # a masked autoencoder would drop most patches
            self.model.config.mask_ratio = 0.0
        # Processors crop, each in its own way, and the grid should cover the whole photo. So photos are squeezed
        # here, to the size and with the colour scaling that the processor gives four plain swatches.
        swatches = [Image.new("RGB", (224, 224), colour) for colour in ("#000", "#f00", "#0f0", "#00f")]
        processor = load_pretrained(AutoImageProcessor, name)
        try:
            pixels = processor(images=swatches, return_tensors="pt").pixel_values
            with torch.no_grad():
                self.width = self._feature_maps(pixels[:1]).shape[1]
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
            raise self._refusal(f"it gives no map of features for a photo ({error})") from error
        height, width = pixels.shape[-2:]
        colours = pixels[:, :, height // 2, width // 2]
        self.input_size = InputSize(width, height, Image.Resampling.BICUBIC)
        self.black, self.primaries = colours[0], (colours[1:] - colours[0]) / 255

    def preprocess(self, photo: Image.Image) -> dict[str, Tensor]:
        squeezed = torch.from_numpy(np.array(photo.resize(self.input_size[:2], self.input_size.squeeze)))
        return {"pixels": self.black + squeezed.float() @ self.primaries}

    def forward(self, photos: Sequence[dict[str, Tensor]]) -> ImageBatch:
        maps = self._feature_maps(torch.stack([photo["pixels"] for photo in photos]).permute(0, 3, 1, 2))
        side = min(_CELLS_A_SIDE, maps.shape[-1])
        cells = F.adaptive_avg_pool2d(maps, side).flatten(2).mT
        corners = torch.cartesian_prod(torch.arange(side), torch.arange(side)).flip(1)
        boxes = (torch.cat([corners, corners + 1], dim=1) / side).to(maps.device)
        return ImageBatch(Ragged.of(cells), Ragged.of([boxes] * len(photos)), maps.mean((2, 3)))

    @torch.no_grad()
    def check(self) -> None:
        """Networks order their tokens in many ways. In the right order, most cells of the map change most when
        their own quarter of the photo does."""
        if self._has_square_map:
            return
        width, height, _ = self.input_size
        noise = torch.randn(2, 3, height, width, generator=torch.Generator().manual_seed(0))
        quarters = F.interpolate(torch.eye(5)[:, 1:].view(5, 1, 2, 2), (height, width))  # the first changes nothing
        maps = self._feature_maps((0.1 * noise[0] + quarters * (1 + noise[1])).to(device_of(self))).cpu()
        changes = (maps[1:] - maps[0]).norm(dim=1)  # [quarters, rows, columns]
        strongest = (changes / changes.mean((1, 2), keepdim=True)).argmax(0)
        own = F.interpolate(quarters[1:], strongest.shape, mode="area")[:, 0].gather(0, strongest[None]) > 0
        if own.float().mean() < 0.6:
            raise self._refusal("its outputs do not follow the layout of the photo")

    def _feature_maps(self, pixels: Tensor) -> Tensor:
        """[photos, 3, height, width] -> [photos, feature width, rows, columns]"""
        output = self.model(pixel_values=pixels)
        states = output.last_hidden_state
        if states.ndim == 4:
            maps = states.permute(0, 3, 1, 2) if states.shape[1] == states.shape[2] != states.shape[3] else states
            self._has_square_map = maps.shape[2] == maps.shape[3]  # its channels come first or last, but are known
            return maps
        side = math.isqrt(states.shape[1])  # class and register tokens come first, and are fewer than two rows
        patches = states[:, -side * side :]
        if (order := getattr(output, "ids_restore", None)) is not None:  # a masked autoencoder shuffles them
            patches = patches.take_along_dim(order[..., None], dim=1)
        return patches.mT.unflatten(2, (side, side))

    def _refusal(self, cause: str) -> TernError:
        return TernError(f"Cannot take regions from {self.name}: {cause}. Choose another backbone.")
