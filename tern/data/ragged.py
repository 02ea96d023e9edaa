"""A ragged tensor: sequences of different lengths, packed end to end so that no work is spent on padding.

Lengths stay on the host, so no operation here waits for a GPU. Gathers use `index_select`, whose backward
pass is deterministic on a CPU; that of `tensor[indices]` is not.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tern.io.arrays import spans


def on_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy a host array to `device` without waiting for the work queued there."""
    return torch.from_numpy(array).to(device, non_blocking=True)


class Padding(NamedTuple):
    """Moves values between [tokens, ...] and [sequences, longest, ...].

    A padded slot repeats its sequence's last token, so a max over slots needs no mask.
    """

    slots: Tensor  # [sequences, longest]: the token in each slot
    mask: Tensor  # [sequences, longest]: True where a slot is not padding
    real: Tensor | None  # [tokens]: each token's index in the flattened slots; None if there is no padding

    def pad(self, values: Tensor) -> Tensor:
        padded = values if self.real is None else values.index_select(0, self.slots.flatten())
        return padded.unflatten(0, self.slots.shape)

    def unpad(self, padded: Tensor) -> Tensor:
        values = padded.flatten(0, 1)
        return values if self.real is None else values.index_select(0, self.real)


@dataclass(frozen=True, eq=False)
class Ragged:
    """A batch of sequences, such as each caption's words or each image's regions, without padding."""

    values: Tensor  # [tokens, ...]
    lengths: np.ndarray  # [sequences], each at least 1

    @staticmethod
    def of(sequences: Sequence[Tensor] | Tensor) -> "Ragged":
        """Pack the sequences, each of which is a tensor of [length, ...]."""
        return Ragged(torch.cat(list(sequences)), np.array([len(sequence) for sequence in sequences]))

    @staticmethod
    def cat(batches: Sequence["Ragged"]) -> "Ragged":
        values = torch.cat([batch.values for batch in batches])
        return Ragged(values, np.concatenate([batch.lengths for batch in batches]))

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: slice | np.ndarray) -> "Ragged":
        """Select sequences. A slice gives a view of `values`, and an array gives a copy."""
        starts, lengths = self.starts[rows], self.lengths[rows]
        if isinstance(rows, slice):
            return Ragged(self.values[starts[0] : starts[-1] + lengths[-1]], lengths)
        return Ragged(self._gather(spans(starts, lengths)), lengths)

    @cached_property
    def starts(self) -> np.ndarray:
        """[sequences]: the index in `values` at which each sequence begins."""
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def padding(self) -> Padding:
        steps = np.arange(self.lengths.max())
        mask = steps < self.lengths[:, None]
        slots = self.starts[:, None] + np.minimum(steps, self.lengths[:, None] - 1)
        device = self.values.device
        real = None if mask.all() else on_device(np.flatnonzero(mask), device)
        return Padding(on_device(slots, device), on_device(mask, device), real)

    def padded(self) -> Tensor:
        """[sequences, longest, ...]. A short sequence repeats its last token; `padding.mask` is False there."""
        return self.padding.pad(self.values)

    def with_padded(self, padded: Tensor) -> "Ragged":
        """The same sequences with new values, given as [sequences, longest, ...]."""
        return Ragged(self.padding.unpad(padded), self.lengths)

    def with_values(self, values: Tensor) -> "Ragged":
        """The same sequences with new values, [tokens, ...]."""
        return Ragged(values, self.lengths)

    def with_last(self, tokens: Tensor) -> "Ragged":
        """Replace each sequence's last token with its row of `tokens`, [sequences, ...]."""
        ends = on_device(self.starts + self.lengths - 1, self.values.device)
        return self.with_values(self.values.index_copy(0, ends, tokens))

    def map(self, change: Callable[[Tensor], Tensor]) -> "Ragged":
        """The same sequences, with `change` applied to their [tokens, ...] values."""
        return Ragged(change(self.values), self.lengths)

    def select(self, keep: np.ndarray) -> "Ragged":
        """Keep only the tokens for which the mask `keep`, [tokens], is True."""
        return Ragged(self._gather(np.flatnonzero(keep)), np.add.reduceat(keep, self.starts))

    def to(self, device: torch.device) -> "Ragged":
        return self.with_values(self.values.to(device, non_blocking=True))

    def to_bytes(self) -> list[bytes]:
        """Each sequence's values, to hash or to store."""
        return [sequence.tobytes() for sequence in np.split(self.values.cpu().numpy(), self.starts[1:])]

    def positions(self) -> Tensor:
        """[tokens]: each token's position in its sequence."""
        return on_device(spans(np.zeros_like(self.lengths), self.lengths), self.values.device)

    def first(self) -> Tensor:
        """[sequences, ...]: each sequence's first token."""
        return self._gather(self.starts)

    def last(self) -> Tensor:
        """[sequences, ...]: each sequence's last token."""
        return self._gather(self.starts + self.lengths - 1)

    def sum(self) -> Tensor:
        """[sequences, ...]: the sum of each sequence's tokens."""
        owners = on_device(np.repeat(np.arange(len(self)), self.lengths), self.values.device)
        return self.values.new_zeros(len(self), *self.values.shape[1:]).index_add(0, owners, self.values)

    def prepend(self, heads: Tensor) -> "Ragged":
        """Insert each row of `heads`, [sequences, ...], at the start of its sequence."""
        order = np.insert(np.arange(len(self.values)) + len(self), self.starts, np.arange(len(self)))
        values = torch.cat([heads, self.values]).index_select(0, on_device(order, self.values.device))
        return Ragged(values, self.lengths + 1)

    def trim(self, leading: int, trailing: int) -> "Ragged":
        """Cut tokens from both ends of each sequence, but always keep at least one token."""
        lengths = np.maximum(self.lengths - leading - trailing, 1)
        return Ragged(self._gather(spans(self.starts + np.minimum(leading, self.lengths - 1), lengths)), lengths)

    def _gather(self, tokens: np.ndarray) -> Tensor:
        return self.values.index_select(0, on_device(tokens, self.values.device))
