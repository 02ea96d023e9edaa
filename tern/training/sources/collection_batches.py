"""Samples and augments the training batches of a collection. Each is a pure function of the seed and its step.

So resuming needs no saved sampler, and every rank knows the whole step, with its ragged lengths, without
communicating.
"""

from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import torch

from tern.backbones.tuning import is_tuned
from tern.data.batches import sample_regions
from tern.data.collection import CaptionedImage, Collection
from tern.data.image_set import ImageSet
from tern.data.ragged import Ragged
from tern.data.relation import Relation, text_key
from tern.errors import TernError
from tern.io.arrays import spans
from tern.models.dual_encoder import DualEncoder
from tern.models.inputs import ImageInputs, TextInputs
from tern.runtime.distributed import rank, world_size
from tern.training.batch import Batch, Pairs, shard_bounds
from tern.training.settings import DataSettings
from tern.training.sources.batch_reader import BatchPlan, BatchReader, ImagePlan, TextPlan
from tern.training.sources.epoch_order import EpochOrder
from tern.training.sources.hard_captions import captions_with_hard_ones, hard_captions_of, with_hard_captions
from tern.training.sources.hard_negatives import HardNegatives, MadeFrom
from tern.training.sources.pretrained_vectors import PretrainedVectors

_ORDER, _AUGMENTATION, _CROPS, _NEGATIVES, _REGIONS = range(5)  # keep the random streams apart


class BatchMembers(NamedTuple):
    """The images and texts of one step, for all ranks together."""

    images: np.ndarray  # [images]: indices into the collection
    text_counts: np.ndarray  # [images]
    texts: np.ndarray  # [texts]: rows of the relation, grouped by image


