"""Guards against an update from the wrong source: another one, a half-written one, or an outdated store."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tern.data.digests import UNKNOWN, photo_sha256, short_digest
from tern.data.store import Store
from tern.errors import TernError, abridge, counted
from tern.index.items import Item
from tern.index.listing import Listing
from tern.index.manifest import SourceRecord
from tern.index.sources.base import IndexSource
from tern.io.files import locate_path
from tern.io.packed import file_on_disk, is_present

log = logging.getLogger(__name__)

_IMAGES_TO_RECOGNISE_SOURCE = 50
_MAX_REMOVED_FRACTION = 0.2
_ALWAYS_REMOVABLE = 5  # photos


def is_same_source(
    index: Path, earlier: SourceRecord | None, indexed: Sequence[Item], listing: Listing, source: IndexSource
) -> bool:
    """Whether the `indexed` images came from this source, here or elsewhere. Another is refused without `replace`."""
    if earlier is None or not indexed:
        return True
    earlier_path = locate_path(earlier.path, index)
    if earlier.kind in (listing.kind, None):
        if earlier_path == listing.path.resolve():
            return True
        if _offers_most_of(source, indexed):
            log.info("These are the index's own images, in another place.")
            return True
        if _is_small_part_of(source, indexed):  # such as a half-written export under a new name
            return True
    if listing.options.replace:
        return False
    earlier_name = f"the {earlier.kind} {earlier_path}" if earlier_path else "another source"
    raise TernError(
        f"{index} was made from {earlier_name}, and indexing the {listing.kind} {listing.path} would drop the photos "
        "from there. Give `replace=True` for that, or another `out`."
    )


def is_unreachable(image_id: str, listing: Listing) -> bool:
    """Whether the photo lies at or below a path that cannot be read."""
    return any(f"{image_id}/".startswith(f"{name}/") for name in listing.unreachable)


def is_large_removal(removed: int, total: int) -> bool:
    """
    >>> is_large_removal(5, 6), is_large_removal(6, 29), is_large_removal(6, 30)
    (False, True, False)
    """
    return removed > _ALWAYS_REMOVABLE and removed > _MAX_REMOVED_FRACTION * total


def check_removal(index: Path, removed_ids: Sequence[str], total: int, listing: Listing) -> None:
    """`total` counts the images that the index has from its source."""
    if listing.options.allow_removal or not is_large_removal(len(removed_ids), total):
        return
    # Both options together would also drop what was given by id.
    remedy = "`allow_removal=True` in place of `replace=True`" if listing.options.replace else "`allow_removal=True`"
    raise TernError(
        f"This update would remove {len(removed_ids):,} of the {total:,} photos that {index} has from {listing.path}: "
        f"{abridge(removed_ids, 3)}. Nothing was changed. If that source is whole, and all its folders are mounted, "
        f"give {remedy}."
    )


def check_store_matches_photos(store: Store) -> None:
    """Refuse features of photos that were replaced after `tern prepare`. Only files touched since then are read."""
    if store.digests is None:
        return
    prepared_ns = (store.folder / "store.json").stat().st_mtime_ns
    replaced = []
    for image, digest in zip(store.collection.images, store.digests.tolist(), strict=True):
        photo = store.collection.photo(image)
        if digest == UNKNOWN or photo is None or not is_present(photo):
            continue
        status = file_on_disk(photo).stat()
        is_touched = max(status.st_mtime_ns, status.st_ctime_ns) >= prepared_ns
        if is_touched and short_digest(photo_sha256(photo)) not in (digest, UNKNOWN):
            replaced.append(image.id)
    if replaced:
        raise TernError(
            f"{store.folder} holds the features of {counted(len(replaced), 'photo')} that changed after it was made: "
            f"{abridge(replaced, 3)}. Run `tern prepare` again, or index the photos themselves."
        )


def _is_small_part_of(source: IndexSource, indexed: Sequence[Item]) -> bool:
    """Whether most of the source's images are among these, and so many are lacking that `check_removal` applies."""
    offered_ids = {image.id for image in source.image_items}
    shared = [image for image in indexed if image.id in offered_ids]
    if 2 * len(shared) <= len(offered_ids) or not is_large_removal(len(indexed) - len(shared), len(indexed)):
        return False
    return _offers_most_of(source, shared)


def _offers_most_of(source: IndexSource, indexed: Sequence[Item]) -> bool:
    """Whether the source has at least half of an evenly spaced sample of these images."""
    positions = np.unique(np.linspace(0, len(indexed) - 1, _IMAGES_TO_RECOGNISE_SOURCE).astype(int))
    sample = [indexed[position] for position in positions]
    sampled_ids = {image.id for image in sample}
    offered = {image.id: image for image in source.image_items if image.id in sampled_ids}
    same = [image for image in sample if image.id in offered and source.is_same_image(image, offered[image.id])]
    return 2 * len(same) >= len(sample)
