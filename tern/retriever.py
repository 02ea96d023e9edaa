"""A model, as Python programs use it."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from tern.batching import batches_of
from tern.data.batches import ImageBatch
from tern.data.photos import as_shown, load_photo
from tern.data.regions import READY_FEATURES
from tern.devices import default_device
from tern.errors import TernError
from tern.models.dual_encoder import DualEncoder
from tern.models.run import load_model
from tern.models.scoring import Encoding
from tern.regions.extractor import Extractor, load_extractor

Photo = str | os.PathLike[str] | Image.Image


def load(run: str | os.PathLike[str], device: str | torch.device | None = None) -> "Retriever":
    """Open a run, or `siglip2` or any CLIP or SigLIP model by name; on a GPU if there is one."""
    return Retriever(load_model(Path(run), default_device() if device is None else torch.device(device)))


class Retriever:
    """Encodes photos and texts apart, and scores them against each other.

    An encoding's `vectors` are a tensor of [items, width] with rows of unit length.
    """

    def __init__(self, model: DualEncoder) -> None:
        self._model = model

    @torch.no_grad()
    def encode_images(self, photos: Sequence[Photo]) -> Encoding:
        """Encode files or Pillow images through the extractor that the model was trained with."""
        _check_list(photos, "encode_images", "photos")
        parts = []
        for batch in batches_of(list(photos), 8):
            loaded = [open_photo(photo) for photo in batch]
            parts.append(self._model.encode_images(ImageBatch.stack(self._extract(loaded)).to(self._model.device)))
        return Encoding.cat(parts)

    @torch.no_grad()
    def encode_texts(self, texts: Sequence[str]) -> Encoding:
        _check_list(texts, "encode_texts", "texts")
        if not all(isinstance(text, str) and text.strip() for text in texts):
            raise TernError("A text is empty. Give at least one word.")
        ids = self._model.text_backbone.tokenizer(texts)
        return Encoding.cat([self._model.encode_texts(batch.to(self._model.device)) for batch in batches_of(ids, 256)])

    def score(self, texts: Encoding, images: Encoding) -> np.ndarray:
        """[texts, images]: TERN's cosines, or TERAN's pooled word-region cosines."""
        return self._model.score(texts, images).cpu().numpy()

    @cached_property
    def _extract(self) -> Extractor:
        return self._model.own_extractor() or load_extractor(photo_extractor(self._model), self._model.device)


def open_photo(photo: Photo) -> Image.Image:
    return as_shown(photo) if isinstance(photo, Image.Image) else load_photo(Path(photo))


def photo_extractor(model: DualEncoder) -> str:
    """The extractor that turns photos into this model's input."""
    if model.features.extractor in (None, READY_FEATURES):
        raise TernError(
            "This model was trained on ready features, so it cannot read photos. "
            "Give it a store made with `tern prepare --features`."
        )
    return str(model.features.extractor)


def _check_list(items: object, method: str, noun: str) -> None:
    if isinstance(items, str | os.PathLike | Image.Image) or not len(items):  # type: ignore[arg-type]
        raise TernError(f"{method} takes a list of one or more {noun}.")
