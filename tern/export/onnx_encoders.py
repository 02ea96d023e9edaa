"""A model's text and image encoders as modules that `torch.onnx.export` can trace, with examples to check them on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from tern.backbones.deferred import full_network
from tern.backbones.photos import Photos
from tern.backbones.stored import StoredBackbone
from tern.data.batches import ImageBatch
from tern.data.ragged import Ragged
from tern.errors import TernError
from tern.export.onnx_sequence import PaddedSequences
from tern.export.onnx_tokenizer import standalone_tokenizer
from tern.models.dual_encoder import DualEncoder
from tern.models.encoding import Encoding

_TEXTS = ["A Red dog and 2 cats run, [SEP] <eos>.", "a", "Über 漢字 and a boat"]
_PHOTO_SIZES = [(420, 630), (261, 97), (500, 40)]
_REGION_COUNTS = [36, 1, 50]


class Example(NamedTuple):
    inputs: dict[str, np.ndarray]  # as an application gives them to the graph for one item
    expected: tuple[Tensor, ...]  # the PyTorch model's vector, [width], and any tokens, [words or regions, width]


class OnnxEncoder(nn.Module):
    """Encodes a batch of texts or images. It takes them padded, and then their lengths or sizes.

    It gives their vectors, [items, width], and any tokens, [items, longest, width], with their counts, [items].
    """

    padded_axes: dict[str, dict[int, str]]  # for each padded input, the names of the axes in which items differ

    def __init__(self, model: DualEncoder) -> None:
        super().__init__()
        self.model = model

    def examples(self) -> list[Example]:
        """Inputs with their expected outputs. The graph is traced on the first two examples, and checked on all."""
        raise NotImplementedError

    def batch_of(self, examples: Sequence[Example]) -> dict[str, np.ndarray]:
        """The examples as the arguments of `forward`."""
        sequences = {name: [example.inputs[name] for example in examples] for name in self.padded_axes}
        lengths = np.array([len(sequence) for sequence in next(iter(sequences.values()))], np.int64)
        return {name: _padded(arrays) for name, arrays in sequences.items()} | {"lengths": lengths}

    def _outputs(self, encoding: Encoding) -> tuple[Tensor, ...]:
        encoding = self.model.for_search(encoding)
        if encoding.tokens is None:
            return (encoding.vectors,)
        tokens = encoding.tokens
        if not isinstance(tokens, PaddedSequences):  # one item's tokens, from an example or a custom tower
            tokens = PaddedSequences(tokens.values[None])
        return encoding.vectors, tokens.slots.masked_fill(~tokens.padding.mask[..., None], 0), tokens.counts

    def _expected(self, one_item: Encoding) -> tuple[Tensor, ...]:
        return tuple(output[0] for output in self._outputs(one_item)[:2])


class OnnxTextEncoder(OnnxEncoder):
    """Takes token ids, [items, length], as `tokenizer` gives them, and each text's number of them, [items]."""

    def __init__(self, model: DualEncoder) -> None:
        super().__init__(model)
        tokenizer = standalone_tokenizer(model.text.backbone.tokenizer)
        if tokenizer is None:
            raise TernError(
                "This model cannot be exported to ONNX: its tokenizer needs Python code, as those of SigLIP 1 and "
                "open_clip do. Use a text model that has a tokenizer.json, such as SigLIP 2, CLIP or BERT."
            )
        self.tokenizer = tokenizer
        self.network = full_network(model.text.backbone)
        self.padded_axes = {"ids": {1: "length"}}

    def forward(self, ids: Tensor, lengths: Tensor) -> tuple[Tensor, ...]:
        return self._outputs(self.model.encode_states(self.network(PaddedSequences(ids, lengths))))

    def examples(self) -> list[Example]:
        original = self.model.text.backbone.tokenizer
        longest = " ".join(["a"] * (original.max_tokens - original.leading - original.trailing))
        examples = []
        for text in (*_TEXTS, longest):
            expected = self._expected(self.model.encode_tokens(original([text])))
            examples.append(Example({"ids": np.array(self.tokenizer.encode(text).ids)}, expected))
        return examples


class OnnxPhotoEncoder(OnnxEncoder):
    """Takes decoded photos, uint8 [items, height, width, 3], with each one's own height and width, [items, 2].

    It does their preprocessing too.
    """

    def __init__(self, model: DualEncoder) -> None:
        super().__init__(model)
        backbone = model.image.backbone
        self.network = backbone.network
        if not self.network.is_traceable:
            name = model.features.extractor if isinstance(backbone, StoredBackbone) else type(self.network).__name__
            raise TernError(
                f"The image backbone {name} cannot be exported to ONNX. Those that can are CLIP and SigLIP at a fixed "
                "image size, and timm's and transformers' plain vision backbones."
            )
        self.padded_axes = {"photos": {1: "height", 2: "width"}}

    def batch_of(self, examples: Sequence[Example]) -> dict[str, np.ndarray]:
        photos = [example.inputs["photo"] for example in examples]
        return {"photos": _padded(photos), "sizes": np.array([photo.shape[:2] for photo in photos], np.int64)}

    def forward(self, photos: Tensor, sizes: Tensor) -> tuple[Tensor, ...]:
        features, boxes, whole = self.network.traceable_forward(photos, sizes)
        regions = ImageBatch(PaddedSequences(features), PaddedSequences(boxes), whole)
        if isinstance(self.model.image.backbone, StoredBackbone):
            regions = self.model.image.backbone.as_stored(regions)
        return self._outputs(self.model.encode_regions(regions))

    def examples(self) -> list[Example]:
        coloured_blocks = Image.fromarray(np.random.default_rng(0).integers(0, 256, (7, 9, 3), np.uint8))
        examples = []
        for size in _PHOTO_SIZES:
            photo = coloured_blocks.resize(size, Image.Resampling.NEAREST)
            expected = self._expected(self.model.encode_photos(Photos([photo])))
            examples.append(Example({"photo": np.array(photo)}, expected))
        return examples


class OnnxRegionEncoder(OnnxEncoder):
    """For a model trained on precomputed features. Takes those, [items, regions, width], and any boxes."""

    def __init__(self, model: DualEncoder) -> None:
        super().__init__(model)
        self.padded_axes = {"features": {1: "regions"}}
        if model.features.has_boxes:
            self.padded_axes["boxes"] = {1: "regions"}

    def forward(self, *, features: Tensor, boxes: Tensor | None = None, lengths: Tensor) -> tuple[Tensor, ...]:
        padded_boxes = None if boxes is None else PaddedSequences(boxes, lengths)
        regions = ImageBatch(PaddedSequences(features, lengths), padded_boxes)
        return self._outputs(self.model.encode_regions(regions))

    def examples(self) -> list[Example]:
        return [self._example(count) for count in _REGION_COUNTS]

    def _example(self, count: int) -> Example:
        random = np.random.default_rng(0)
        widths = {"features": self.model.features.width, "boxes": 4}
        inputs = {name: random.random((count, widths[name]), np.float32) for name in self.padded_axes}
        sequences = {name: Ragged.of([torch.from_numpy(array)]) for name, array in inputs.items()}
        regions = ImageBatch(sequences["features"], sequences.get("boxes"))
        return Example(inputs, self._expected(self.model.encode_regions(regions)))


def _padded(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """The arrays stacked, with zeros after the end of each axis that is short."""
    shape = np.max([array.shape for array in arrays], axis=0)
    return np.stack([np.pad(array, [(0, missing) for missing in shape - array.shape]) for array in arrays])
