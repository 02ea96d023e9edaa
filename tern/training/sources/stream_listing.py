"""The listing of a set of shards: each image with its captions, its photo's digest and the place of that photo.

A shard is read once, from start to end, to list it, and the listing is kept in the disk cache in pages. With it, every
rank can count, split and shuffle the data without opening a shard, and then reads only the photos that it needs.
"""

import hashlib
import io
import json
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import compress, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from tern.data.captions import collect_images
from tern.data.collection import CaptionedImage, Collection
from tern.data.columns import plain_name
from tern.data.digests import short_digest
from tern.data.field_roles import find_field, grouped, weighted
from tern.data.image_set import ImageSet
from tern.data.kinds.choices import check_are_fields
from tern.data.layout import Layout, Overrides, read
from tern.data.layout.field_types import detect_field_types
from tern.data.layout.records import DAMAGED
from tern.data.listed_images import SkippedNames, nothing_left
from tern.data.photos import photo_path
from tern.data.store import image_as_json, image_from_json
from tern.errors import TernError, abridge
from tern.io.packed import PackedReader, container_of
from tern.io.photos import decode_photo, reporting_damage
from tern.runtime.batching import batches_of
from tern.runtime.disk_cache import CachedItems
from tern.runtime.distributed import rank, world_size
from tern.runtime.progress import progress
from tern.training.sources.prefetch import prefetched
from tern.version import __version__

log = logging.getLogger(__name__)

PAGE_SIZE = 256  # images
NAMES_SHOWN = 5  # of the images that are left out for one reason
# What splitting and counting need to know of an image. `group` is a hash, or 0. `split` may be empty.
SUMMARY = np.dtype([("digest", "<u8"), ("group", "<u8"), ("split", "S5"), ("captions", "<u4")])

_RECORDS_AT_ONCE = 2**16  # rows of one image are merged only within so many, which bounds the memory for a huge shard
_PAGES_HELD = 32


class ListedPhoto(NamedTuple):
    image: CaptionedImage
    digest: int


@dataclass
class Totals:
    """What one shard holds, or all of them."""

    images: int = 0
    photo_bytes: int = 0
    digest: str = ""  # changes when any listed caption, field or photo does
    kinds: dict[str, str] = field(default_factory=dict)
    skipped_counts: dict[str, int] = field(default_factory=dict)  # by reason
    skipped_names: SkippedNames = field(default_factory=dict)  # the first few, by reason

    def add(self, other: "Totals") -> None:
        self.images += other.images
        self.photo_bytes += other.photo_bytes
        self.digest = hashlib.sha256((self.digest + other.digest).encode()).hexdigest()
        self.kinds |= other.kinds
        for reason, count in other.skipped_counts.items():
            self.skipped_counts[reason] = self.skipped_counts.get(reason, 0) + count
            names = self.skipped_names.get(reason, []) + other.skipped_names[reason]
            self.skipped_names[reason] = names[:NAMES_SHOWN]


