"""Every model: two towers that never see each other's input, and a scorer."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from tern.backbones.feed import PhotoFeed
from tern.backbones.image import ImageBackbone, Photos, StoredBackbone
from tern.backbones.precision import choose_precision
from tern.backbones.pretrained import pinned_name
from tern.data.batches import ImageBatch, PixelBatch
from tern.data.ragged import Ragged
from tern.data.store import FeatureSpec
from tern.errors import TernError, check_at_least
from tern.models.encoding import Encoding
from tern.models.scorer import Scorer
from tern.models.towers import ImageTower, TextTower
from tern.runtime.devices import device_of

if TYPE_CHECKING:
    from tern.models.architecture import Architecture
    from tern.models.run import SavedRun


class DualEncoder(nn.Module):
    """Each tower takes raw input, or its frozen backbone's saved outputs, through a method of its own."""

    def __init__(
        self,
        image: ImageTower,
        text: TextTower,
        scorer: Scorer,
        architecture: "Architecture",
        description: dict[str, Any],
    ) -> None:
        super().__init__()
        self.image, self.text, self.scorer = image, text, scorer
        self.architecture, self.features = architecture, architecture.features
        self.description = description  # the settings from which `build_model` makes it again
        self.pretrained = self.features.pretrained  # each model that it came from, by name
        self.run: SavedRun | None = None  # that it was loaded from
        self.dimensions: int | None = None  # see `cut_to`
        # Whether a store's regions stand in for the output of its backbone. Otherwise it reads the store's photos.
        self.reads_stored_regions = isinstance(image.backbone, StoredBackbone)

    def cut_to(self, dimensions: int | None) -> Self:
        """From now on, give only the first `dimensions` of each vector and token. None keeps them all."""
        if dimensions is not None:
            check_at_least("dimensions", dimensions, 1)
            if dimensions > self.width:
                raise TernError(f"dimensions is {dimensions}, but the model's vectors have only {self.width}.")
            if dimensions < self.width:
                self.dimensions = self.width = dimensions
        return self

    def photo_feed(
        self, precision: str | None, recorded: str | None = None, others: Sequence[ImageBackbone] = ()
    ) -> PhotoFeed:
        """Brings photos to `encode_photos`, and to `others` that read them too. See `choose_precision`."""
        self.check_reads_photos()
        own = self.image.backbone.network
        return PhotoFeed(
            [own, *others], self.device, choose_precision(precision, self.device, recorded, own.needs_fp32)
        )

    def encode_photos(self, photos: Photos) -> Encoding:
        """For inference: the backbone runs without gradients."""
        self.check_reads_photos()
        return self.encode_regions(photos.through(self.image.backbone))

    def encode_pixels(self, pixels: PixelBatch) -> Encoding:
        return self.encode_regions(pixels.drop_regions(self.image.backbone(pixels.photos)))

    def encode_regions(self, regions: ImageBatch) -> Encoding:
        encoding = self._checked(self.image(regions.map(Tensor.float)), self.image)
        return replace(encoding, boxes=regions.boxes) if encoding.tokens and self.image.keeps_regions else encoding

    def encode_tokens(self, ids: Ragged) -> Encoding:
        return self.encode_states(self.text.backbone(ids))

    def encode_states(self, states: Ragged) -> Encoding:
        return self._checked(self.text(states.map(Tensor.float)), self.text)

    def for_search(self, encoding: Encoding) -> Encoding:
        """The encoding on the CPU, with the single vectors that an index shortlists by in place of its own."""
        vectors = encoding.vectors if self.architecture.distills else self.scorer.single_vectors(encoding)
        return replace(encoding, vectors=vectors).to(torch.device("cpu"))

    @property
    def device(self) -> torch.device:
        return device_of(self)

    @cached_property
    @torch.no_grad()
    def width(self) -> int:
        """Of the single vectors. A tower need not declare it, so a word is encoded to find it out."""
        return self.for_search(self.encode_tokens(self.text.backbone.tokenizer(["a"]).to(self.device))).vectors.shape[1]

    @property
    def reads_photos(self) -> bool:
        return not isinstance(self.image.backbone, StoredBackbone) or self.image.backbone.reads_photos

    def check_reads_photos(self) -> None:
        if not self.reads_photos:
            raise TernError(
                "This model was trained on ready features, so it cannot read photos. "
                "Give it a store made with `tern prepare --features`."
            )

    def check_accepts(self, offered: FeatureSpec, origin: object) -> None:
        """Refuse features other than those that the model was trained on."""
        trained = self.features
        if not self.reads_stored_regions:
            return
        if offered.width != trained.width or (trained.extractor and not trained.has_extractor_of(offered)):
            revision = trained.weights.revision if trained.weights else None
            how = f"with --extractor {pinned_name(str(trained.extractor), revision)}" if revision else "the same way"
            raise TernError(f"The model was trained on {trained}, but {origin} holds {offered}. Prepare it {how}.")
        if trained.has_boxes and not offered.has_boxes:
            raise TernError(
                f"The model was trained with boxes, but {origin} has none. Prepare the features with theirs."
            )

    def _checked(self, encoding: Encoding, tower: nn.Module) -> Encoding:
        if not isinstance(encoding, Encoding) or (self.scorer.uses_tokens and encoding.tokens is None):
            wanted = f"an Encoding{' with tokens, which the scorer uses' * self.scorer.uses_tokens}"
            raise TernError(f"{type(tower).__name__}.forward must return {wanted}.")
        return (encoding if self.scorer.uses_tokens else Encoding(encoding.vectors)).prefix(self.dimensions)
