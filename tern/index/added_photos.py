"""Encodes the photos that a program adds, and keeps a copy of each that has no file."""

import io
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from tern.data.reranker_data import RerankerOrigins
from tern.errors import TernError
from tern.index.items import SHA256_DIGITS, Entries, Item
from tern.io.files import flush_to_disk
from tern.io.photos import format_of, open_photo
from tern.models.dual_encoder import DualEncoder
from tern.rerank.extraction import RerankerExtraction
from tern.rerank.regions import region_data
from tern.runtime.batching import batches_of
from tern.runtime.progress import progress
from tern.runtime.tf32 import without_tf32


def encode_added(
    items: Sequence[Item], photos: Sequence[Any], model: DualEncoder, precision: str | None, origins: RerankerOrigins
) -> Iterator[Entries]:
    """The items in their order, with the encodings of their `photos`, and the rerankers' data of these `origins`."""
    extraction = RerankerExtraction.matching(origins, model.device)
    model = extraction.encoder(model)
    feed = model.photo_feed(None, precision, extraction.backbones)
    batches = feed.read(batches_of(range(len(photos)), feed.batch_size), photos.__getitem__, hashed=True)
    with closing(batches), progress("Encoding photos", len(photos)) as advance:
        for batch in batches:
            if batch.failures:
                position, error = next(iter(batch.failures.items()))
                raise TernError(f"Nothing was changed, because of {items[position].id!r}: {error}")
            batch_items = [
                items[position]._replace(sha256=sha256[:SHA256_DIGITS] if sha256 else None)
                for position, sha256 in zip(batch.keys, batch.digests, strict=True)
            ]
            with torch.no_grad(), without_tf32():
                encoding = model.for_search(model.encode_photos(batch.photos))
                entries = Entries(batch_items, encoding, extraction.extract(batch.photos) | region_data(encoding))
            yield entries
            advance(len(batch))


def write_copy(photo: Any, file: Path) -> Path:
    """Save bytes as they are, and pixels as PNG. Returns `file` with the suffix of its format."""
    if not isinstance(photo, bytes | bytearray | memoryview):
        buffer = io.BytesIO()
        open_photo(photo).save(buffer, "PNG")
        photo = buffer.getvalue()
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(photo)
    flush_to_disk(file)
    suffix = str(format_of(file)).lower().replace("mpo", "jpeg")  # MPO is a camera's JPEG with further pictures
    return file.rename(file.with_suffix(f".{suffix}"))
