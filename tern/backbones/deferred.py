"""A fine-tuned image backbone that is built only when a photo comes, which a search by text never waits for."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tern.backbones.image import ImageBackbone
from tern.data.batches import ImageBatch
from tern.data.store import FeatureSpec
from tern.errors import TernError
from tern.runtime.devices import device_of


class DeferredBackbone(ImageBackbone):
    """Loads and saves a run's weights for the backbone that `build` makes, as that would."""

    def __init__(self, features: FeatureSpec, build: Callable[[], ImageBackbone]) -> None:
        super().__init__()
        self.width, self.has_boxes, self.has_whole = features.width, features.has_boxes, features.has_whole
        self._build, self._weights = build, dict[str, Tensor]()
        self.register_buffer("follows_the_device", torch.empty(0), persistent=False)

    @cached_property
    def network(self) -> ImageBackbone:
        network = self._build()
        try:
            network.load_state_dict(self._weights)
        except RuntimeError as error:
            cause = str(error).splitlines()[-1].strip()
            raise TernError(f"The run's image weights do not fit the model that its run.json makes: {cause}") from error
        return network.to(device_of(self)).eval()

    def forward(self, photos: Sequence[dict[str, Tensor]]) -> ImageBatch:
        return self.network(photos)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        self._weights = {name.removeprefix(prefix): own for name, own in state.items() if name.startswith(prefix)}

    def _save_to_state_dict(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        state.update({prefix + name: own for name, own in self._weights.items()})
