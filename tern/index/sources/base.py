"""The base class of what an index is built from: it lists images and captions, and encodes those that are asked for."""

import itertools
from collections.abc import Iterator, Mapping, Sequence, Set
from functools import cached_property
from typing import Any

from tern.backbones.feed import PhotoFeed
from tern.data.collection import Collection
from tern.data.reranker_data import RerankerOrigins
from tern.index.items import Entries, Item
from tern.models.dual_encoder import DualEncoder
from tern.models.inference import encode_captions


class IndexSource:
    """A subclass implements `image_items` and `images`.

    An update compares each item that the source `offered` with the `indexed` one of the same id. It then asks for the
    encodings of the new and the changed ones, by their `positions` in `image_items` or `caption_items`.
    """

    def __init__(self, collection: Collection, model: DualEncoder) -> None:
        self.collection = collection
        self.model = model
        self.precision: str | None = None  # the precision that the index will record for the photos, if known
        self.reranker_origins: RerankerOrigins = {}  # what made each reranker's data
        self.fields: Mapping[str, dict[str, Any]] = {}  # by image id
        self.field_kinds: Mapping[str, str] = {}
        self.unread: dict[str, str] = {}  # by image id: why `images` could not read it, and so left it out

    @cached_property
    def image_items(self) -> Sequence[Item]:
        """The source's images, with only the details that are known without reading a photo."""
        raise NotImplementedError

    @cached_property
    def caption_items(self) -> Sequence[Item]:
        return [
            Item(caption_id, image.file, text=text, image=image.id, fields=self.fields.get(image.id, {}))
            for image in self.collection.images
            for caption_id, text in zip(image.caption_ids, image.captions, strict=True)
        ]

    def images_among(self, ids: Set[str]) -> list[Item]:
        """Those of `image_items` that have these ids."""
        return [image for image in self.image_items if image.id in ids] if ids else []

    def images(self, positions: Sequence[int] | None = None) -> Iterator[Entries]:
        """Encode some images, by default all."""
        raise NotImplementedError

    def captions(self, positions: Sequence[int] | None = None) -> Iterator[Entries]:
        """Encode some captions, by default all."""
        items = self.caption_items if positions is None else [self.caption_items[position] for position in positions]
        return encode_caption_items(self.model, items)

    def is_unchanged(self, indexed: Item, offered: Item) -> bool:
        """Whether the indexed image is up to date, in both its encoding and its metadata."""
        return indexed == offered

    def item_for_same_encoding(self, indexed: Item, offered: Item) -> Item | None:
        """The image's new item if only its metadata has changed. None if it must be encoded again."""
        return offered if indexed.stamp and indexed.stamp == offered.stamp else None

    def is_same_image(self, indexed: Item, offered: Item) -> bool:
        """Whether both items are the same picture. This is how a source is recognised after it has moved."""
        if indexed.stamp is None:
            return indexed.file == offered.file
        return indexed.stamp == offered.stamp


def encode_caption_items(model: DualEncoder, items: Sequence[Item]) -> Iterator[Entries]:
    remaining = iter(items)
    for encoding in encode_captions(model, [str(item.text) for item in items]):
        yield Entries(list(itertools.islice(remaining, len(encoding))), model.for_search(encoding))


def precision_to_record(feed: PhotoFeed, requested: str | None, recorded: str | None) -> str:
    """The precision for the manifest: the `recorded` one, unless there is none or the user has `requested` one.

    So an update on a device that lacks the index's precision does not change the record.
    """
    return recorded if recorded and not requested else feed.precision
