"""Images as the tensors that a model takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tern.data.ragged import Ragged
from tern.data.regions import Regions
from tern.data.store import Store


@dataclass(frozen=True)
class ImageBatch:
    """Features stay in fp16 until they reach the model, which halves what is copied to a GPU."""

    features: Ragged  # [regions, width]
    boxes: Ragged | None  # [regions, 4]
    whole: Tensor | None  # [images, width]
    pixels: Tensor | None = None  # [images, 3, height, width], for a model that trains its extractor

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

    @staticmethod
    def stack(images: Sequence[Regions]) -> "ImageBatch":
        """Freshly extracted images, rounded as a store would round them."""
        counts = np.array([len(image.features) for image in images])
        boxes = [image.boxes for image in images if image.boxes is not None]
        wholes = [image.whole for image in images if image.whole is not None]
        return ImageBatch(
            Ragged(torch.from_numpy(np.concatenate([image.features for image in images])).half(), counts),
            Ragged(torch.from_numpy(np.concatenate(boxes)).float(), counts) if boxes else None,
            torch.from_numpy(np.stack(wholes)).half() if wholes else None,
        )

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, rows: slice) -> "ImageBatch":
        return ImageBatch(
            self.features[rows],
            None if self.boxes is None else self.boxes[rows],
            None if self.whole is None else self.whole[rows],
            None if self.pixels is None else self.pixels[rows],
        )

    def to(self, device: torch.device) -> "ImageBatch":
        return self.map(lambda tensor: tensor.to(device, non_blocking=True))

    def map(self, move: Callable[[Tensor], Tensor]) -> "ImageBatch":
        return ImageBatch(
            self.features.with_values(move(self.features.values)),
            None if self.boxes is None else self.boxes.with_values(move(self.boxes.values)),
            None if self.whole is None else move(self.whole),
            None if self.pixels is None else move(self.pixels),
        )
