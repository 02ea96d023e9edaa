"""A source after it has been read, and the summary that lets the user check it before hours of work depend on it."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from tern.data.collection import SPLITS, Collection
from tern.data.kinds.field_type import FieldType, describe_fields
from tern.data.layout.layout import Layout
from tern.data.relation import Relation
from tern.data.summary import describe_skipped, format_summary, warn_of_skipped
from tern.errors import counted

log = logging.getLogger(__name__)

_LIKELY_WEIGHT = re.compile("click|grade|relevance", re.IGNORECASE)


@dataclass(frozen=True)
class LoadedSource:
    """The collection that a layout gave, and what was left out. Printed, it is the output of a dry run."""

    layout: Layout
    collection: Collection
    skipped: Mapping[str, list[str]]  # maps a reason for skipping to the names of the skipped items
    notes: Mapping[str, str] = field(default_factory=dict)  # further lines of the summary, by their headings
    joined_types: Mapping[str, FieldType] = field(default_factory=dict)  # of fields from elsewhere than the layout

    @property
    def field_types(self) -> dict[str, FieldType]:
        return {**self.joined_types, **self.layout.field_types}

    def with_note(self, heading: str, text: str) -> "LoadedSource":
        return replace(self, notes={**self.notes, heading: text})

    def with_skipped(self, reason: str, names: list[str]) -> "LoadedSource":
        return replace(self, skipped={**self.skipped, reason: names}) if names else self

    def without_images(self, reason: str, names: Mapping[str, str]) -> "LoadedSource":
        """Skip some more images. `names` maps each one's id to its label in the summary."""
        if not names:
            return self
        collection = self.collection.where(image.id not in names for image in self.collection.images)
        return replace(self, collection=collection).with_skipped(reason, list(names.values()))

    def __str__(self) -> str:
        contents = [*_counts(self.collection), *_relation(self.collection), *describe_fields(self.field_types)]
        contents += _samples(self.collection)
        return format_summary([*self.layout.summary(), *self.notes.items(), *contents, *describe_skipped(self.skipped)])


def log_summary(loaded: LoadedSource) -> None:
    """Say what was understood. What was skipped is a warning, so that a caller in Python sees it too."""
    log.info("%s", replace(loaded, skipped={}))
    warn_of_skipped(loaded.skipped)


def _counts(collection: Collection) -> Iterator[tuple[str, str]]:
    counts = Counter(image.split for image in collection.images)
    for split in (*SPLITS, None):
        if counts[split]:
            captions = sum(len(image.captions) for image in collection.images if image.split == split)
            yield split or "no split", f"{counts[split]:,} images, {captions:,} captions"


def _relation(collection: Collection) -> Iterator[tuple[str, str]]:
    """The summary's lines on right and wrong pairs, groups and weights."""
    if collection.captions:
        repeated = Relation.of(collection).is_shared[: len(collection.captions)].sum()
        if repeated:
            yield "shared", f"{repeated:,} captions are also another image's, and count as right for each"
    if collection.group_field:
        groups = {image.group for image in collection.images if image.group}
        yield "groups", f"{len(groups):,}, by {collection.group_field}"
    weights = [weight for image in collection.images for weight in image.weights]
    likely = [name for name, kind in collection.kinds.items() if kind == "number" and _LIKELY_WEIGHT.search(name)]
    if weights:
        yield "weights", f"{min(weights):g} to {max(weights):g}, from {collection.weight_field}"
    elif likely:
        yield "weights", f"none, so every row is a right pair; `weight_field={likely[0]!r}` would take its 0 for wrong"
    if collection.negatives:
        yield "wrong", f"{counted(len(collection.negatives), 'pair')} of a text and an image, as hard negatives"


def _samples(collection: Collection) -> Iterator[tuple[str, str]]:
    """Sample the first, middle and last image, since misaligned captions may show only further down."""
    last = len(collection) - 1
    for place in sorted({0, last // 2, last}):
        image = collection.images[place]
        caption = f": {' '.join(image.captions[0].split()):.160}" if image.captions else ""
        yield "sample", f"{collection.photo(image) or image.id}{caption}"
