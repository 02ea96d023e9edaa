"""Format 1 did not record which image a caption belongs to. This works it out as the captions are read."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tern.index.conditions import Condition, FieldCondition
from tern.index.items import Item
from tern.index.manifest import Manifest
from tern.index.postings import IMAGE_OF_CAPTION
from tern.index.segments import SegmentList


def with_image_ids(captions: SegmentList, images: SegmentList, manifest: Manifest) -> SegmentList:
    """The captions, each of which names its image."""
    return _LinkedCaptions(captions, images) if manifest.version == 1 else captions


class _LinkedCaptions(SegmentList):
    """A caption's image is the one with the same file, or else the one whose id precedes the `#` in the caption's."""

    def __init__(self, captions: SegmentList, images: SegmentList) -> None:
        super().__init__(captions.records, captions.segments, captions.deleted)
        self._image_segments = images

    def items(self, rows: np.ndarray) -> list[Item]:
        return [caption._replace(image=self._image_id(caption)) for caption in super().items(rows)]

    def rows_meeting(self, conditions: Sequence[Condition]) -> np.ndarray:
        """The postings lack the images' ids, so a condition on those is answered here."""
        match conditions:
            case [FieldCondition(field, _, "=", image_ids)] if field == IMAGE_OF_CAPTION:
                rows = [row for image_id in image_ids for row in self._rows_by_image.get(str(image_id), [])]
                return np.array(sorted(rows), np.int64)
        return super().rows_meeting(conditions)

    def _image_id(self, caption: Item) -> str | None:
        if caption.file in self._ids_by_file:
            return self._ids_by_file[caption.file]
        prefix = caption.id.rpartition("#")[0]
        return prefix if prefix in self._images else None

    @cached_property
    def _rows_by_image(self) -> dict[str | None, list[int]]:
        rows: dict[str | None, list[int]] = {}
        for row, caption in zip(self.live_rows.tolist(), self.items(self.live_rows), strict=True):
            rows.setdefault(caption.image, []).append(row)
        return rows

    @cached_property
    def _images(self) -> dict[str, Item]:
        return {image.id: image for image in self._image_segments.items(self._image_segments.live_rows)}

    @cached_property
    def _ids_by_file(self) -> dict[str | None, str]:
        return {image.file: image.id for image in self._images.values() if image.file}
