"""The photo loader: decodes and preprocesses photos in parallel, and hands them to image backbones in batches.

    worker processes: decode, scale down ─▶ threads: preprocess ─▶ the caller: pack, copy, run the model

Each photo is decoded once, for all backbones, and only their preprocessed inputs are kept. So memory use depends on
neither the photos' size nor their number. A small job starts no worker and no thread.
"""

import copy
import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, tee
from queue import SimpleQueue
from typing import Generic, TypeVar

import torch
from PIL import Image

from tern.backbones.image import ImageBackbone
from tern.backbones.photos import Photos, PreprocessedPhoto
from tern.errors import TernError
from tern.io.photo_workers import InputSize, PhotoFile, PhotoWorker, decode, fetch
from tern.io.photos import Photo
from tern.runtime.batching import batches_of
from tern.runtime.distributed import from_each_rank, local_shard, sharded_map
from tern.runtime.launch import local_ranks
from tern.runtime.prefetch import map_ahead

Key = TypeVar("Key")  # the caller's identifier for a photo
Result = TypeVar("Result")

# A larger batch is no faster, because the allocator returns its activations to the system after each layer.
_CPU_BATCH = 4
_MIN_GPU_BATCH = 8
_MAX_GPU_BATCH = 256
# The GPU memory allowed per input pixel. A large ViT's activations take about a tenth of this.
_GPU_BYTES_PER_PIXEL = 4096
_MAX_PIXELS = _MAX_GPU_BATCH * 224 * 224  # per batch, limited because three batches wait in memory
_UNKNOWN_SIZE = InputSize(512, 512)
_PHOTOS_PER_WORKER = 32  # the fewest photos for which a worker is worth its start-up time
_MAX_WORKERS = 16


@dataclass(frozen=True)
class PhotoBatch(Generic[Key]):
    """One batch from the loader: the photos that could be read, and the error for each that could not."""

    keys: list[Key]  # of the photos that could be read
    photos: Photos
    failures: dict[Key, TernError]
    digests: list[str | None]  # the SHA-256 of each readable photo's file, if they were asked for

    def __len__(self) -> int:
        return len(self.keys) + len(self.failures)


