"""The base class of text backbones: networks that turn token ids into a state for each token."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from torch import Tensor, nn

from tern.backbones.tokenizer import BaseTokenizer
from tern.data.provenance import Weights
from tern.data.ragged import Ragged
from tern.runtime.targets import Recordable


class TextBackbone(Recordable, nn.Module):
    """Turns token ids into a state for each token. A subclass sets `tokenizer` and `width`, and writes `forward`."""

    tokenizer: BaseTokenizer
    width: int  # of a state
    frozen = False  # if True, it runs once for each caption, and its states are cached under its class and weights
    uses_all_weights = True  # False if some trainable weights get no gradient (DDP's `find_unused_parameters`)

    def forward(self, ids: Ragged) -> Ragged:
        """[tokens] ids -> [tokens, width] states"""
        raise NotImplementedError

    @property
    def pretrained(self) -> dict[str, Weights]:
        """The models that it was loaded from, by name, for the run to record."""
        return {}

    def train(self, mode: bool = True) -> Self:
        """A frozen backbone stays in evaluation mode, since its cached states must not depend on dropout."""
        return super().train(mode and not self.frozen)

    def save_files(self, folder: Path) -> None:
        """Write the files, other than weights, that let a run load this backbone without the pretrained model."""


@dataclass(frozen=True)
class HiddenStates:
    """A batch of texts that has been through the frozen blocks of a backbone, but not yet through the trained ones."""

    states: Ragged  # [positions, width], including the padding of a model that attends to it
    lengths: np.ndarray  # [texts]: the number of tokens, without padding

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: slice | np.ndarray) -> "HiddenStates":
        return HiddenStates(self.states[rows], self.lengths[rows])

    def map(self, change: Callable[[Tensor], Tensor]) -> "HiddenStates":
        return HiddenStates(self.states.map(change), self.lengths)
