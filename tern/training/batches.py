"""Training batches, each a pure function of the seed and its step.

So resuming needs no saved sampler, and every rank knows the whole step, with its ragged lengths, without asking.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from tern.backbones.text_cache import HalfReadTexts
from tern.data.batches import ImageBatch, PixelBatch, kept_regions
from tern.data.collection import Collection
from tern.data.ragged import Ragged
from tern.data.relation import Relation, text_key
from tern.data.store import Store
from tern.errors import TernError
from tern.io.arrays import spans
from tern.models.dual_encoder import DualEncoder
from tern.models.inputs import ImageInputs, TextInputs
from tern.runtime.distributed import rank, world_size
from tern.training.hard_negatives import HardNegatives
from tern.training.losses.contract import Pairs
from tern.training.neighbours import beside_neighbours
from tern.training.settings import DataSettings

_ORDER, _AUGMENTATION, _CROPS, _NEGATIVES = 0, 1, 2, 3  # keep the random streams apart


@dataclass(frozen=True)
class Batch:
    """One rank's images and captions, and how they pair up with all ranks'."""

    step: int  # counts the batches of all epochs
    images: ImageBatch | PixelBatch
    texts: Ragged | HalfReadTexts
    pairs: Pairs

    def pin_memory(self) -> "Batch":
        return replace(self, images=self.images.map(Tensor.pin_memory), texts=self.texts.map(Tensor.pin_memory))


class TrainingBatches:
    """An epoch shows each caption once, in bundles of up to `captions_per_image` that share their image's encoding.

    Texts are numbered as the rows of the relation: the captions, and then the hard negatives.
    """

    def __init__(
        self, model: DualEncoder, store: Store, collection: Collection, settings: DataSettings, seed: int
    ) -> None:
        is_paired = settings.positives == "paired"
        collection = collection if is_paired else _with_captions_of_groups(collection)
        self.relation = Relation.of(collection, paired=is_paired)
        self.negatives = (
            HardNegatives(self.relation, Relation.of(collection).first_rows) if collection.negatives else None
        )
        self.model, self.store, self.collection, self.settings, self.seed = model, store, collection, settings, seed
        self.images = ImageInputs(model, store, augmented=bool(settings.crop))
        self.texts = TextInputs(
            model, collection.captions + collection.negatives, augmented=bool(settings.word_masking)
        )
        self.tokenizer, self.rank, self.ranks = model.text.backbone.tokenizer, rank(), world_size()
        self.caption_images = collection.caption_images
        self.image_rows = store.rows(collection.images)
        captions = len(self.caption_images)
        self.first_captions = np.searchsorted(self.caption_images, np.arange(len(collection)))
        place_in_image = np.arange(captions) - self.first_captions[self.caption_images]
        self.bundle_starts = np.flatnonzero(place_in_image % settings.captions_per_image == 0)
        self.bundle_sizes = np.diff(self.bundle_starts, append=captions)
        self.bundles_a_step = min(settings.batch_size // settings.captions_per_image, len(self.bundle_starts))
        self.steps_an_epoch = len(self.bundle_starts) // self.bundles_a_step
        if self.bundles_a_step < self.ranks:
            raise TernError(
                f"A batch has {self.bundles_a_step} images, too few for {self.ranks} processes. Raise data.batch_size."
            )
        if settings.word_masking and not self.texts.states and self.tokenizer.mask_id is None:
            raise TernError("This text model has no mask or unknown token. Set data.word_masking=0.")
        if settings.crop and self.images.are_stored:
            raise TernError(
                "data.crop needs a backbone that reads the photos, as in experiment=finetune. Leave it out."
            )
        if settings.similar_images and store.whole is None:
            raise TernError(
                f"data.similar_images needs whole images' vectors, which {store.folder} lacks. Leave it out."
            )
        self._shuffled = lru_cache(maxsize=2)(self._shuffle)

    def __getitem__(self, step: int) -> Batch:
        members, sizes, captions = self._members(step)
        rows = self.image_rows[members]
        random = np.random.default_rng([self.seed, _AUGMENTATION, step])
        counts, lengths = self.store.counts[rows], self.texts.ids.lengths[captions]
        dropout = self.settings.region_dropout
        kept = kept_regions(counts, dropout, random)
        hidden = random.random(lengths.sum()) < self.settings.word_masking

        is_known = self.images.are_stored and self.model.image.keeps_regions
        kept_counts = np.add.reduceat(kept, np.cumsum(counts) - counts) if is_known else None
        pairs = self._pairs(members, sizes, captions, kept_counts)
        crops = self._crops(step, len(rows))[pairs.own_images] if self.settings.crop else None
        images = self.images.read(rows[pairs.own_images], kept[_tokens_of(pairs.own_images, counts)], crops)
        if isinstance(images, PixelBatch):  # its regions do not exist yet
            seeds = random.integers(2**62, size=len(rows))
            images = PixelBatch(images.photos, dropout, seeds[pairs.own_images].tolist())
        texts = self.texts.read(captions[pairs.own_captions])
        if isinstance(texts, Ragged):
            texts = self._hide(texts, hidden[_tokens_of(pairs.own_captions, lengths)])
        return Batch(step, images, texts, pairs)

    def fill_caches(self) -> None:
        """Before the batches are read, which may be in processes that cannot run the model."""
        self.texts.fill_cache()
        self.images.fill_cache(np.unique(self.image_rows[self.relation.pair_images]))

    def store_rows(self, step: int) -> np.ndarray:
        """The images of a step, on all ranks."""
        return self.image_rows[self._members(step)[0]]

    def _pairs(
        self, images: np.ndarray, sizes: np.ndarray, captions: np.ndarray, region_counts: np.ndarray | None
    ) -> Pairs:
        collection, relation = self.collection, self.relation
        caption_ids, fields = list[str | None](), []
        for row in captions.tolist():
            place = int(relation.pair_images[row])
            image, is_negative = collection.images[place], row >= len(self.caption_images)
            caption_ids.append(None if is_negative else collection.caption_ids[row])
            fields.append(image.fields if is_negative else image.fields_of(row - self.first_captions[place]))
        return Pairs(
            caption_counts=sizes,
            weights=relation.weights(captions, images).astype(np.float32),
            pair_weights=relation.pair_weights[captions],
            image_ids=[collection.image_ids[image] for image in images],
            caption_ids=caption_ids,
            fields=fields,
            region_counts=region_counts,
            rank=self.rank,
            ranks=self.ranks,
        )

    def _members(self, step: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The step's images, [images], their numbers of texts, [images], and those texts, [captions]."""
        epoch, place = divmod(step, self.steps_an_epoch)
        caption_order, bundle_order = self._shuffled(epoch)
        bundles = bundle_order[place * self.bundles_a_step : (place + 1) * self.bundles_a_step]
        starts, sizes = self.bundle_starts[bundles], self.bundle_sizes[bundles]
        captions = caption_order[spans(starts, sizes)]
        if self.negatives:
            random = np.random.default_rng([self.seed, _NEGATIVES, step])
            by_image = self.negatives.added_to(np.split(captions, np.cumsum(sizes)[:-1]), random)
            sizes, captions = np.array(list(map(len, by_image))), np.concatenate(by_image)
        return self.relation.pair_images[captions[np.cumsum(sizes) - sizes]], sizes, captions

    def _shuffle(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The captions shuffled within each image, and the bundles shuffled."""
        random = np.random.default_rng([self.seed, _ORDER, epoch])
        within_images = np.lexsort((random.random(len(self.caption_images)), self.caption_images))
        bundles = random.permutation(len(self.bundle_starts))
        if size := self.settings.similar_images:
            captions = within_images[self.bundle_starts[bundles]]
            images = self.caption_images[captions]

            def are_right(some: np.ndarray) -> np.ndarray:
                return self.relation.weights(captions[some], images[some]) > 0

            bundles = bundles[beside_neighbours(self.store, self.image_rows[images], are_right, size, random)]
        return within_images, bundles

    def _crops(self, step: int, images: int) -> np.ndarray:
        """[images, 4]: boxes of each photo's own shape, as fractions of it."""
        random = np.random.default_rng([self.seed, _CROPS, step])
        sides = np.sqrt(random.uniform(self.settings.crop or 1, 1, (images, 1)))
        corners = random.random((images, 2)) * (1 - sides)
        return np.hstack([corners, corners + sides]).clip(max=1)

    def _hide(self, texts: Ragged, hidden: np.ndarray) -> Ragged:
        """Mask the marked words. A frozen backbone has already read them, so their states are left out instead."""
        if not self.settings.word_masking:
            return texts
        places, lengths = spans(np.zeros_like(texts.lengths), texts.lengths), np.repeat(texts.lengths, texts.lengths)
        hidden = hidden & (places >= max(self.tokenizer.leading, 1)) & (places < lengths - self.tokenizer.trailing)
        if self.texts.states:
            return texts.select(~hidden)
        return texts.with_values(texts.values.masked_fill(torch.from_numpy(hidden), self.tokenizer.mask_id or 0))


def _with_captions_of_groups(collection: Collection) -> Collection:
    """An image without captions trains with those of its group's first image that has some."""
    lenders = {image.group: image for image in reversed(collection.images) if image.group and image.captions}
    images = []
    for image in collection.images:
        if not image.captions and image.group in lenders:
            lender, wrong = lenders[image.group], set(map(text_key, image.negatives))
            lent = lender.with_captions(n for n, text in enumerate(lender.captions) if text_key(text) not in wrong)
            image = replace(image, captions=lent.captions, caption_ids=lent.caption_ids, weights=lent.weights)
        images.append(image)
    return replace(collection, images=tuple(images))


def _tokens_of(sequences: slice, lengths: np.ndarray) -> slice:
    """Where some consecutive sequences lie among the tokens of all, which have these `lengths`."""
    return slice(lengths[: sequences.start].sum(), lengths[: sequences.stop].sum())
