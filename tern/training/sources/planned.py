"""The base of the built-in batch sources, which plan each batch in the training process and read it in a worker."""

import hashlib
import json
import logging
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import starmap

from tern.data.collection import Collection
from tern.data.image_set import ImageSet
from tern.errors import counted
from tern.models.encoding import Encoding
from tern.models.inference import encode_collection
from tern.training.batch import Batch
from tern.training.plan import RunPlan
from tern.training.settings import TrainSettings
from tern.training.sources.base import BatchSource
from tern.training.sources.batch_reader import BatchPlan
from tern.training.sources.collection_batches import CollectionBatches
from tern.training.sources.prefetch import prefetched

log = logging.getLogger(__name__)


class PlannedSource(BatchSource):
    """A subclass's `setup` also sets `images` and `dataset`."""

    images: ImageSet  # holds the images of `train` and `val`
    dataset: CollectionBatches

    def __init__(self, settings: TrainSettings) -> None:
        super().__init__(settings)
        self._ahead: Generator[Batch, None, None] | None = None  # the workers' batches
        self._steps_ahead = range(0)  # the steps that `_ahead` has yet to give

    def fingerprint(self) -> dict[str, str]:
        """The digest of any hard captions, which depend on spaCy's model as well as on the data."""
        if not self.dataset.made_from:
            return {}
        hard_captions = json.dumps(sorted(self.dataset.made_from.items()))
        return {"hard_captions": hashlib.sha256(hard_captions.encode()).hexdigest()}

    def log_real_batch_size(self) -> None:
        """Say so if the images have too few captions to fill a batch of `data.batch_size` pairs."""
        data, order = self.settings.data, self.dataset.order
        captions_per_image = order.bundle_sizes.mean()
        if round(captions_per_image) < data.captions_per_image:
            log.info(
                "A batch has about %s, since data.batch_size=%d counts on data.captions_per_image=%d.",
                counted(round(order.bundles_per_step * captions_per_image), "pair"),
                data.batch_size,
                data.captions_per_image,
            )

    def plans(self, steps: range) -> Generator[tuple[CollectionBatches, BatchPlan], None, None]:
        """The plan of each step, with the dataset that made it."""
        for step in steps:
            yield self.dataset, self.dataset.plan(step)

    def batches(self, step: int) -> Iterator[Batch]:
        """The workers read on into the next epoch, so they are started again only if the trainer skips steps."""
        end_of_epoch = (step // self.steps_per_epoch + 1) * self.steps_per_epoch
        for wanted in range(step, end_of_epoch):
            if not self._steps_ahead or self._steps_ahead[0] != wanted:
                self.close()
                planned = self._planned_steps()
                self._steps_ahead = range(wanted, planned.stop if wanted in planned else end_of_epoch)
                self._ahead = self._read_ahead(self._steps_ahead)
            assert self._ahead is not None
            self._steps_ahead = self._steps_ahead[1:]
            yield next(self._ahead)

    def close(self) -> None:
        if self._ahead is not None:
            self._ahead.close()
        self._steps_ahead = range(0)

    def encode_images(self, collection: Collection) -> Iterator[Encoding]:
        """Overridden instead of `read_images`, so that photos are decoded ahead for a model that reads pixels."""
        return encode_collection(self.model, self.images, collection)

    def fill_caches(self) -> None:
        self.dataset.fill_caches(self._planned_steps())

    def _planned_steps(self) -> range:
        """The numbers of the batches that this command may read, unless the trainer cuts its epochs short."""
        trainer = self.settings.trainer
        batches = RunPlan.of(self.settings, self.steps_per_epoch).batches
        if trainer.max_steps:
            batches = min(batches, trainer.max_steps * trainer.accumulate_grad_batches)
        return range(batches)

    def _read_ahead(self, steps: range) -> Generator[Batch, None, None]:
        # Not `itertools.tee`, which would hold dozens of used plans, and a plan may carry its photos' bytes.
        unanswered: deque[tuple[CollectionBatches, BatchPlan]] = deque()

        def send(dataset: CollectionBatches, plan: BatchPlan) -> BatchPlan:
            unanswered.append((dataset, plan))
            return plan

        plans = self.plans(steps)
        batches = prefetched(self.dataset.reader, starmap(send, plans), self.settings.data.workers, self.model.device)
        with closing(plans), closing(batches):
            for batch in batches:
                dataset, plan = unanswered.popleft()
                if dataset.images.store is None:  # also where only the photos' cached states were read
                    dataset.images.images.check_photos(plan.images.rows)
                yield dataset.read(plan) if batch is None else batch
