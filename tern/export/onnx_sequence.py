"""A batch of padded sequences, for tracing a model into an ONNX graph that takes any number of them, of any lengths.

The model's code works on `Ragged` batches, whose lengths are NumPy arrays. A trace would record those as constants.
This subclass does each operation with tensors alone.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tern.data.ragged import Padding, Ragged


class PaddedSequences(Ragged):
    """Sequences whose `values` include their padding, so that no shape depends on the lengths.

    `slots` are [sequences, longest, ...]. `counts`, [sequences], says how many of each row are tokens: by default, all.
    """

    slots: Tensor
    counts: Tensor

    def __init__(self, slots: Tensor, counts: Tensor | None = None) -> None:
        if counts is None:
            counts = torch.full(slots.shape[:1], slots.shape[1])
        # `Ragged` is a frozen dataclass, which refuses plain assignment.
        vars(self).update(slots=slots, counts=counts, values=slots.flatten(0, 1))

    def __len__(self) -> int:
        """Python makes this a plain number, so a graph that is traced through it takes only so many sequences."""
        return len(self.counts)

    def __bool__(self) -> bool:
        return True

    @property
    def lengths(self) -> np.ndarray:
        # The message ends up in "The text encoder cannot be exported to ONNX (...)", so "it" is the traced encoder.
        raise NotImplementedError("it reads `lengths`, which a graph cannot")

    @property
    def padding(self) -> Padding:
        places = self._places()
        slots = self._starts()[:, None] + places.minimum(self.counts[:, None] - 1)
        return Padding(slots, places < self.counts[:, None], torch.arange(self.values.shape[0]))

    def positions(self) -> Tensor:
        return self._places().expand(self.slots.shape[:2]).flatten()

    def with_padded(self, padded: Tensor) -> Ragged:
        return PaddedSequences(padded, self.counts)

    def with_values(self, values: Tensor) -> Ragged:
        return self.with_padded(values.unflatten(0, self.slots.shape[:2]))

    def with_last(self, tokens: Tensor) -> Ragged:
        is_last = self._places() == self.counts[:, None] - 1
        return self.with_padded(torch.where(is_last[..., None], tokens[:, None], self.slots))

    def map(self, change: Callable[[Tensor], Tensor]) -> Ragged:
        return self.with_values(change(self.values))

    def first(self) -> Tensor:
        return self.slots[:, 0]

    def last(self) -> Tensor:
        return self.values.index_select(0, self._starts() + self.counts - 1)

    def sum(self) -> Tensor:
        is_padding = ~self.padding.mask
        while is_padding.ndim < self.slots.ndim:
            is_padding = is_padding[..., None]
        return self.slots.masked_fill(is_padding, 0).sum(1)

    def prepend(self, heads: Tensor) -> Ragged:
        return PaddedSequences(torch.cat([heads[:, None], self.slots], dim=1), self.counts + 1)

    def trim(self, leading: int, trailing: int) -> Ragged:
        """Drop tokens from both ends, but always keep one. `sym_max` keeps the longest length symbolic."""
        counts = (self.counts - leading - trailing).clamp(min=1)
        starts = self._starts() + (self.counts - 1).clamp(max=leading)
        longest = torch.sym_max(self.slots.shape[1] - leading - trailing, 1)
        return PaddedSequences(
            self.values[starts[:, None] + torch.arange(longest).minimum(counts[:, None] - 1)], counts
        )

    def _places(self) -> Tensor:
        """[longest]: 0, 1, 2 and so on."""
        return torch.arange(self.slots.shape[1])

    def _starts(self) -> Tensor:
        """[sequences]: the index in `values` at which each sequence begins."""
        return torch.arange(self.slots.shape[0]) * self.slots.shape[1]