class ShardListing:
    """The listing of the one file that `layout` reads. Whatever the cache lacks is listed when it is asked for."""

    def __init__(self, layout: Layout, cache: CachedItems) -> None:
        self.layout = layout
        self.cache = cache
        (self.file,) = layout.containers[0].paths
        self.stamp = _stamp(self.file)

    def has_changed(self) -> bool:
        return _stamp(self.file) != self.stamp

    def is_listed(self) -> bool:
        return self.cache.holds([self._key("totals")])[0]

    def totals(self) -> Totals:
        return Totals(**json.loads(self._item("totals")))

    def summaries(self) -> np.ndarray:
        """[images] of SUMMARY."""
        return np.frombuffer(self._item("summaries"), SUMMARY)

    def page(self, number: int) -> list[ListedPhoto]:
        return [ListedPhoto(image_from_json(image), digest) for image, digest in json.loads(self._item(number))]

    def _key(self, item: str | int) -> bytes:
        return json.dumps([str(self.file.absolute()), self.stamp, item]).encode()

    def _item(self, item: str | int) -> bytes:
        (content,) = self.cache.get([self._key(item)])
        if content is None:
            self._write()
            (content,) = self.cache.get([self._key(item)])
        if content is None:
            raise TernError(
                f"The cache {self.cache.file} loses what is written to it. Set TERN_CACHE to another folder."
            )
        return content

    def _write(self) -> None:
        """List the shard. Its totals are written last, so they mark a listing that is complete."""
        totals = Totals()
        summaries: list[bytes] = []  # one for each page
        photos = self._read_photos(totals)
        while page := list(islice(photos, PAGE_SIZE)):
            content = json.dumps([(image_as_json(image), digest) for image, digest in page]).encode()
            self._put({len(summaries): content})
            summaries.append(summaries_of(page).tobytes())
            totals.add(Totals(images=len(page), digest=hashlib.sha256(content).hexdigest()))
        self._put({"summaries": b"".join(summaries), "totals": json.dumps(vars(totals)).encode()})

    def _put(self, items: dict[Any, bytes]) -> None:
        if self.has_changed():
            raise TernError(f"{self.file} has changed since this command began. Put it back, or start anew.")
        self.cache.put(list(map(self._key, items)), list(items.values()))

    def _read_photos(self, totals: Totals) -> Iterator[ListedPhoto]:
        """The shard's usable images. The fields' kinds, the photos' sizes and what is skipped are added to `totals`."""
        skipped: SkippedNames = {}
        records = read(self.layout, skipped)
        with closing(PackedReader()) as reader:
            while some_records := list(islice(records, _RECORDS_AT_ONCE)):
                # The layout's types are those of a sample, which a later shard need not fit.
                layout = replace(self.layout, field_types=detect_field_types(some_records, self.layout.overrides))
                collection = _with_roles(collect_images(some_records, layout, skipped), layout.overrides)
                totals.kinds |= collection.kinds
                for image in collection.images:
                    content = reader.read(photo_path(collection, image))
                    try:
                        with reporting_damage(f"{image.id} in {self.file}"):
                            decode_photo(io.BytesIO(content), side=1)  # a JPEG at its smallest scale, which is quick
                    except TernError as error:
                        skipped.setdefault(DAMAGED, []).append(str(error))
                        continue
                    totals.photo_bytes += len(content)
                    yield ListedPhoto(image, short_digest(hashlib.sha256(content).hexdigest()))
        counts = {reason: len(names) for reason, names in skipped.items()}
        totals.add(Totals(skipped_counts=counts, skipped_names=skipped))


class Listing:
    """The listings of all the shards of a layout. Any shards that the cache lacks are read by `workers` processes."""

    def __init__(self, layout: Layout, workers: int | None, device: torch.device) -> None:
        self.layout = layout
        self.name = str(layout.source)
        roles = [container.roles.describe() for container in layout.containers]
        cache = CachedItems("shards", [__version__, str(layout.source.absolute()), repr(layout.overrides), roles])
        self.shards = [ShardListing(one_file, cache) for one_file in layout.each_file()]
        self.shard_of_file = {shard.file: shard for shard in self.shards}
        self.page = lru_cache(_PAGES_HELD)(self._page)
        self._list_shards(workers, device)
        self.totals = Totals()
        for shard in self.shards:
            self.totals.add(shard.totals())
        self._check()

    def photos(self, choose: Callable[[np.ndarray], np.ndarray]) -> Iterator[ListedPhoto]:
        """The images that `choose` marks, in order. It takes summaries, [images], and returns a mask."""
        for shard in self.shards:
            for number, mask in enumerate(batches_of(choose(shard.summaries()), PAGE_SIZE)):
                if mask.any():
                    yield from compress(shard.page(number), mask)

    def image_set(self, photos: Iterable[ListedPhoto]) -> ImageSet:
        """These images, one row for each. Shards are listed apart, so their ids and photos may repeat."""
        photos = list(photos)
        images = _with_distinct_ids(_with_copies_grouped(photos))
        collection = Collection(images=tuple(images), photo_folder=self.layout.photos.folder, kinds=self.totals.kinds)
        return _ShardImages(self, collection, np.array([photo.digest for photo in photos], np.uint64))

    def _page(self, shard: int, number: int) -> list[ListedPhoto]:
        return self.shards[shard].page(number)

    def _list_shards(self, workers: int | None, device: torch.device) -> None:
        """Each rank starts at a different shard, so ranks that share a cache divide the work between them."""
        unlisted = [shard for shard in self.shards if not shard.is_listed()]
        if not unlisted:
            return
        log.info("Reading %s once, to count, hash and check its photos. Later runs find that in the cache.", self.name)
        first = len(unlisted) * rank() // world_size()
        listed = prefetched(ShardListing.totals, unlisted[first:] + unlisted[:first], workers, device)
        with progress("Listing shards", len(unlisted)) as advance, closing(listed):
            for _ in listed:
                advance(1)

    def _check(self) -> None:
        totals, overrides = self.totals, self.layout.overrides
        if not totals.images:
            raise nothing_left(self.layout.source, "image with a caption", totals.skipped_names)
        check_are_fields(overrides.fields, {**self.layout.field_types, **totals.kinds})
        if overrides.group_field:
            find_field(totals.kinds, overrides.group_field, "to group by")
        if overrides.weight_field:
            find_field(totals.kinds, overrides.weight_field, "to take weights from")
        for reason, count in totals.skipped_counts.items():
            names = [name.rstrip(".") for name in totals.skipped_names[reason]]
            log.warning("Skipped %s (%s): %s.", reason, f"{count:,}", abridge(names, NAMES_SHOWN, count))


