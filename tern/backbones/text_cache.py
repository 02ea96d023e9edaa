"""Caches each caption's token states: after a frozen text backbone, or after the frozen blocks of one that trains.

A caption's cache key is its token ids, and its states are stored in fp16.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tern.backbones.cached_outputs import CachedOutputs, Output, custom_arguments
from tern.backbones.deferred import full_network
from tern.backbones.frozen import fingerprint
from tern.backbones.text import HiddenStates, TextBackbone
from tern.backbones.tunable_text import TunableTextBackbone
from tern.data.ragged import Ragged
from tern.runtime.batching import batches_of
from tern.runtime.devices import device_of

_BATCH_SIZE = 32


class _CachedCaptions(CachedOutputs[Output]):
    """Caches the states of the tokenized captions `ids`. Those of caption i have the shape [lengths[i], width]."""

    noun = "captions"

    def __init__(self, ids: Ragged, lengths: np.ndarray, width: int) -> None:
        super().__init__()
        self.ids = ids
        self.lengths = lengths
        self.width = width

    def _size(self, rows: np.ndarray) -> int:
        return 2 * self.width * int(self.lengths[rows].sum())  # 2 bytes per fp16 value

    def _run(self, ids: Ragged) -> Ragged:
        """[tokens] ids on the CPU -> [positions, width] states"""
        raise NotImplementedError

    def _item_keys(self, rows: np.ndarray) -> list[bytes]:
        return self.ids[rows].map(Tensor.int).to_bytes()

    def _compute(self, rows: np.ndarray) -> Iterator[list[bytes]]:
        for batch in batches_of(rows, _BATCH_SIZE):
            yield self._run(self.ids[batch]).map(Tensor.half).to_bytes()


class CachedStates(_CachedCaptions[Ragged]):
    """The output of a frozen `backbone` for the tokenized captions `ids`."""

    kind = "text"

    def __init__(self, backbone: TextBackbone, ids: Ragged) -> None:
        super().__init__(ids, ids.lengths, backbone.width)
        self.backbone = backbone

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: np.ndarray | slice) -> Ragged:
        """[tokens, width] of these captions."""
        return super().__getitem__(np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows)

    def _decoder(self, rows: np.ndarray) -> Callable[[list[bytes]], Ragged]:
        return partial(_decode_states, self.lengths[rows])

    def _network_key(self) -> str:
        # Buffers are included because a deferred backbone has no parameters, only a `fingerprint` buffer.
        tensors = [*self.backbone.parameters(), *self.backbone.buffers()]
        name = f"{type(self.backbone).__module__}.{type(self.backbone).__qualname__}"
        return fingerprint(tensors, name + custom_arguments(self.backbone)).hex()

    def _run(self, ids: Ragged) -> Ragged:
        return full_network(self.backbone)(ids.to(device_of(self.backbone)))


class CachedTextActivations(_CachedCaptions[HiddenStates]):
    """The output of `backbone.frozen_part` for the tokenized captions `ids`."""

    kind = "activations"

    def __init__(self, backbone: TunableTextBackbone, ids: Ragged) -> None:
        super().__init__(ids, backbone.positions(ids.lengths), backbone.hidden_width())
        self.backbone = backbone

    def _decoder(self, rows: np.ndarray) -> Callable[[list[bytes]], HiddenStates]:
        return partial(_decode_hidden_states, self.lengths[rows], self.ids.lengths[rows])

    def _network_key(self) -> str:
        return self.backbone.frozen_part_key + custom_arguments(self.backbone)

    def _run(self, ids: Ragged) -> Ragged:
        return self.backbone.frozen_part(ids.to(device_of(self.backbone))).states


def _decode_states(positions: np.ndarray, outputs: list[bytes]) -> Ragged:
    """`positions`, [captions], counts each caption's states."""
    states = torch.frombuffer(bytearray().join(outputs), dtype=torch.float16)
    return Ragged(states.view(int(positions.sum()), -1), positions)


def _decode_hidden_states(positions: np.ndarray, lengths: np.ndarray, outputs: list[bytes]) -> HiddenStates:
    return HiddenStates(_decode_states(positions, outputs), lengths)
