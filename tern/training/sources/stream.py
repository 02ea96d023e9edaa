"""The batch source for shards that hold their photos: WebDataset's tar files, Parquet and Arrow.

Such files are quick to read only in order. So an epoch is a sequence of windows (see stream_order.py), each of which is
a small collection that is shuffled, labelled and augmented as a table is. A rank reads the photos that it needs of the
next window in the order of the files, while it trains on the present one.

    the listing ─▶ a window's collection ─▶ a thread: this rank's bytes ─▶ workers: decode ─▶ batches

Every rank plans every step from the listing, so neither the number of ranks nor that of workers changes a batch.
"""

import logging
import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np

from tern.data.layout import Layout
from tern.data.photos import photo_path
from tern.errors import TernError
from tern.io.packed import ReaderPool
from tern.io.photo_workers import PhotoFile
from tern.models.dual_encoder import DualEncoder
from tern.models.inputs import ImageInputs
from tern.runtime.batching import batches_of
from tern.runtime.distributed import from_leader
from tern.runtime.prefetch import map_ahead
from tern.training.settings import TrainSettings
from tern.training.sources.batch_reader import BatchPlan
from tern.training.sources.collection_batches import CollectionBatches
from tern.training.sources.features import features_for
from tern.training.sources.planned import PlannedSource
from tern.training.sources.splits import seen_earlier
from tern.training.sources.stream_listing import PAGE_SIZE, ListedPhoto, Listing, summaries_of
from tern.training.sources.stream_order import StreamOrder, Stretch
from tern.training.sources.stream_splits import SMALL_SET, StreamSplits

log = logging.getLogger(__name__)

# The limits of the default shuffle buffer.
_MOST_IMAGES = 10_000
_MOST_BYTES = 10**9
_FEWEST_BATCHES = 4  # this one wins over the other two


class _Window(NamedTuple):
    """Images that are shuffled together."""

    dataset: CollectionBatches
    lanes: np.ndarray  # [images]: the lane that reads each row of the dataset's image set
    first_step: int  # the run's number for the dataset's step 0


class _Buffer(NamedTuple):
    """Some steps of a window, with the photos that this rank needs for them."""

    window: _Window
    steps: range
    rows: list[int]  # ascending, which within a lane is the order of the files
    photos: dict[int, PhotoFile]  # by row, once they have been read