class PhotoFeed:
    """Loads photos for `backbones`, which will run on `device` in `precision`.

    Its methods take the photos' `keys`, and `photo_of`, which gives the file, bytes or Pillow image for a key. A
    TernError from `photo_of` counts as that photo's failure. With `hashed`, each file's SHA-256 is computed too.
    """

    def __init__(self, backbones: Sequence[ImageBackbone], device: torch.device, precision: str = "fp32") -> None:
        self.backbones = list(dict.fromkeys(backbone.network for backbone in backbones))
        self.device = device
        self.precision = precision

    @cached_property
    def batch_size(self) -> int:
        """Photos per batch. On a GPU, it is a power of two that fits in the free memory with room to spare."""
        if self.device.type != "cuda":
            return _CPU_BATCH
        sizes = [backbone.input_size or _UNKNOWN_SIZE for backbone in self.backbones]
        pixels_per_photo = sum(size.width * size.height for size in sizes)
        free_bytes, _ = torch.cuda.mem_get_info(self.device)
        fitting = min(free_bytes // _GPU_BYTES_PER_PIXEL, _MAX_PIXELS) // pixels_per_photo
        bounded = min(max(fitting, _MIN_GPU_BATCH), _MAX_GPU_BATCH)
        return 2 ** math.floor(math.log2(bounded))

    def shared_batch_size(self) -> int:
        """The smallest `batch_size` of any rank. This is a collective operation, so every rank must call it."""
        return min(from_each_rank(lambda: self.batch_size))

    def batches(self, keys: Sequence[Key], photo_of: Callable[[Key], Photo]) -> Generator[PhotoBatch[Key], None, None]:
        """All the photos, on this rank, in batches of `batch_size`."""
        return self.read(batches_of(keys, self.batch_size), photo_of)

    def sharded_map(
        self,
        function: Callable[[PhotoBatch[Key]], Result],
        keys: Sequence[Key],
        photo_of: Callable[[Key], Photo],
        hashed: bool = False,
    ) -> Iterator[Result]:
        """Apply `function` to each batch, with the batches divided among the ranks. Every rank gets all results."""
        batches = batches_of(keys, self.shared_batch_size())
        with closing(self.read(local_shard(batches), photo_of, hashed)) as local_batches:
            yield from sharded_map(lambda _: function(next(local_batches)), batches)

    def read(
        self, batches: Sequence[Sequence[Key]], photo_of: Callable[[Key], Photo], hashed: bool = False
    ) -> Generator[PhotoBatch[Key], None, None]:
        """The photos, in batches that the caller has chosen. Close the generator to stop the workers early."""
        workers = count_workers(sum(map(len, batches)))
        return self.stream(batches, photo_of, hashed, workers=workers, largest_batch=max(map(len, batches), default=0))

    def stream(
        self,
        batches: Iterable[Sequence[Key]],
        photo_of: Callable[[Key], Photo],
        hashed: bool,
        *,
        workers: int,
        largest_batch: int,
    ) -> Generator[PhotoBatch[Key], None, None]:
        """Like `read`, for batches that are not known beforehand. They are taken a few before they are yielded."""
        batches, upcoming = tee(batches)
        keys = chain.from_iterable(upcoming)
        pending = self._pending_photos(lambda key: fetch(photo_of(key)), keys, hashed, workers, 2 * largest_batch)
        with closing(pending):
            for batch in batches:
                readable: list[Key] = []
                photos: list[PreprocessedPhoto] = []
                failures: dict[Key, TernError] = {}
                for key in batch:
                    wait_for_photo = next(pending)
                    try:
                        photos.append(wait_for_photo())
                        readable.append(key)
                    except TernError as error:  # store a copy, since this one's traceback holds the photo's pixels
                        failures[key] = copy.copy(error)
                digests = [photo.sha256 for photo in photos]
                yield PhotoBatch(readable, Photos(photos, self.precision), failures, digests)

    def _pending_photos(
        self,
        fetch_one: Callable[[Key], PhotoFile | Image.Image],
        keys: Iterable[Key],
        hashed: bool,
        worker_count: int,
        ahead: int,
    ) -> Generator[Callable[[], PreprocessedPhoto], None, None]:
        """For each key, a function that returns its preprocessed photo, or raises the error from loading it."""
        workers = [PhotoWorker() for _ in range(worker_count)]
        if not workers:

            def load_here(key: Key) -> PreprocessedPhoto:
                return self._preprocess(fetch_one(key), hashed)

            for key in keys:
                yield partial(load_here, key)
            return
        idle_workers = SimpleQueue[PhotoWorker]()
        for worker in workers:
            idle_workers.put(worker)
        preprocess = partial(self._preprocess, hashed=hashed, idle_workers=idle_workers)
        # With twice as many threads, a worker need not wait while its last photo is preprocessed.
        threads = 2 * len(workers)
        try:
            with closing(map_ahead(fetch_one, preprocess, keys, threads, max(ahead, threads))) as futures:
                for future in futures:
                    yield future.result
        finally:
            for worker in workers:
                worker.close()

    def _preprocess(
        self,
        photo: PhotoFile | Image.Image,
        hashed: bool = False,
        idle_workers: SimpleQueue[PhotoWorker] | None = None,
    ) -> PreprocessedPhoto:
        """Decode one photo, in a worker if there are any, and preprocess it for each backbone."""
        sizes = [backbone.input_size for backbone in self.backbones]
        if idle_workers is None or isinstance(photo, Image.Image):
            decoded = decode(photo, sizes, hashed)
        else:
            worker = idle_workers.get()
            try:
                decoded = worker.decode(photo, sizes, hashed)
            finally:
                idle_workers.put(worker)
        inputs = {
            backbone: backbone.preprocess(image) for backbone, image in zip(self.backbones, decoded.images, strict=True)
        }
        return PreprocessedPhoto(*decoded.size, inputs, decoded.sha256)


def count_workers(photos: int) -> int:
    """How many processes decode photos: TERN_WORKERS, or else up to one per core of this rank. 0 for a small job."""
    setting = os.environ.get("TERN_WORKERS")
    if setting:
        if not setting.isdecimal():
            raise TernError(f"TERN_WORKERS must be a whole number of at least 0; got {setting!r}.")
        return min(int(setting), photos) if photos > 1 else 0
    if photos < 2 * _PHOTOS_PER_WORKER:
        return 0
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    local_cores = max(cores // local_ranks(), 1)
    return min(local_cores, photos // _PHOTOS_PER_WORKER, _MAX_WORKERS)
