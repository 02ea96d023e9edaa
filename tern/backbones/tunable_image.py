"""The base class of image backbones whose last blocks can be fine-tuned."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from PIL import Image
from torch import Tensor

from tern.backbones.image import ImageBackbone
from tern.backbones.tuning import Tunable
from tern.data.batches import ImageBatch
from tern.runtime.cpu_kernels import CpuKernels
from tern.runtime.devices import device_of


class TunableImageBackbone(Tunable, ImageBackbone):
    """An image backbone in three stages: `embed`, then each of `blocks`, then `pool_regions`.

    A subclass writes those, `final_layers` and `preprocess`, but no `forward`. `preprocess` must give the photo under
    "pixels", best as uint8. Its other tensors are cached along with the frozen blocks' output.
    """

    _frozen_in_int8 = False

    def embed(self, photos: Sequence[dict[str, Tensor]]) -> Tensor:
        """All that comes before the blocks: preprocessed photos -> [photos, positions, hidden width].

        The number of positions must be the same for every photo.
        """
        raise NotImplementedError

    def block_arguments(self, photos: Sequence[dict[str, Tensor]]) -> tuple[Tensor, ...]:
        """What `run_block` takes after the states, such as a mask of padding. The photos may lack their "pixels"."""
        return ()

    def pool_regions(self, states: Tensor, photos: Sequence[dict[str, Tensor]]) -> ImageBatch:
        """All that comes after the blocks: [photos, positions, hidden width] -> regions and whole images.

        `photos` hold the other tensors from `preprocess`. If `gives_tokens` is False, the whole image may be returned
        as the only region.
        """
        raise NotImplementedError

    def forward(self, photos: Sequence[dict[str, Tensor]]) -> ImageBatch:
        if self.is_being_trained:
            return self.trained_part(self.frozen_part(photos))
        return self.pool_regions(self.run_blocks(self.embed(photos), *self.block_arguments(photos)), photos)

    def run_blocks(self, states: Tensor, *arguments: Tensor) -> Tensor:
        """All the blocks: [photos, positions, hidden width] -> the same."""
        for block in self.blocks():
            states = self.run_block(block, states, *arguments)
        return states

    def run_frozen_blocks_in_int8(self) -> None:
        """Call this after `start_training`, on a CPU. The blocks that train keep their precision."""
        self._frozen_in_int8 = True
        self.frozen_part_key += " int8"

    @torch.no_grad()
    def frozen_part(self, photos: Sequence[dict[str, Tensor]]) -> list[dict[str, Tensor]]:
        """The photos with "states", [positions, hidden width], in place of their "pixels"."""
        with _in_int8() if self._frozen_in_int8 else self._autocast():
            states = self._run_frozen_blocks(self.embed(photos), *self.block_arguments(photos))
        outputs = []
        for photo, photo_states in zip(photos, states, strict=True):
            others = {name: tensor for name, tensor in photo.items() if name != "pixels"}
            outputs.append(others | {"states": photo_states})
        return outputs

    def trained_part(self, photos: Sequence[dict[str, Tensor]]) -> ImageBatch:
        """The regions of photos that have been through `frozen_part`."""
        with torch.autocast(device_of(self).type, enabled=False):  # a CPU's autocast to bf16 refuses to stack fp16
            states = torch.stack([photo["states"] for photo in photos]).float()
        arguments = self.block_arguments(photos)
        with self._autocast():
            for block in self._trained_blocks():
                states = self._call_trained(self.run_block, block, states, *arguments)
            return self.pool_regions(states, photos)

    @torch.no_grad()
    def hidden_values_per_photo(self) -> int:
        """Positions times hidden width, as measured on a blank photo."""
        blank = self.preprocess(Image.new("RGB", (64, 64)))
        return self.embed([{name: tensor.to(device_of(self)) for name, tensor in blank.items()}]).numel()


@contextmanager
def _in_int8() -> Iterator[None]:
    with torch.autocast("cpu", enabled=False), CpuKernels("int8"):  # the trainer's autocast would override int8
        yield
