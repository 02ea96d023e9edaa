"""What a search needs of an index, be it a local folder or a collection in a database."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from tern.errors import TernError
from tern.index.candidates import Candidates
from tern.index.fields import FieldSummary
from tern.index.gallery import Gallery
from tern.index.items import Item
from tern.index.location import IndexLocation
from tern.index.manifest import Manifest
from tern.index.segment_gallery import SegmentGallery
from tern.models.dual_encoder import DualEncoder
from tern.rerank.regions import REGIONS


class NotIndexed(TernError):
    """An id that the index does not hold."""


class Snapshot(ABC):
    """An index's description, its model, and its images and captions. Threads may share it."""

    # Whether it goes on giving the same rows while the index changes. If not, check `is_current` before each use.
    is_isolated: ClassVar[bool]

    location: IndexLocation
    trust_code: bool
    manifest: Manifest
    model: DualEncoder
    images: Gallery
    captions: SegmentGallery
    photo_folder: Path | None

    @abstractmethod
    def is_current(self) -> bool:
        """Whether the index is as it was when this was opened."""

    @abstractmethod
    def why_unreadable(self) -> str | None:
        """Why it must not be searched any more, if so, in words that a server may give to anyone."""

    @abstractmethod
    def candidates(self, gallery: Gallery, name: str) -> Candidates:
        """The source of candidates for its images or its captions. `name` is that of a file in conf/candidates/."""

    @property
    @abstractmethod
    def fields(self) -> list[FieldSummary]:
        """A summary of each field that at least one image has."""

    @property
    @abstractmethod
    def has_photos(self) -> bool:
        """Whether the index knows where its photo files are."""

    @abstractmethod
    def path(self, item: Item) -> Path | None:
        """The photo of an image or of a caption, where the index knows it."""

    @property
    def identity(self) -> dict[str, Any]:
        """The model's path and hash, as results and exports record them."""
        return self.manifest.model.as_json()

    @property
    def matches_words(self) -> bool:
        """Whether a search can tell which region each word of the query matched."""
        return self.model.text.keeps_words and self.images.has_boxes

    @property
    def has_regions(self) -> bool:
        """Whether a search can match phrases with regions."""
        return REGIONS in self.manifest.reranker_origins or self.model.scores_by_regions

    def image(self, image_id: str) -> Item:
        item = self.images.find(*self.images.stored_ids([image_id])) if isinstance(image_id, str) else None
        if item is None:
            raise NotIndexed(f"There is no image {image_id!r} in the index.")
        return item
