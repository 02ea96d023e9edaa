"""What a tower gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tern.data.ragged import Ragged, on_device


@dataclass(frozen=True)
class Encoding:
    """A batch of encoded images or captions.

    Vectors and tokens have unit length, so that inner products are cosines. The one exception is the words of
    `experiment=siglip2`, whose lengths are their weights.
    """

    vectors: Tensor  # [items, width]: one for each image or caption
    tokens: Ragged | None = None  # [regions or words, width], where the scorer uses them
    boxes: Ragged | None = None  # [regions, 4]: where each token lies in its photo. The model fills this in

    @staticmethod
    def cat(parts: Sequence["Encoding"]) -> "Encoding":
        tokens, boxes = [part.tokens for part in parts if part.tokens], [part.boxes for part in parts if part.boxes]
        vectors = torch.cat([part.vectors for part in parts])
        return Encoding(vectors, Ragged.cat(tokens) if tokens else None, Ragged.cat(boxes) if boxes else None)

    @property
    def widths(self) -> list[int]:
        """Of the vectors, and of any tokens."""
        return [self.vectors.shape[1], *([self.tokens.values.shape[1]] if self.tokens else [])]

    def __len__(self) -> int:
        return len(self.vectors)

    def __getitem__(self, rows: slice | np.ndarray) -> "Encoding":
        vectors = self.vectors[rows if isinstance(rows, slice) else on_device(rows, self.vectors.device)]
        return Encoding(vectors, self.tokens and self.tokens[rows], self.boxes and self.boxes[rows])

    def map(self, change: Callable[[Tensor], Tensor]) -> "Encoding":
        tokens, boxes = (part and part.map(change) for part in (self.tokens, self.boxes))
        return Encoding(change(self.vectors), tokens, boxes)

    def prefix(self, dimensions: int | None) -> "Encoding":
        """The first `dimensions` of each vector and token, scaled to the length that it had. None keeps them all."""
        if dimensions is None:
            return self

        def cut(rows: Tensor) -> Tensor:
            return F.normalize(rows[:, :dimensions], dim=1) * torch.linalg.vector_norm(rows, dim=1, keepdim=True)

        return Encoding(cut(self.vectors), None if self.tokens is None else self.tokens.map(cut), self.boxes)

    def to(self, device: torch.device) -> "Encoding":
        return self.map(lambda tensor: tensor.to(device))