class _ShardImages(ImageSet):
    """Photos whose digests come from a listing, so they are hashed again only if their shard has been touched."""

    def __init__(self, listing: Listing, collection: Collection, digests: np.ndarray) -> None:
        super().__init__(listing.name, collection, digests)
        self._shard_of_file = listing.shard_of_file

    def check_photos(self, rows: np.ndarray) -> None:
        files = [container_of(photo_path(self.collection, self.collection.images[row])) for row in rows.tolist()]
        changed = {file for file in set(files) if self._shard_of_file[file].has_changed()}
        if changed:
            super().check_photos(rows[[file in changed for file in files]])


def _with_roles(part: Collection, overrides: Overrides) -> Collection:
    """Apply the groups and weights. A part of the data may lack their fields, or have only wrong pairs."""
    names = {plain_name(name): name for name in part.kinds}
    if overrides.group_field and plain_name(overrides.group_field) in names:
        part = grouped(part, names[plain_name(overrides.group_field)])
    if overrides.weight_field and plain_name(overrides.weight_field) in names:
        part = weighted(part, names[plain_name(overrides.weight_field)])
    return part


def _with_copies_grouped(photos: Sequence[ListedPhoto]) -> Iterator[CaptionedImage]:
    """Put the copies of a photo in one group, so that none is a negative for the captions of another."""
    copies = Counter(photo.digest for photo in photos)
    groups = {digest: image.group for image, digest in photos if image.group}
    for image, digest in photos:
        if copies[digest] > 1 and not image.group:
            image = replace(image, group=groups.get(digest, f"photo {digest:x}"))
        yield image


def _with_distinct_ids(images: Iterable[CaptionedImage]) -> Iterator[CaptionedImage]:
    """An image whose id is taken is known by its place in its shard, as when a whole source is read."""
    taken: set[str] = set()
    for image in images:
        if image.id in taken:
            image = replace(image, id=str(image.file))
        if image.id in taken:  # an image with very many captions can be in a window twice
            image = replace(image, id=f"{image.file} ({len(taken)})")
        taken.add(image.id)
        yield image


def summaries_of(photos: Iterable[ListedPhoto]) -> np.ndarray:
    """[images] of SUMMARY."""
    rows = []
    for image, digest in photos:
        group = short_digest(hashlib.sha256(image.group.encode()).hexdigest()) if image.group else 0
        rows.append((digest, group, image.split or "", len(image.captions)))
    return np.array(rows, SUMMARY)


def _stamp(file: Path) -> list[int]:
    """Changes whenever the file does. It includes `st_ctime`, which unlike the mtime cannot be set back."""
    try:
        status = file.stat()
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
