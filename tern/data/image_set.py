"""`ImageSet`: a collection with its photos, which is what a model reads. A store is one that has features too."""

import copy
import hashlib
import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from tern.data.collection import CaptionedImage, Collection
from tern.data.digests import UNKNOWN, sha256_of, short_digest
from tern.data.photos import photo_path
from tern.errors import TernError
from tern.io.packed import file_on_disk
from tern.io.photos import Photo, open_photo, reporting_damage
from tern.runtime.progress import progress


class ImageSet:
    """A collection whose photos are files. An image is addressed by its row, which is its index in the collection.

    A photo is identified by the digest of its bytes when it is first hashed, and `check_photos` holds it to that.

    Args:
        name: what messages call it, such as its path.
        digests: uint64 [images], where the photos' digests are known already.
    """

    since = "this command began"  # when the digests were taken, for messages
    remedy = "Put it back, or start anew."
    hashes_files = True  # False if some digests are of decoded pixels, by which no file would be recognised

    def __init__(self, name: str, collection: Collection, digests: np.ndarray | None = None) -> None:
        self.name = name
        self.collection = collection
        self._digests = np.full(len(collection), UNKNOWN, np.uint64) if digests is None else np.array(digests)
        self._stamps: dict[str, tuple[int, ...]] = {}  # by image id: the state of its file when it was last hashed

    def __len__(self) -> int:
        return len(self.collection)

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {image_id: row for row, image_id in enumerate(self.collection.image_ids)}

    def rows(self, images: Iterable[CaptionedImage]) -> np.ndarray:
        """[images]: the rows of these images."""
        return np.array([self._rows[image.id] for image in images], dtype=np.int64)

    def where(self, mask: np.ndarray) -> Self:
        """The images for which `mask`, [images], is true."""
        subset = copy.copy(self)
        vars(subset).pop("_rows", None)
        subset.collection = self.collection.where(mask)
        subset._digests = self._digests[mask]
        return subset

    def photo(self, row: int) -> Photo:
        """The photo, in a form that can be decoded."""
        return photo_path(self.collection, self.collection.images[row])

    def photo_digests(self, rows: np.ndarray) -> np.ndarray:
        """uint64 [images]: the photos' digests, or UNKNOWN for one that cannot be read."""
        unhashed = np.unique(rows[self._digests[rows] == UNKNOWN])
        self._hash_changed(unhashed)
        return self._digests[rows]

    def all_digests(self, rows: np.ndarray) -> np.ndarray:
        """uint64 [images, any number]: each digest by which a run may recognise these images."""
        return self.photo_digests(rows)[:, None]

    def known_digests(self) -> np.ndarray:
        """uint64 [images]: the photos' digests so far, with UNKNOWN for those that have not been hashed."""
        return self._digests

    def expect_digests(self, digests: np.ndarray) -> None:
        """Take over the digests, uint64 [images], that another rank has computed."""
        self._digests = np.where(digests == UNKNOWN, self._digests, digests)

    def check_photos(self, rows: np.ndarray) -> None:
        """Refuse a photo that is gone or has been replaced. Only files that were touched are hashed again."""
        for error in self._hash_changed(np.unique(rows)):
            raise self.photo_error(error)

    def photo_error(self, cause: TernError) -> TernError:
        """The error for a photo that a model needs and cannot have."""
        return TernError(f"This model's backbone must read each photo. {cause} {self.remedy}")

    def _hash_changed(self, rows: np.ndarray) -> list[TernError]:
        """Hash each photo whose file has changed since it was last hashed. Returns what is wrong with any."""
        ids = self.collection.image_ids
        stamps = {row: self._stamp(row) for row in rows.tolist()}
        changed = [row for row, stamp in stamps.items() if stamp != self._stamps.get(ids[row])]
        errors: list[TernError] = []
        if not changed:
            return errors
        with progress("Hashing photos", len(changed)) as advance:
            for row in changed:
                try:
                    self._record_digest(row)
                    self._stamps[ids[row]] = stamps[row]
                except TernError as error:
                    errors.append(error)
                advance(1)
        return errors

    def _record_digest(self, row: int) -> None:
        digest = short_digest(self._sha256(row))
        if self._digests[row] == UNKNOWN:
            self._digests[row] = digest
        elif self._digests[row] != digest:
            photo = self.collection.photo(self.collection.images[row])
            raise TernError(f"{photo} has been replaced since {self.since}.")

    def _stamp(self, row: int) -> tuple[int, ...]:
        """Changes whenever the photo's file does. It includes `st_ctime`, which unlike the mtime cannot be set back."""
        try:
            status = file_on_disk(photo_path(self.collection, self.collection.images[row])).stat()
        except (OSError, TernError):
            return ()
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _sha256(self, row: int) -> str:
        path = photo_path(self.collection, self.collection.images[row])
        with reporting_damage(path):
            return sha256_of(path)


class ImagesInMemory(ImageSet):
    """An image set whose `photos`, one for each image, are Python objects: files' bytes, paths or Pillow images.

    `photos` may load each one when it is asked for.
    """

    def __init__(
        self, name: str, collection: Collection, photos: Sequence[Photo], digests: np.ndarray | None = None
    ) -> None:
        super().__init__(name, collection, digests)
        self._photos = photos
        self._places = self._rows  # of each id in `photos`; `where` changes the rows, but not these

    def photo(self, row: int) -> Photo:
        return self._photos[self._places[self.collection.image_ids[row]]]

    def check_photos(self, rows: np.ndarray) -> None:
        """There is no file that could be replaced."""

    def _sha256(self, row: int) -> str:
        return content_sha256(self._photos[self._places[self.collection.image_ids[row]]])


def content_sha256(photo: Photo) -> str:
    """The SHA-256 of a photo's file or bytes; or of its pixels, if it has been decoded already."""
    if isinstance(photo, bytes):
        return hashlib.sha256(photo).hexdigest()
    if isinstance(photo, str | os.PathLike):
        with reporting_damage(photo):
            return sha256_of(Path(photo))
    decoded = open_photo(photo)
    return hashlib.sha256(str(decoded.size).encode() + decoded.tobytes()).hexdigest()