class CollectionBatches:
    """A map-style dataset from a step to its batch. `collection` holds the training images, which are among `images`.

    Texts are numbered as the rows of the relation: the captions, and then the hard negatives.

    A batch is planned in the training process, and `reader` can then read it in any process. Without `cached`, the
    frozen blocks of a backbone that trains run at every step. With `in_order`, a batch's images are in the collection's
    order, so each rank's come from its own part of the collection.
    """

    def __init__(
        self,
        model: DualEncoder,
        images: ImageSet,
        collection: Collection,
        settings: DataSettings,
        seed: int,
        *,
        cached: bool = True,
        in_order: bool = False,
    ) -> None:
        made_from: MadeFrom = {}
        if settings.hard_captions:
            made_from = hard_captions_of(collection, settings.hard_captions, seed, settings.hard_captions_per_kind)
            collection = with_hard_captions(collection, made_from)
        is_paired = settings.positives == "paired"
        if not is_paired:
            collection = _with_captions_of_groups(collection)
        self.model = model
        self.collection = collection
        self.made_from = made_from
        self.settings = settings
        self.seed = seed
        self.in_order = in_order
        self.rank = rank()
        self.ranks = world_size()
        self.tokenizer = model.text.backbone.tokenizer

        texts = collection.captions + collection.negatives
        self.relation = Relation.of(collection, paired=is_paired)
        self.negatives = HardNegatives(self.relation, texts, made_from) if collection.negatives else None
        self.images = ImageInputs(model, images, cached=cached and not settings.crop)
        self.texts = TextInputs(model, texts, cached=cached and not settings.word_masking)
        self.vectors = PretrainedVectors(self.images) if settings.similar_images else None
        self.image_rows = images.rows(collection.images)  # [images]: each image's row in the image set
        self.first_captions = np.searchsorted(collection.caption_images, np.arange(len(collection)))  # [images]
        shown = np.arange(len(collection.captions))
        if made_from and settings.hard_captions_per_kind:
            shown = captions_with_hard_ones(collection, made_from)
        self.order = EpochOrder(shown, self.relation, settings, [seed, _ORDER], self._vectors_of)
        self.steps_per_epoch = self.order.steps_per_epoch
        self._check_settings()

    def __getitem__(self, step: int) -> Batch:
        return self.read(self.plan(step))

    @property
    def reader(self) -> BatchReader:
        reads_pixels = self.images.store is None and self.images.cache is None
        return BatchReader(self.images.images, self.images.preprocessor if reads_pixels else None)

    def read(self, plan: BatchPlan) -> Batch:
        """What `reader` gives, but in the training process, where anything that the cache lacks is computed."""
        images = self.images.read(plan.images.rows, plan.images.keep, plan.images.crops)
        is_cached = self.texts.cache is not None
        return plan.batch(images, self.texts.read(plan.texts.rows) if is_cached else cast(Ragged, plan.texts.inputs))

    def plan(self, step: int) -> BatchPlan:
        """Augmentation is drawn for the whole step, so that the number of ranks does not change it."""
        members = self.members(step)
        pairs = self._pairs(members)
        rows = self.image_rows[members.images]
        local = pairs.local_images
        random = np.random.default_rng([self.seed, _AUGMENTATION, step])
        if self.images.store is None:
            images = self._plan_photos(step, rows, local)
        else:
            counts = self.images.store.counts[rows]
            keep = sample_regions(counts, self.settings.region_dropout, random)
            images = ImagePlan(rows=rows[local], keep=keep[_tokens_of(local, counts)])
            if self.model.image.keeps_regions:
                pairs = replace(pairs, region_counts=np.add.reduceat(keep, np.cumsum(counts) - counts))

        lengths = self.texts.ids.lengths[members.texts]
        word_mask = random.random(lengths.sum()) < self.settings.word_masking
        local = pairs.local_captions
        texts = self._plan_texts(members.texts[local], word_mask[_tokens_of(local, lengths)])
        return BatchPlan(step, images, texts, pairs)

    def members(self, step: int) -> BatchMembers:
        texts, counts = self.order.captions(step)
        if self.negatives:
            random = np.random.default_rng([self.seed, _NEGATIVES, step])
            by_image = self.negatives.added_to(np.split(texts, np.cumsum(counts)[:-1]), random)
            counts = np.array([len(rows) for rows in by_image])
            texts = np.concatenate(by_image)
        first_texts = texts[np.cumsum(counts) - counts]
        images = self.relation.pair_images[first_texts]
        if self.in_order:
            order = np.argsort(images, kind="stable")
            texts = texts[spans((np.cumsum(counts) - counts)[order], counts[order])]
            images, counts = images[order], counts[order]
        return BatchMembers(images, counts, texts)

    def step_rows(self, step: int) -> np.ndarray:
        """[images]: the image set's rows of a step's images, for all ranks together."""
        return self.image_rows[self.members(step).images]

    def local_rows(self, step: int) -> np.ndarray:
        """This rank's part of `step_rows`."""
        rows = self.step_rows(step)
        bounds = shard_bounds(len(rows), self.ranks)
        return rows[bounds[self.rank] : bounds[self.rank + 1]]

    def fill_caches(self, steps: range) -> None:
        """Run the frozen networks on what these steps will read, since the workers that read it have no model."""
        if not steps:
            return
        needs_all = len(steps) > self.steps_per_epoch
        if self.vectors is not None:
            images = self.order.caption_images if needs_all else self.order.compared_images(steps)
            self.vectors.fill_cache(self.image_rows[np.unique(images)])
        if needs_all:
            negatives = np.arange(len(self.collection.captions), len(self.texts.ids))
            texts = np.concatenate([self.order.shown, negatives])
        else:
            texts = np.unique(np.concatenate([self.members(step).texts for step in steps]))
        self.texts.fill_cache(texts)
        self.images.fill_cache(np.unique(self.image_rows[self.relation.pair_images[texts]]))

    def _check_settings(self) -> None:
        settings = self.settings
        if self.order.bundles_per_step < self.ranks:
            raise TernError(
                f"A batch has {self.order.bundles_per_step} images, too few for {self.ranks} processes. "
                "Raise data.batch_size."
            )
        if settings.word_masking and not self.texts.is_frozen and self.tokenizer.mask_id is None:
            raise TernError("This text model has no mask or unknown token. Set data.word_masking=0.")
        if settings.crop and self.images.store is not None:
            raise TernError(
                "data.crop needs a backbone that reads the photos, as in experiment=finetune. Leave it out."
            )

    def _vectors_of(self, images: np.ndarray) -> np.ndarray:
        assert self.vectors is not None
        return self.vectors[self.image_rows[images]]

    def _plan_photos(self, step: int, rows: np.ndarray, local: slice) -> ImagePlan:
        """`rows` are those of all ranks, and `local` marks this rank's."""
        cache = self.images.cache
        seeds = np.random.default_rng([self.seed, _REGIONS, step]).integers(2**62, size=len(rows))
        return ImagePlan(
            rows=rows[local],
            cached=None if cache is None else cache.lookup(rows[local]),
            crops=self._crops(step, len(rows))[local] if self.settings.crop else None,
            region_dropout=self.settings.region_dropout,
            seeds=seeds[local].tolist(),
        )

    def _plan_texts(self, rows: np.ndarray, word_mask: np.ndarray) -> TextPlan:
        """`word_mask`, [tokens], marks the tokens that were drawn for masking."""
        cache = self.texts.cache
        if not self.settings.word_masking:
            places = None
            if is_tuned(self.model.text.backbone):  # it has no dropout, so equal texts get equal states
                rows, places = np.unique(self.texts.originals[rows], return_inverse=True)
            inputs = self.texts.ids[rows] if cache is None else cache.lookup(rows)
            return TextPlan(rows=rows, inputs=inputs, places=places)

        ids = self.texts.ids[rows]
        mask = word_mask & self._is_maskable(ids.lengths)
        if cache is not None:  # a frozen backbone has already read the words, so their states are left out
            return TextPlan(rows=rows, inputs=cache.lookup(rows), keep=~mask)
        masked = ids.values.masked_fill(torch.from_numpy(mask), self.tokenizer.mask_id or 0)
        return TextPlan(rows=rows, inputs=ids.with_values(masked))

    def _is_maskable(self, lengths: np.ndarray) -> np.ndarray:
        """[tokens] of texts with these lengths: False for special tokens and for each text's first token."""
        places = spans(np.zeros_like(lengths), lengths)
        ends = np.repeat(lengths, lengths) - self.tokenizer.trailing
        return (places >= max(self.tokenizer.leading, 1)) & (places < ends)

    def _pairs(self, members: BatchMembers) -> Pairs:
        collection = self.collection
        caption_ids: list[str | None] = []
        fields = []
        for row in members.texts.tolist():
            place = int(self.relation.pair_images[row])
            image = collection.images[place]
            if row < len(collection.captions):
                caption_ids.append(collection.caption_ids[row])
                fields.append(image.fields_of(row - self.first_captions[place]))
            else:  # a hard negative
                caption_ids.append(None)
                fields.append(dict(image.fields))
        return Pairs(
            caption_counts=members.text_counts,
            weights=self.relation.weights(members.texts, members.images).astype(np.float32),
            pair_weights=self.relation.pair_weights[members.texts],
            image_ids=[collection.image_ids[image] for image in members.images],
            caption_ids=caption_ids,
            fields=fields,
            rank=self.rank,
            ranks=self.ranks,
        )

    def _crops(self, step: int, images: int) -> np.ndarray:
        """[images, 4]: random boxes with each photo's aspect ratio, as fractions of its width and height."""
        random = np.random.default_rng([self.seed, _CROPS, step])
        sides = np.sqrt(random.uniform(self.settings.crop or 1, 1, (images, 1)))
        corners = random.random((images, 2)) * (1 - sides)
        return np.hstack([corners, corners + sides]).clip(max=1)


def _with_captions_of_groups(collection: Collection) -> Collection:
    """Give each image without captions those of the first captioned image in its group, except its wrong texts."""
    lenders: dict[str, CaptionedImage] = {}
    for image in collection.images:
        if image.group and image.captions:
            lenders.setdefault(image.group, image)
    images = []
    for image in collection.images:
        if not image.captions and image.group in lenders:
            lender = lenders[image.group]
            wrong = set(map(text_key, image.negatives))
            lent = lender.with_captions(n for n, text in enumerate(lender.captions) if text_key(text) not in wrong)
            image = replace(image, captions=lent.captions, caption_ids=lent.caption_ids, weights=lent.weights)
        images.append(image)
    return replace(collection, images=tuple(images))


def _tokens_of(sequences: slice, lengths: np.ndarray) -> slice:
    """Convert a slice of sequences to the slice of their tokens. `lengths` holds the lengths of all sequences."""
    return slice(lengths[: sequences.start].sum(), lengths[: sequences.stop].sum())
