"""What `tern index` says of its source before it encodes anything, which is all that a dry run does."""

import logging

from tern.data.kinds.field_type import describe_fields
from tern.data.summary import describe_skipped, format_summary, warn_of_skipped
from tern.index.listing import Listing
from tern.index.manifest import read_manifest

log = logging.getLogger(__name__)


def describe_listing(listing: Listing) -> str:
    """For a table, this is the summary of `tern prepare`."""
    if listing.catalogue is not None:
        from tern.data.photos import MISSING

        images = listing.catalogue.collection.images
        missing = [image.file or image.id for image in images if listing.file_stamps[image.id] == "missing"]
        return str(listing.catalogue.source.with_skipped(MISSING, missing))
    lines = [("source", str(listing.path))]
    if listing.store is not None:
        collection = listing.store.collection
        lines += [
            ("layout", "a store"),
            ("holds", f"{len(collection):,} images, {len(collection.captions):,} captions"),
        ]
    elif listing.kind == "folder":
        lines += [("layout", "a folder of photos"), ("holds", f"{len(listing.file_stamps):,} images")]
    elif listing.kind == "index":
        manifest = read_manifest(listing.path)
        lines += [
            ("layout", "an index"),
            ("holds", f"{manifest.images.count:,} images, {manifest.captions.count:,} captions"),
        ]
    else:
        lines.append(("layout", "exported vectors"))
    return format_summary([*lines, *describe_fields(listing.field_types), *describe_skipped(listing.skipped)])


def warn_of_doubts(listing: Listing) -> None:
    """The part of the summary that a caller in Python must not miss."""
    warn_of_skipped(listing.skipped)
    for field_type in listing.field_types.values():
        if field_type.doubt:
            log.warning("%s.", field_type.doubt)
