"""`BatchSource`: the interface between training and its data. `data=NAME` chooses one. See docs/plugins.md."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from tern.data.collection import CaptionedImage, Collection
from tern.data.seen_photos import SeenPhotos
from tern.data.store import FeatureSpec
from tern.errors import TernError
from tern.models.dual_encoder import DualEncoder
from tern.models.encoding import Encoding
from tern.models.inputs import ImageInput, encode_images
from tern.runtime.batching import batches_of
from tern.runtime.distributed import sharded_map
from tern.training.batch import Batch

if TYPE_CHECKING:
    from tern.training.settings import TrainSettings

_IMAGES_AT_ONCE = 64


class BatchSource(ABC):
    """Gives training batches in order, from any step on, and the data to validate on. It need not have random access.

    The constructor gets the run's settings, and as keywords any keys under `data` that tern does not know. It sets
    `features`, from which the model is built. `setup` then receives that model, and sets the other attributes.
    """

    features: FeatureSpec  # describes the image backbone's output, or the pretrained model to start from
    steps_per_epoch: int
    train: Collection  # the training data, or a sample of it: a model may compute statistics from it
    val: Collection  # what each validation ranks; at most `settings.validation.images` images
    field_names: Sequence[str] = ()  # the keys of `Pairs.fields`
    seen_photos = SeenPhotos.unknown()  # recorded with the run, so that evaluation can detect leaks

    def __init__(self, settings: "TrainSettings") -> None:
        self.settings = settings

    def setup(self, model: DualEncoder) -> None:
        """Called on every rank, once all are running. A subclass calls this, and sets the attributes."""
        self.model = model

    @abstractmethod
    def batches(self, step: int) -> Iterator[Batch]:
        """This rank's batches, from `step` to the end of its epoch. Steps are numbered across all epochs.

        Each batch must depend only on the seed and its step, since a resumed run asks for it again. This runs in
        the training process, so it may start workers, and exchange labels with the other ranks.
        """

    @abstractmethod
    def fingerprint(self) -> dict[str, str]:
        """Digests that change when the data does, under the key `data` and any further keys. A run records them, and
        refuses to resume on other data. Called on the first rank."""

    def read_images(self, images: Sequence[CaptionedImage]) -> ImageInput:
        """Some images of `train` or `val`, without augmentation, for `encode_images`."""
        raise TernError(f"{type(self).__name__} must define read_images or encode_images.")

    def encode_images(self, collection: Collection) -> Iterator[Encoding]:
        """Encode images of `train` or `val`, batch by batch. Every rank gets all the encodings, on the CPU."""

        @torch.no_grad()
        def encode(images: Sequence[CaptionedImage]) -> Encoding:
            return encode_images(self.model, self.read_images(images)).to(torch.device("cpu"))

        return sharded_map(encode, batches_of(collection.images, _IMAGES_AT_ONCE))

    def summary(self) -> str:
        """The size of the training data, for the log."""
        return f"{len(self.train)} images and {len(self.train.captions)} captions"

    def fill_caches(self) -> None:
        """Do any slow preparation before the first batch. Called only if the run has steps left to take."""

    def close(self) -> None:
        """Stop any workers. Called when training ends, however it ends."""

    def check_images(self, image_ids: Sequence[str]) -> None:
        """Raise a `TernError` that names any of these images whose data is damaged. Called to explain a failure."""
