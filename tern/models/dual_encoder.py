"""The class of every model: independent image and text towers, and a scorer that compares their encodings."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from tern.backbones.feed import PhotoFeed
from tern.backbones.image import ImageBackbone
from tern.backbones.photos import Photos
from tern.backbones.precision import choose_precision
from tern.backbones.pretrained import pinned_name
from tern.backbones.stored import StoredBackbone
from tern.data.batches import ImageBatch, PixelBatch
from tern.data.collection import Collection
from tern.data.ragged import Ragged
from tern.data.store import FeatureSpec
from tern.errors import TernError, check_at_least
from tern.models.encoding import Encoding
from tern.models.run import SavedRun
from tern.models.scorer import Cosine, Scorer, SingleVectorCosine
from tern.models.settings import ZERO_SHOT
from tern.models.towers import ImageTower, TextTower
from tern.runtime.devices import device_of

EncodeImages = Callable[[Collection], Iterable[Encoding]]  # encodes a collection's images, batch by batch


class DualEncoder(nn.Module):
    """A bi-encoder. Each tower can start from raw input, or from the saved output of its frozen backbone:

        photos or pixels -> image backbone -> regions -> image tower -> Encoding
        token ids        -> text backbone  -> states  -> text tower  -> Encoding

    There is an `encode_` method for each of those inputs.
    """

    is_pretrained = False  # whether it already retrieves well before training
    needs_calibration = False  # whether `calibrate` changes anything
    distills = False  # whether training also teaches the single vectors to rank as the scorer does
    gives_regions = False  # see `with_regions`

    def __init__(self, image: ImageTower, text: TextTower, scorer: Scorer, features: FeatureSpec) -> None:
        super().__init__()
        self.image = image
        self.text = text
        self.scorer = scorer
        self.features = features  # describes the region features that the model is trained on
        self.description: dict[str, Any] = {}  # the settings from which `build_model` makes it again
        self.pretrained = features.pretrained  # the pretrained models that it was built from, by name
        self.run: SavedRun | None = None  # the run that it was loaded from, if any
        self.dimensions: int | None = None  # see `cut_to`
        # True if a store's regions replace the image backbone's output. Otherwise the model reads the store's photos.
        self.reads_stored_regions = isinstance(image.backbone, StoredBackbone)

    def cut_to(self, dimensions: int | None) -> Self:
        """From now on, give only the first `dimensions` of each vector and token. None keeps them all."""
        if dimensions is not None:
            check_at_least("dimensions", dimensions, 1)
            if dimensions > self.width:
                raise TernError(f"`dimensions` is {dimensions}, but the model's vectors have only {self.width}.")
            if dimensions < self.width:
                self.dimensions = self.width = dimensions
        return self

    def score_by_single_vectors(self) -> None:
        """From now on, score by the vectors of `for_search` alone, and not by words and regions."""
        self.scorer = Cosine() if self.distills else SingleVectorCosine(self.scorer)

    @property
    def scores_by_regions(self) -> bool:
        """Whether its score comes from words and regions alone, as TERAN's does."""
        return not self.scorer.uses_vectors

    @property
    def is_clip_like(self) -> bool:
        """Whether it is a pretrained image-text model, or was adapted from one. Its regions are then windows."""
        return self.is_pretrained or self.description.get("_target_") == ZERO_SHOT

    def with_regions(self) -> Self:
        """The same model, sharing its weights, whose encodings of images have `regions` to match phrases with.

        A model that `scores_by_regions` needs none, since its tokens serve.
        """
        model = copy.copy(self)
        model.gives_regions = not self.scores_by_regions
        return model

    def photo_feed(
        self, precision: str | None, recorded: str | None = None, others: Sequence[ImageBackbone] = ()
    ) -> PhotoFeed:
        """A photo loader for `encode_photos`, which also preprocesses each photo for the backbones in `others`.

        `precision` and `recorded` are passed to `choose_precision`.
        """
        self.check_reads_photos()
        backbone = self.image.backbone.network
        chosen = choose_precision(precision, self.device, recorded, backbone.needs_fp32)
        return PhotoFeed([backbone, *others], self.device, chosen)

    def encode_photos(self, photos: Photos) -> Encoding:
        """For inference: the backbone runs without gradients."""
        self.check_reads_photos()
        return self.encode_regions(photos.through(self.image.backbone))

    def encode_pixels(self, pixels: PixelBatch) -> Encoding:
        return self.encode_regions(pixels.drop_regions(self.image.backbone(pixels.photos)))

    def encode_regions(self, regions: ImageBatch) -> Encoding:
        encoding = self._checked(self.image(regions.map(Tensor.float)), self.image)
        if encoding.tokens and self.image.keeps_regions:
            encoding = replace(encoding, boxes=regions.boxes)
        if self.gives_regions:
            encoding = replace(encoding, regions=self._encode_each_region(regions), region_boxes=regions.boxes)
        return encoding

    def encode_tokens(self, ids: Ragged) -> Encoding:
        return self.encode_states(self.text.backbone(ids))

    def encode_states(self, states: Ragged) -> Encoding:
        return self._checked(self.text(states.map(Tensor.float)), self.text)

    def for_search(self, encoding: Encoding) -> Encoding:
        """The encoding on the CPU, with the tower's vectors replaced by those that an index finds candidates with."""
        vectors = encoding.vectors if self.distills else self.scorer.single_vectors(encoding)
        return replace(encoding, vectors=vectors).to(torch.device("cpu"))

    def calibrate(self, training: Collection, encode_images: EncodeImages) -> None:
        """Update any statistics that follow from the weights and the training data. Called before each validation."""

    def order_dimensions(self, training: Collection, encode_images: EncodeImages) -> None:
        """Put the most useful dimensions first. Called before the first step of a run with a Matryoshka loss."""

    def pretrained_weights(self) -> dict[str, Tensor]:
        """The values before any training of the weights that WiSE-FT interpolates."""
        return {}

    @property
    def device(self) -> torch.device:
        return device_of(self)

    @cached_property
    @torch.no_grad()
    def width(self) -> int:
        """The width of the single vectors. A tower need not declare it, so it is measured by encoding one word."""
        return self.for_search(self.encode_tokens(self.text.backbone.tokenizer(["a"]).to(self.device))).vectors.shape[1]

    @property
    def reads_photos(self) -> bool:
        return not isinstance(self.image.backbone, StoredBackbone) or self.image.backbone.reads_photos

    def check_reads_photos(self) -> None:
        if not self.reads_photos:
            raise TernError(
                "This model was trained on ready features, so it cannot read photos. "
                "Give it a store that was prepared from such features."
            )

    def check_accepts(self, offered: FeatureSpec, origin: object) -> None:
        """Refuse features other than those that the model was trained on."""
        trained = self.features
        if not self.reads_stored_regions:
            return
        if offered.width != trained.width or (trained.extractor and not trained.has_extractor_of(offered)):
            revision = trained.weights.revision if trained.weights else None
            how = f"with the extractor {pinned_name(str(trained.extractor), revision)}" if revision else "the same way"
            raise TernError(f"The model was trained on {trained}, but {origin} holds {offered}. Prepare it {how}.")
        if trained.has_boxes and not offered.has_boxes:
            raise TernError(
                f"The model was trained with boxes, but {origin} has none. Prepare the features with theirs."
            )

    def _encode_each_region(self, regions: ImageBatch) -> Ragged:
        """[regions, width]: each region goes through the tower's head as if it were a whole image.

        So it is comparable with a text's vector, whatever the head has learnt. The backbone does not run again.
        """
        features = regions.features.values
        ones = np.ones(len(features), int)
        boxes = None if regions.boxes is None else Ragged(regions.boxes.values, ones)
        images = ImageBatch(Ragged(features, ones), boxes, None if regions.whole is None else features)
        return regions.features.with_values(self._checked(self.image(images.map(Tensor.float)), self.image).vectors)

    def _checked(self, encoding: Encoding, tower: nn.Module) -> Encoding:
        """Validate a tower's output, drop any tokens that the scorer ignores, and truncate it to `dimensions`."""
        uses_tokens = self.scorer.uses_tokens
        if not isinstance(encoding, Encoding) or (uses_tokens and encoding.tokens is None):
            wanted = "an Encoding with tokens, which the scorer uses" if uses_tokens else "an Encoding"
            raise TernError(f"{type(tower).__name__}.forward must return {wanted}.")
        if not uses_tokens:
            encoding = Encoding(encoding.vectors)
        return encoding.prefix(self.dimensions)
