"""A model's two sides as modules that an ONNX graph can hold, each with some inputs to try it on."""

from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from tern.backbones.image import Photos, StoredBackbone
from tern.data.batches import ImageBatch
from tern.data.ragged import Ragged
from tern.errors import TernError
from tern.export.onnx_pixels import preprocessing
from tern.export.onnx_sequence import OneSequence
from tern.export.onnx_tokenizer import standalone_tokenizer
from tern.models.dual_encoder import DualEncoder
from tern.models.encoding import Encoding

_TEXTS = ["A Red dog and 2 cats run, [SEP] <eos>.", "a", "Über 漢字 and a boat"]
_PHOTO_SIZES = [(420, 630), (261, 97)]


class Trial(NamedTuple):
    inputs: dict[str, np.ndarray]  # as an application gives them
    expected: tuple[Tensor, ...]  # what tern itself makes of that text or image


class Side(nn.Module):
    """Encodes one text or one image, as its vector, [width], and any tokens, [words or regions, width]."""

    axes: dict[str, dict[int, str]]  # the names of each input's axes of any length

    def __init__(self, model: DualEncoder) -> None:
        super().__init__()
        self.model = model

    def trials(self) -> list[Trial]:
        raise NotImplementedError

    def outputs(self, encoding: Encoding) -> tuple[Tensor, ...]:
        searched = self.model.for_search(encoding)
        return (searched.vectors[0], searched.tokens.values) if searched.tokens else (searched.vectors[0],)


class TextSide(Side):
    def __init__(self, model: DualEncoder) -> None:
        super().__init__(model)
        if (tokenizer := standalone_tokenizer(model.text.backbone.tokenizer)) is None:
            raise TernError(
                "This model cannot be exported to ONNX: its tokenizer needs Python code, as those of SigLIP 1 and "
                "open_clip do. Use a text model that has a tokenizer.json, such as SigLIP 2, CLIP or BERT."
            )
        self.tokenizer, self.axes = tokenizer, {"ids": {0: "length"}}

    def forward(self, ids: Tensor) -> tuple[Tensor, ...]:
        return self.outputs(self.model.encode_tokens(OneSequence(ids)))

    def trials(self) -> list[Trial]:
        own = self.model.text.backbone.tokenizer
        longest = " ".join(["a"] * (own.max_tokens - own.leading - own.trailing))
        return [
            Trial(
                {"ids": np.array(self.tokenizer.encode(text).ids)}, self.outputs(self.model.encode_tokens(own([text])))
            )
            for text in (*_TEXTS, longest)
        ]


class PhotoSide(Side):
    def __init__(self, model: DualEncoder) -> None:
        super().__init__(model)
        backbone = model.image.backbone
        self.network = backbone.network
        if (preprocess := preprocessing(self.network)) is None:
            name = model.features.extractor if isinstance(backbone, StoredBackbone) else type(self.network).__name__
            raise TernError(
                f"The image backbone {name} cannot be exported to ONNX. Those that can are CLIP and SigLIP at a fixed "
                "image size, and timm's and transformers' plain vision backbones."
            )
        self.preprocess, self.axes = preprocess, {"photo": {0: "height", 1: "width"}}

    def forward(self, photo: Tensor) -> tuple[Tensor, ...]:
        regions, backbone = self.network([self.preprocess(photo)]), self.model.image.backbone
        stored = backbone.as_stored(regions) if isinstance(backbone, StoredBackbone) else regions
        return self.outputs(self.model.encode_regions(stored))

    def trials(self) -> list[Trial]:
        blocks = Image.fromarray(np.random.default_rng(0).integers(0, 256, (7, 9, 3), np.uint8))
        photos = [blocks.resize(size, Image.Resampling.NEAREST) for size in _PHOTO_SIZES]
        return [
            Trial({"photo": np.array(photo)}, self.outputs(self.model.encode_photos(Photos([photo]))))
            for photo in photos
        ]


class RegionSide(Side):
    """For a model that was trained on ready features."""

    def __init__(self, model: DualEncoder) -> None:
        super().__init__(model)
        self.axes = {name: {0: "regions"} for name in ("features", "boxes")[: 1 + model.features.has_boxes]}

    def forward(self, features: Tensor, boxes: Tensor | None = None) -> tuple[Tensor, ...]:
        regions = ImageBatch(OneSequence(features), None if boxes is None else OneSequence(boxes))
        return self.outputs(self.model.encode_regions(regions))

    def trials(self) -> list[Trial]:
        return [self._trial(count) for count in (36, 1, 50)]

    def _trial(self, count: int) -> Trial:
        random, widths = np.random.default_rng(0), {"features": self.model.features.width, "boxes": 4}
        inputs = {name: random.random((count, widths[name]), np.float32) for name in self.axes}
        regions = ImageBatch(*(Ragged.of([torch.from_numpy(own)]) for own in inputs.values()))  # type: ignore[arg-type]
        return Trial(inputs, self.outputs(self.model.encode_regions(regions)))
