"""The cheapest input for each tower: a frozen backbone's saved outputs, and else pixels or token ids."""

import numpy as np

from tern.backbones.text_cache import CachedStates
from tern.data.batches import ImageBatch, PixelBatch
from tern.data.photos import read_photo
from tern.data.ragged import Ragged
from tern.data.store import Store
from tern.errors import TernError
from tern.models.dual_encoder import DualEncoder
from tern.models.encoding import Encoding


class ImageInputs:
    """A store's images, as its regions if they are the output of the model's backbone, and else as their photos."""

    def __init__(self, model: DualEncoder, store: Store) -> None:
        model.check_accepts(store.spec, store.folder)
        self.model, self.store = model, store
        self.are_stored = model.reads_stored_regions

    def read(self, rows: np.ndarray, keep: np.ndarray | None = None) -> ImageBatch | PixelBatch:
        """The images in these rows. `keep`, [regions], marks which stored regions to read."""
        if self.are_stored:
            return ImageBatch.read(self.store, rows, keep)
        collection, preprocess = self.store.collection, self.model.image.backbone.preprocess
        try:  # one at a time: a batch of full-size photos would take gigabytes
            return PixelBatch([preprocess(read_photo(collection, collection.images[row])) for row in rows])
        except TernError as error:
            raise TernError(f"This model's backbone must read each photo. {error} Prepare the store again.") from error

    def encode(self, batch: ImageBatch | PixelBatch) -> Encoding:
        batch = batch.map(lambda tensor: tensor.to(self.model.device, non_blocking=True))
        return self.model.encode_pixels(batch) if isinstance(batch, PixelBatch) else self.model.encode_regions(batch)


class TextInputs:
    """Captions, as cached states if the model's backbone is frozen, and else as token ids."""

    def __init__(self, model: DualEncoder, captions: list[str]) -> None:
        self.model, self.ids = model, model.text.backbone.tokenizer(captions)
        self.states = CachedStates(model.text.backbone, self.ids) if model.text.backbone.frozen else None

    def read(self, rows: np.ndarray) -> Ragged:
        return (self.states or self.ids)[rows]

    def encode(self, batch: Ragged) -> Encoding:
        encode = self.model.encode_states if self.states else self.model.encode_tokens
        return encode(batch.to(self.model.device))
