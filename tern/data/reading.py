"""What tern understood of a source, for the user to check before hours of work depend on it."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from tern.data.collection import SPLITS, Collection
from tern.data.columns import Row
from tern.errors import abridge

log = logging.getLogger(__name__)

_SAMPLES = 3


@dataclass(frozen=True)
class Reading:
    collection: Collection
    facts: Mapping[str, list[str]]  # by heading, such as the layout and the fields
    skipped: Mapping[str, list[str]]  # by the reason
    rows: Mapping[str, list[Row]] = field(default_factory=dict)  # of a catalogue, by image id

    def after_warnings(self) -> Collection:
        for reason, names in self.skipped.items():
            log.warning("Skipped %s (%s): %s.", reason, f"{len(names):,}", abridge(names))
        return self.collection

    def __str__(self) -> str:
        return "\n".join(f"{heading:<9}{text}" for heading, text in self._rows())

    def _rows(self) -> Iterator[tuple[str, str]]:
        yield from ((heading, abridge(own, 3)) for heading, own in self.facts.items())
        images = self.collection.images
        counts = Counter(image.split for image in images)
        for split in filter(counts.get, (*SPLITS, None)):
            captions = sum(len(image.captions) for image in images if image.split == split)
            yield split or "no split", f"{counts[split]:,} images, {captions:,} captions"
        # From both ends and the middle, since captions that have slipped show only further down.
        for row in sorted({(len(images) - 1) * step // (_SAMPLES - 1) for step in range(_SAMPLES)}):
            caption = "".join(f": {' '.join(own.split()):.160}" for own in images[row].captions[:1])
            yield "sample", f"{self.collection.photo(images[row]) or images[row].id}{caption}"
        for reason, names in self.skipped.items():
            yield "skipped", f"{reason} ({len(names):,}): {abridge(names)}"
