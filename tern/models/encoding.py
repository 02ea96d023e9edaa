"""The embeddings that a tower gives: a single vector for each item, and maybe one for each word or region."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tern.data.ragged import Ragged, on_device


@dataclass(frozen=True)
class Encoding:
    """A batch of encoded images or captions.

    Vectors and tokens have unit length, so that inner products are cosines. The one exception is the words of
    `experiment=siglip2`, whose norms are their weights.
    """

    vectors: Tensor  # [items, width]: one for each image or caption
    tokens: Ragged | None = None  # [regions or words, width], where the scorer uses them
    boxes: Ragged | None = None  # [regions, 4]: where each token lies in its photo. The model fills this in
    # A model `with_regions` fills these in, for matching phrases. No scorer reads them.
    regions: Ragged | None = None  # [regions, width]: each region's vector, which is comparable with a text's
    region_boxes: Ragged | None = None  # [regions, 4]

    @staticmethod
    def cat(encodings: Sequence["Encoding"]) -> "Encoding":
        vectors = torch.cat([encoding.vectors for encoding in encodings])
        each = [encoding._sequences() for encoding in encodings]
        names = [name for name in each[0] if all(name in sequences for sequences in each)]
        return Encoding(vectors, **{name: Ragged.cat([sequences[name] for sequences in each]) for name in names})

    @property
    def widths(self) -> list[int]:
        """The width of the vectors, followed by that of the tokens if there are any."""
        if not self.tokens:
            return [self.vectors.shape[1]]
        return [self.vectors.shape[1], self.tokens.values.shape[1]]

    def __len__(self) -> int:
        return len(self.vectors)

    def __getitem__(self, rows: slice | np.ndarray) -> "Encoding":
        vectors = self.vectors[rows if isinstance(rows, slice) else on_device(rows, self.vectors.device)]
        return Encoding(vectors, **{name: ragged[rows] for name, ragged in self._sequences().items()})

    def map(self, change: Callable[[Tensor], Tensor]) -> "Encoding":
        """The encoding with `change` applied to each of its tensors."""
        sequences = {name: ragged.map(change) for name, ragged in self._sequences().items()}
        return Encoding(change(self.vectors), **sequences)

    def prefix(self, dimensions: int | None) -> "Encoding":
        """Matryoshka truncation: the first `dimensions` of each vector and token, rescaled to its original norm.

        None keeps them all.
        """
        if dimensions is None:
            return self

        def cut(rows: Tensor) -> Tensor:
            return F.normalize(rows[:, :dimensions], dim=1) * torch.linalg.vector_norm(rows, dim=1, keepdim=True)

        tokens = None if self.tokens is None else self.tokens.map(cut)
        regions = None if self.regions is None else self.regions.map(cut)
        return replace(self, vectors=cut(self.vectors), tokens=tokens, regions=regions)

    def to(self, device: torch.device) -> "Encoding":
        return self.map(lambda tensor: tensor.to(device))

    def _sequences(self) -> dict[str, Ragged]:
        """The optional fields that it has, by name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Ragged)}
