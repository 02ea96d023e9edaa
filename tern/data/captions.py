"""Reads a caption file or a data set's folder as a Collection, for training and evaluation. See docs/data.md."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from tern.data.catalogue_join import CatalogueTable, join_catalogue
from tern.data.collection import Collection
from tern.data.field_roles import with_roles
from tern.data.kinds.choices import check_are_fields
from tern.data.layout import Contents, Layout, Overrides, Record, detect, read
from tern.data.layout.overrides import NO_OVERRIDES
from tern.data.listed_images import SkippedNames, list_images, nothing_left
from tern.data.loaded_source import LoadedSource
from tern.data.other_fields import sort_fields
from tern.data.summary import warn_of_skipped

__all__ = ["CatalogueTable", "collect_images", "load_layout", "load_source", "read_captions", "read_photo_folder"]

IN_NO_SPLIT = "images that are in no split"
_WITHOUT_CAPTIONS = "images without captions"


def read_captions(
    source: Path, overrides: Overrides = NO_OVERRIDES, catalogue: CatalogueTable | None = None
) -> Collection:
    """The collection that `load_source` reads. Logs a warning for whatever was skipped."""
    loaded = load_source(source, overrides, catalogue)
    warn_of_skipped(loaded.skipped)
    return loaded.collection


def read_photo_folder(folder: Path) -> Collection:
    """A folder's photos without captions, each known by its relative path."""
    return read_captions(folder, Overrides(contents=Contents.PHOTOS))


def load_source(
    source: Path,
    overrides: Overrides = NO_OVERRIDES,
    catalogue: CatalogueTable | None = None,
    layout: Layout | None = None,
) -> LoadedSource:
    """Detect the source's layout, unless it is given, and read it. The photos need not be there.

    With a `catalogue`, the source names its images by that table's ids.
    """
    if not catalogue:
        return load_layout(layout or detect(source, overrides))
    loaded = join_catalogue(_load(detect(source, replace(overrides, contents=Contents.PAIRS_BY_ID))), catalogue)
    check_are_fields(overrides.fields, loaded.field_types)
    return replace(loaded, collection=with_roles(loaded.collection, overrides.group_field, overrides.weight_field))


def load_layout(layout: Layout) -> LoadedSource:
    """Read a source whose layout is known, with the groups and weights that its overrides choose."""
    overrides = layout.overrides
    check_are_fields(overrides.fields, layout.field_types)
    loaded = _load(layout)
    collection = with_roles(loaded.collection, overrides.group_field, overrides.weight_field)
    loaded = replace(loaded, collection=collection)
    if overrides.group_field:
        # An image may get its texts from its group, so those without any can be found only after grouping.
        pairs_with_text = zip(collection.image_ids, collection.has_text, strict=True)
        textless = {image_id: image_id for image_id, has_text in pairs_with_text if not has_text}
        loaded = loaded.without_images(_WITHOUT_CAPTIONS, textless)
    return loaded


def _load(layout: Layout) -> LoadedSource:
    skipped: SkippedNames = {}
    collection = collect_images(read(layout, skipped), layout, skipped)
    if layout.overrides.contents is not Contents.PHOTOS and not collection.captions:
        raise nothing_left(layout.source, "image with a caption", skipped)
    return LoadedSource(layout, collection, skipped)


def collect_images(records: Iterable[Record], layout: Layout, skipped: SkippedNames) -> Collection:
    """The images of these records. Skips those without a text, and those without a split if others have one."""
    overrides = layout.overrides
    listed = list_images(records, layout, skipped)
    has_splits = any(image.split for image in listed)
    needs_captions = overrides.contents is not Contents.PHOTOS
    usable = []
    for image in listed:
        # With groups, an image without captions may share those of another image.
        if needs_captions and not (image.captions or image.negatives or overrides.group_field):
            skipped.setdefault(_WITHOUT_CAPTIONS, []).append(image.id)
        elif has_splits and not image.split:
            skipped.setdefault(IN_NO_SPLIT, []).append(image.id)
        else:
            usable.append(image)
    fields, kinds = sort_fields(usable, layout.field_types)
    images = tuple(
        image.to_image(layout, fields=of_image, caption_fields=of_captions)
        for image, (of_image, of_captions) in zip(usable, fields, strict=True)
    )
    return Collection(images=images, photo_folder=layout.photos.folder, kinds=kinds)
