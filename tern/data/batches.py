"""Several images as tensors: what an image backbone gives and an image tower takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from tern.data.ragged import Ragged
from tern.data.regions import Regions
from tern.data.store import Store
from tern.io.arrays import spans


@dataclass(frozen=True)
class ImageBatch:
    """Features from a store stay in fp16 until they reach the model, which halves what is copied to a GPU."""

    features: Ragged  # [regions, width]
    boxes: Ragged | None = None  # [regions, 4]: x1, y1, x2, y2 as fractions of the photo
    whole: Tensor | None = None  # [images, width]: each whole image's vector

    @staticmethod
    def read(store: Store, rows: np.ndarray, keep: np.ndarray | None = None) -> "ImageBatch":
        """The images in these rows of a store. `keep`, [regions], marks the regions to read."""
        regions, counts = store.region_rows(rows), store.counts[rows]
        if keep is not None:
            regions, counts = regions[keep], np.add.reduceat(keep, np.cumsum(counts) - counts)
        return ImageBatch(
            Ragged(torch.from_numpy(store.features[regions]), counts),
            None if store.boxes is None else Ragged(torch.from_numpy(store.boxes[regions]), counts),
            None if store.whole is None else torch.from_numpy(store.whole[rows]),
        )

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, rows: slice) -> "ImageBatch":
        whole = None if self.whole is None else self.whole[rows]
        return ImageBatch(self.features[rows], self.boxes and self.boxes[rows], whole)

    def map(self, change: Callable[[Tensor], Tensor]) -> "ImageBatch":
        whole = None if self.whole is None else change(self.whole)
        return ImageBatch(self.features.map(change), self.boxes and self.boxes.map(change), whole)

    def unbind(self) -> list[Regions]:
        """Each image on its own, on the host."""
        host = self.map(Tensor.cpu)
        return [
            Regions(
                one.features.values.numpy(),
                None if one.boxes is None else one.boxes.values.numpy(),
                None if one.whole is None else one.whole[0].numpy(),
            )
            for one in (host[row : row + 1] for row in range(len(self)))
        ]


@dataclass(frozen=True)
class PixelBatch:
    """Preprocessed photos, for a backbone that has no store of its outputs."""

    photos: Sequence[dict[str, Tensor]]
    region_dropout: float = 0.0
    seeds: Sequence[int] = ()  # one for each photo, which decides the regions that it loses

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, rows: slice) -> "PixelBatch":
        return PixelBatch(self.photos[rows], self.region_dropout, self.seeds[rows])

    def map(self, change: Callable[[Tensor], Tensor]) -> "PixelBatch":
        return replace(self, photos=[{name: change(own) for name, own in photo.items()} for photo in self.photos])

    def drop_regions(self, images: ImageBatch) -> ImageBatch:
        """What the backbone made of these photos, less the share `region_dropout` of each one's regions."""
        if not self.region_dropout:
            return images
        each = zip(images.features.lengths[:, None], map(np.random.default_rng, self.seeds), strict=True)
        keep = np.concatenate([kept_regions(count, self.region_dropout, random) for count, random in each])
        return ImageBatch(images.features.select(keep), images.boxes and images.boxes.select(keep), images.whole)


def kept_regions(counts: np.ndarray, dropout: float, random: np.random.Generator) -> np.ndarray:
    """[regions]: marks those that stay when images with `counts` regions lose a share of them, but never all."""
    kept_counts = np.maximum(counts - np.round(dropout * counts), 1)
    owners = np.repeat(np.arange(len(counts)), counts)
    first_ones = spans(np.zeros_like(counts), counts) < kept_counts[owners]
    return first_ones[np.lexsort((random.random(len(owners)), owners))]
