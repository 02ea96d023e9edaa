"""Finds the damaged photos of a source before a model needs them, so that they can be skipped and named."""

import logging
from contextlib import closing

import numpy as np
import torch

from tern.backbones.feed import PhotoFeed
from tern.data.image_set import ImageSet
from tern.errors import TernError, abridge
from tern.runtime.batching import batches_of
from tern.runtime.disk_cache import CachedItems
from tern.runtime.progress import progress
from tern.version import __version__

log = logging.getLogger(__name__)

_BATCH_SIZE = 256


def find_readable(images: ImageSet, rows: np.ndarray) -> np.ndarray:
    """[rows]: True where the photo can be decoded. Warns of the others by name, and refuses if there are only those."""
    reasons = unreadable_photos(images, rows)
    if reasons and len(reasons) == len(rows):
        raise TernError(f"None of the {len(rows):,} images could be read. The first: {next(iter(reasons.values()))}")
    if reasons:
        listed = abridge([reason.rstrip(".") for reason in reasons.values()])
        log.warning("Skipped images whose photo is unreadable (%s): %s.", f"{len(reasons):,}", listed)
    return ~np.isin(rows, list(reasons))


def unreadable_photos(images: ImageSet, rows: np.ndarray) -> dict[int, str]:
    """What is wrong with each photo that cannot be decoded, by row. The disk cache remembers those that can."""
    decodable = CachedItems("photos", ["decodable", __version__])
    keys = dict(zip(rows.tolist(), (digest.tobytes() for digest in images.photo_digests(rows)), strict=True))
    untried = [row for row, is_known in zip(keys, decodable.holds(list(keys.values())), strict=True) if not is_known]
    reasons: dict[int, str] = {}
    batches = PhotoFeed([], torch.device("cpu")).read(batches_of(untried, _BATCH_SIZE), images.photo)
    with progress("Checking photos", len(untried)) as advance, closing(batches):
        for batch in batches:
            reasons |= {row: str(error) for row, error in batch.failures.items()}
            decodable.put([keys[row] for row in batch.keys], [b""] * len(batch.keys))
            advance(len(batch))
    return reasons