class StreamSource(PlannedSource):
    """Trains from the shards that `layout` describes. A small set is one window, and gives the batches of a table."""

    def __init__(self, settings: TrainSettings, layout: Layout) -> None:
        super().__init__(settings)
        self.layout = layout
        self.features = features_for(settings)
        self.order: StreamOrder | None = None  # None if all the training images are one window

    def setup(self, model: DualEncoder) -> None:
        super().setup(model)
        model.check_reads_photos()
        settings, data = self.settings, self.settings.data
        log.info("%s", self.layout)
        self.listing = Listing(self.layout, data.workers, model.device)
        self.splits = StreamSplits(self.listing, data, from_leader(lambda: seen_earlier(settings)))
        self.seen_photos = self.splits.seen
        self.field_names = list(self.listing.totals.kinds)
        bundle_counts = self._count_training_data()
        self.buffer_size = self._buffer_size()
        if self._is_one_window():
            train = list(self.listing.photos(self.splits.is_train))
        else:
            self.order = self._stream_order(bundle_counts)
            train, _ = self._window_photos(self.order, 0, 0)  # as a sample of the training data

        self.images = self.listing.image_set(train + self.splits.validation_photos(settings.validation.images))
        self.train = self.images.collection.head(len(train))
        self.val = replace(self.images.collection, images=self.images.collection.images[len(train) :])
        if self.order is None:
            self.dataset = CollectionBatches(model, self.images, self.train, data, settings.seed)
            self.steps_per_epoch = self.dataset.steps_per_epoch
        else:
            self._check_large_set()
            self.dataset = self._window(self.order, 0, 0).dataset  # which checks the settings, and gives the reader
            self.steps_per_epoch = self.order.steps_per_epoch
        self.log_real_batch_size()

    def summary(self) -> str:
        size = f"{self.image_count:,} images and {self.caption_count:,} captions"
        return size if self.order is None else f"{size}, streamed through a buffer of {self.buffer_size:,} images"

    def fingerprint(self) -> dict[str, str]:
        return {"data": self.listing.totals.digest} | super().fingerprint()

    def fill_caches(self) -> None:
        if self.order is None:
            super().fill_caches()

    def plans(self, steps: range) -> Generator[tuple[CollectionBatches, BatchPlan], None, None]:
        if self.dataset.images.cache is not None:  # no photo is needed
            yield from super().plans(steps)
            return
        readers = ReaderPool()
        filled = map_ahead(partial(_fill, readers), lambda buffer: buffer, self._buffers(steps), threads=1, ahead=1)
        with closing(readers), closing(filled):
            for future in filled:
                window, buffer_steps, _, photos = future.result()
                for step in buffer_steps:
                    plan = window.dataset.plan(step - window.first_step)
                    images = replace(plan.images, photos=[photos[row] for row in plan.images.rows.tolist()])
                    yield window.dataset, replace(plan, step=step, images=images)
                photos.clear()  # before a third buffer is filled

    def _count_training_data(self) -> list[np.ndarray]:
        """Set the numbers of images and captions. Returns each shard's numbers of bundles, [pages]."""
        self.image_count = self.caption_count = 0
        bundle_counts = []
        for shard in self.listing.shards:
            summaries = shard.summaries()
            captions = summaries["captions"].astype(np.int64) * self.splits.is_train(summaries)
            self.image_count += int(np.count_nonzero(captions))
            self.caption_count += int(captions.sum())
            bundles = np.ceil(captions / self.settings.data.captions_per_image)
            bundle_counts.append(np.array([page.sum() for page in batches_of(bundles, PAGE_SIZE)], np.int64))
        if self.image_count < 2:
            raise TernError("Fewer than two training images have a caption and are no copy of a val or test photo.")
        return bundle_counts

    def _buffer_size(self) -> int:
        """In images, for all ranks together."""
        data, totals = self.settings.data, self.listing.totals
        images_per_batch = data.batch_size // data.captions_per_image
        if data.shuffle_buffer is not None:
            return max(data.shuffle_buffer, images_per_batch)
        fitting = _MOST_BYTES * totals.images // totals.photo_bytes
        return max(min(fitting, _MOST_IMAGES), _FEWEST_BATCHES * images_per_batch)

    def _is_one_window(self) -> bool:
        """A set that the model reads from the cache needs no buffer of photos, so it may be larger than that.

        The cache's size limit has no say in this, since it may change when a run resumes.
        """
        data = self.settings.data
        if self.image_count <= self.buffer_size:
            return True
        is_cached = ImageInputs(self.model, self.listing.image_set([]), cached=not data.crop).cache is not None
        return is_cached and data.shuffle_buffer is None and self.image_count <= SMALL_SET

    def _check_large_set(self) -> None:
        if self.model.text.backbone.frozen:
            raise TernError(
                f"{self.listing.name} has {self.image_count:,} training images, and a frozen text backbone cannot "
                "cache its states for a stream. Give experiment=finetune, or train from a store made by `tern prepare`."
            )
        if self.settings.data.hard_captions:
            raise TernError(
                f"data.hard_captions needs all the training captions at once, but {self.listing.name} has "
                f"{self.image_count:,} training images and is streamed {self.buffer_size:,} at a time. "
                "Raise data.shuffle_buffer, or train from a store made by `tern prepare`."
            )
        if self.settings.data.similar_images:
            log.info("data.similar_images has no effect on a stream that is larger than its shuffle buffer.")

    def _stream_order(self, bundle_counts: Sequence[np.ndarray]) -> StreamOrder:
        data = self.settings.data
        bundles_per_step = data.batch_size // data.captions_per_image
        bundles_in_buffer = self.buffer_size * sum(int(counts.sum()) for counts in bundle_counts) // self.image_count
        return StreamOrder(bundle_counts, bundles_per_step, bundles_in_buffer // bundles_per_step, self.settings.seed)

    def _window(self, order: StreamOrder, epoch: int, number: int) -> _Window:
        photos, lanes = self._window_photos(order, epoch, number)
        images = self.listing.image_set(photos)
        data = self.settings.data.model_copy(update={"similar_images": None})
        seed = int(np.random.SeedSequence([self.settings.seed, epoch, number]).generate_state(1)[0])
        # In the window's order, a rank's part of each batch comes from the same few lanes, so it reads only those.
        dataset = CollectionBatches(self.model, images, images.collection, data, seed, cached=False, in_order=True)
        return _Window(dataset, lanes, epoch * order.steps_per_epoch + order.steps(number).start)

    def _window_photos(self, order: StreamOrder, epoch: int, number: int) -> tuple[list[ListedPhoto], np.ndarray]:
        """A window's images, and the lane of each, [images]."""
        photos: list[ListedPhoto] = []
        lanes = []
        for stretch in order.stretches(epoch, number):
            for photo in self._photos_in(stretch):
                photos.append(photo)
                lanes.append(stretch.lane)
        return photos, np.array(lanes)

    def _photos_in(self, stretch: Stretch) -> Iterator[ListedPhoto]:
        """An image at either end of the stretch keeps only the captions of its bundles that lie inside."""
        size = self.settings.data.captions_per_image
        page = self.listing.page(stretch.shard, stretch.page)
        first = 0  # the number of the image's first bundle
        for image, digest in compress(page, self.splits.is_train(summaries_of(page))):
            count = len(image.captions)
            start = max(stretch.bundles.start - first, 0) * size
            stop = min((stretch.bundles.stop - first) * size, count)
            if stop - start == count and (count or first in stretch.bundles):
                yield ListedPhoto(image, digest)
            elif start < stop:
                yield ListedPhoto(image.with_captions(range(start, stop)), digest)
            first += math.ceil(count / size)

    def _buffers(self, steps: range) -> Iterator[_Buffer]:
        """These steps, divided into buffers that are yet to be filled."""
        for window, buffer_steps in self._windows(steps):
            rows = [window.dataset.local_rows(step - window.first_step) for step in buffer_steps]
            yield _Buffer(window, buffer_steps, np.unique(np.concatenate(rows)).tolist(), {})

    def _windows(self, steps: range) -> Iterator[tuple[_Window, range]]:
        if self.order is None:
            # Where the cache cannot hold their states, the photos may exceed the buffer and take several passes.
            window = _Window(self.dataset, np.zeros(len(self.images), int), first_step=0)
            length = self.steps_per_epoch
            if self.image_count > self.buffer_size:
                length = self.buffer_size // self.dataset.order.bundles_per_step
            for start in steps[::length]:
                yield window, range(start, min(start + length, steps.stop))
            return
        step = steps.start
        while step < steps.stop:
            epoch, place = divmod(step, self.steps_per_epoch)
            number = self.order.window_of(place)
            stop = min(epoch * self.steps_per_epoch + self.order.steps(number).stop, steps.stop)
            yield self._window(self.order, epoch, number), range(step, stop)
            step = stop


def _fill(readers: ReaderPool, buffer: _Buffer) -> _Buffer:
    """Read the buffer's photos, each with the reader of its lane."""
    images = buffer.window.dataset.images.images
    for row in buffer.rows:
        path = photo_path(images.collection, images.collection.images[row])
        buffer.photos[row] = PhotoFile(str(path), readers.read(buffer.window.lanes[row], path))
    return buffer
