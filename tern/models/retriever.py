"""`tern.load`, and the `Retriever` that it returns: the Python API for encoding and scoring photos and texts."""

import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from tern.backbones.precision import choose_precision
from tern.errors import TernError
from tern.io.photos import Photo
from tern.models.dual_encoder import DualEncoder
from tern.models.encoding import Encoding
from tern.models.saving import load_model
from tern.runtime.batching import batches_of
from tern.runtime.devices import choose_device
from tern.runtime.tf32 import without_tf32

_TEXT_BATCH = 256


def load(
    run: str | os.PathLike[str],
    device: str | torch.device | None = None,
    *,
    precision: str = "auto",
    dimensions: int | None = None,
    trust_code: bool = False,
) -> "Retriever":
    """Open a run, `siglip2`, or any CLIP, SigLIP or open_clip model; on a GPU if there is one.

    `run` is an alias such as `siglip2`, a folder, or a name on the Hugging Face hub: `user/name` or `user/name@commit`.

    Photos are encoded in `precision`: `auto` (bf16 on a GPU, else fp32), `fp32`, `bf16`, `fp16` or `int8`.
    `dimensions` truncates each vector to that many leading dimensions.
    A run that names classes outside tern needs `trust_code`, since opening it imports them.
    """
    device = choose_device(device)
    choose_precision(precision, device)  # reject an invalid precision before the slow loading
    return Retriever(load_model(Path(run), device, trust_code=trust_code, dimensions=dimensions), precision)


class Retriever:
    """Encodes photos and texts separately, and scores them against each other.

    An encoding's `vectors` are a tensor of [items, width] with rows of unit length.
    """

    def __init__(self, model: DualEncoder, precision: str = "auto") -> None:
        self._model = model
        self._precision = precision

    @torch.no_grad()
    @without_tf32()
    def encode_images(self, photos: Sequence[Photo]) -> Encoding:
        """Encode files or Pillow images, through the backbone that the model was trained with."""
        _check_list(photos, "encode_images", "photos")
        photos = list(photos)
        feed = self._model.photo_feed(self._precision)
        encodings = []
        with closing(feed.batches(range(len(photos)), lambda position: photos[position])) as batches:
            for batch in batches:
                for error in batch.failures.values():
                    raise error
                encodings.append(self._model.encode_photos(batch.photos))
        return Encoding.cat(encodings)

    @torch.no_grad()
    @without_tf32()
    def encode_texts(self, texts: Sequence[str]) -> Encoding:
        """Encode captions or queries. A text that is too long for the model is truncated, with a warning."""
        _check_list(texts, "encode_texts", "texts")
        if not all(isinstance(text, str) and text.strip() for text in texts):
            raise TernError("A text is empty. Give at least one word.")
        ids = self._model.text.backbone.tokenizer(texts).to(self._model.device)
        return Encoding.cat([self._model.encode_tokens(batch) for batch in batches_of(ids, _TEXT_BATCH)])

    @torch.no_grad()
    @without_tf32()
    def score(self, texts: Encoding, images: Encoding) -> np.ndarray:
        """[texts, images]: the model's scores, such as TERN's cosines or TERAN's pooled ones."""
        return self._model.scorer.score(texts, images).cpu().numpy()


def _check_list(items: object, method: str, noun: str) -> None:
    if isinstance(items, str | os.PathLike | Image.Image) or not len(items):  # type: ignore[arg-type]
        raise TernError(f"{method} takes a list of one or more {noun}.")
