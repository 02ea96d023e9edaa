"""Training batches, each a pure function of the seed and its step.

So resuming needs no saved sampler, and every rank knows the whole step, with its ragged lengths, without asking.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from tern.data.arrays import spans
from tern.data.batches import ImageBatch
from tern.data.collection import Collection
from tern.data.ragged import Ragged
from tern.data.store import Store
from tern.errors import TernError
from tern.models.dual_encoder import DualEncoder
from tern.models.text_cache import FrozenStates
from tern.training.config import DataConfig
from tern.training.loss import Pairs

_ORDER, _AUGMENTATION = 0, 1  # keep the two random streams apart
_PREFETCHED, _THREADS = 4, 2


@dataclass(frozen=True)
class Batch:
    """One rank's images and captions, and how they pair up with all ranks'."""

    images: ImageBatch
    texts: Ragged
    pairs: Pairs

    def to(self, device: torch.device) -> "Batch":
        return self.map(lambda tensor: tensor.to(device, non_blocking=True))

    def map(self, move: Callable[[Tensor], Tensor]) -> "Batch":
        return replace(self, images=self.images.map(move), texts=self.texts.with_values(move(self.texts.values)))


class TrainingBatches:
    """An epoch shows each caption once, in groups of up to `captions_per_image` that share their image's encoding.

    `texts` holds the collection's captions as token ids, or as a frozen backbone's states.
    """

    def __init__(
        self,
        store: Store,
        collection: Collection,
        texts: Ragged | FrozenStates,
        model: DualEncoder,
        config: DataConfig,
        *,
        seed: int,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        self.store, self.collection, self.texts, self.config = store, collection, texts, config
        self.tokenizer, self._read_images = model.text_backbone.tokenizer, model.read_images
        self.seed, self.rank, self.ranks = seed, rank, ranks
        self.caption_rows = store.rows(collection.images)[collection.caption_images]
        self.caption_images = collection.caption_images
        place_in_image = np.arange(len(texts)) - np.searchsorted(self.caption_images, self.caption_images)
        self.group_starts = np.flatnonzero(place_in_image % config.captions_per_image == 0)
        self.group_sizes = np.diff(self.group_starts, append=len(texts))
        self.groups_a_step = min(config.batch_size // config.captions_per_image, len(self.group_starts))
        self.steps_an_epoch = len(self.group_starts) // self.groups_a_step
        if self.groups_a_step < ranks:
            raise TernError(
                f"A batch holds {self.groups_a_step} images, too few for {ranks} processes. Raise data.batch_size."
            )
        if config.word_masking and isinstance(texts, Ragged) and self.tokenizer.mask_id is None:
            raise TernError("This text model has no mask or unknown token. Set data.word_masking=0.")
        self._shuffled = lru_cache(maxsize=2)(self._shuffle)

    def __getitem__(self, step: int) -> Batch:
        rows, sizes, captions = self._members(step)
        random = np.random.default_rng([self.seed, _AUGMENTATION, step])
        counts = self.store.counts[rows]
        kept_counts = np.maximum(counts - np.round(self.config.region_dropout * counts).astype(np.int64), 1)
        kept_regions = _choose(counts, kept_counts, random)
        hidden_words = random.random(self.texts.lengths[captions].sum()) < self.config.word_masking

        pairs = Pairs(image_ids=rows, caption_counts=sizes, region_counts=kept_counts, rank=self.rank, ranks=self.ranks)
        own_images, own_captions = pairs.own_images, pairs.own_captions
        images = self._read_images(self.store, rows[own_images], kept_regions[_within(counts, own_images)])
        hidden = hidden_words[_within(self.texts.lengths[captions], own_captions)]
        return Batch(images, self._hide(self.texts[captions[own_captions]], hidden), pairs)

    def store_rows(self, step: int) -> np.ndarray:
        """The images of a step, on all ranks."""
        return self._members(step)[0]

    def stream(self, steps: range, *, pinned: bool = False) -> Iterator[Batch]:
        """Read ahead in threads. A batch is a few large copies, which is no work for worker processes."""

        gpu = torch.cuda.current_device() if pinned else None

        def read(step: int) -> Batch:
            if gpu is None:
                return self[step]
            with torch.cuda.device(gpu):  # a new thread would pin through GPU 0 on every rank
                return self[step].map(Tensor.pin_memory)

        with ThreadPoolExecutor(_THREADS) as pool:
            ahead: deque[Future[Batch]] = deque()
            for step in steps:
                ahead.append(pool.submit(read, step))
                if len(ahead) > _PREFETCHED:
                    yield ahead.popleft().result()
            yield from (future.result() for future in ahead)

    def _members(self, step: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The step's store rows, [images], their numbers of captions, [images], and those captions, [captions]."""
        epoch, place = divmod(step, self.steps_an_epoch)
        caption_order, group_order = self._shuffled(epoch)
        groups = group_order[place * self.groups_a_step : (place + 1) * self.groups_a_step]
        starts, sizes = self.group_starts[groups], self.group_sizes[groups]
        return self.caption_rows[starts], sizes, caption_order[spans(starts, sizes)]

    def _shuffle(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The captions shuffled within each image, and the groups shuffled."""
        random = np.random.default_rng([self.seed, _ORDER, epoch])
        within_images = np.lexsort((random.random(len(self.texts)), self.caption_images))
        return within_images, random.permutation(len(self.group_starts))

    def _hide(self, texts: Ragged, hidden: np.ndarray) -> Ragged:
        """Mask the marked words. A frozen backbone has already read them, so their states are left out instead."""
        if not self.config.word_masking:
            return texts
        places, lengths = (
            spans(np.zeros_like(texts.lengths), texts.lengths),
            np.repeat(texts.lengths, texts.lengths),
        )
        hidden = hidden & (places >= max(self.tokenizer.leading, 1)) & (places < lengths - self.tokenizer.trailing)
        if texts.values.ndim == 1:
            return texts.with_values(texts.values.masked_fill(torch.from_numpy(hidden), self.tokenizer.mask_id or 0))
        return Ragged(texts.values[torch.from_numpy(~hidden)], np.add.reduceat(~hidden, texts.starts))


def _choose(lengths: np.ndarray, chosen: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """[sum of lengths]: marks `chosen` random members of each sequence."""
    owners = np.repeat(np.arange(len(lengths)), lengths)
    first_ones = spans(np.zeros_like(lengths), lengths) < chosen[owners]
    return first_ones[np.lexsort((random.random(len(owners)), owners))]


def _within(lengths: np.ndarray, sequences: slice) -> slice:
    """The tokens of a run of sequences."""
    return slice(lengths[: sequences.start].sum(), lengths[: sequences.stop].sum())
