"""Gives an export its batches of embeddings: by encoding a source's split or a folder of photos, or from an index."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tern.backbones.readable import find_readable
from tern.data.captions import read_photo_folder
from tern.data.collection import Collection
from tern.data.image_set import ImageSet
from tern.data.photos import photo_stamp
from tern.data.store import Store
from tern.errors import TernError
from tern.index.items import Entries, Item
from tern.index.sources.base import IndexSource
from tern.index.sources.photos import PhotoFilesSource, encode_photos
from tern.index.sources.store import StoreIndexSource
from tern.models.dual_encoder import DualEncoder
from tern.models.saving import load_model, model_identity
from tern.runtime.distributed import from_leader
from tern.runtime.progress import progress

_IN_OTHER_SPLITS = "they are in other splits, which `split=all` includes"


@dataclass(frozen=True, kw_only=True)
class ExportSource:
    """Encoded images and captions, each to be read once, with what a file and the log say about them."""

    name: str  # as a message calls it
    model: DualEncoder
    identity: dict[str, Any]  # the model's path and hash
    images: Iterator[Entries]
    captions: Iterator[Entries]
    path: Callable[[Item], Path | None]  # of an item's photo
    image_count: int  # exported or not
    why_left_out: str = ""  # of the images that are not
    has_fields: bool = False  # whether any image has metadata, such as a price
    group_field: str | None = None  # the field by which images count as the same thing


def from_split(
    images: ImageSet, split: str, run: Path, device: torch.device, trust_code: bool, dimensions: int | None
) -> ExportSource:
    """The images and captions of one split of a store, or of any other source."""
    collection = images.collection.split(split)
    rows = images.rows(collection.images)
    model = load_model(run, device, trust_code=trust_code, dimensions=dimensions)
    encoder: IndexSource
    if isinstance(images, Store):
        if not model.reads_stored_regions:
            from_leader(lambda: images.check_photos(rows))
        encoder = StoreIndexSource(images, collection, model)
        why_left_out = _IN_OTHER_SPLITS
    else:
        collection = collection.where(from_leader(lambda: find_readable(images, rows)))
        stamps = {image.id: photo_stamp(collection, image) for image in collection.images}
        encoder = PhotoFilesSource(collection, model, stamps)
        encoder.fields = {image.id: image.fields_with_split for image in collection.images}
        why_left_out = _IN_OTHER_SPLITS if len(collection) == len(rows) else f"{_IN_OTHER_SPLITS}, or are unreadable"
    is_whole = split == "all" or not images.collection.has_splits
    return ExportSource(
        name=f"all of {images.name}" if is_whole else f"the {split} split of {images.name}",
        model=model,
        identity=model_identity(run, model),
        images=encoder.images(),
        captions=encoder.captions(),
        path=_photo_locator(collection),
        image_count=len(images),
        why_left_out=why_left_out,
        has_fields=any(image.fields for image in collection.images),
        group_field=collection.group_field,
    )


def from_photos(
    folder: Path, run: Path, device: torch.device, trust_code: bool, dimensions: int | None
) -> ExportSource:
    photos = read_photo_folder(folder)
    model = load_model(run, device, trust_code=trust_code, dimensions=dimensions)
    model.check_reads_photos()
    return ExportSource(
        name=f"all of {folder}",
        model=model,
        identity=model_identity(run, model),
        images=encode_photos(photos, model),
        captions=iter(()),
        path=_photo_locator(photos),
        image_count=len(photos),
        why_left_out="they could not be read",
    )


def from_index(folder: Path, trust_code: bool) -> ExportSource:
    from tern.index.snapshot import IndexSnapshot  # imports FAISS, which the other sources do without

    index = IndexSnapshot(folder, trust_code=trust_code)
    if not len(index.images):
        raise TernError(f"{folder} holds no images, so there is nothing to export.")
    return ExportSource(
        name=f"all of {folder}",
        model=index.model,
        identity=index.identity,
        images=_with_progress("Exporting images", len(index.images), index.images.batches()),
        captions=_with_progress("Exporting captions", len(index.captions), index.captions.batches()),
        path=index.path,
        image_count=len(index.images),
        has_fields=bool(index.fields),
        group_field=index.manifest.group_field,
    )


def _with_progress(label: str, total: int, batches: Iterator[Entries]) -> Iterator[Entries]:
    with progress(label, total) as advance:
        for entries in batches:
            yield entries
            advance(len(entries.items))


def _photo_locator(collection: Collection) -> Callable[[Item], Path | None]:
    """A function that gives the absolute path of an item's photo, if it has one."""
    folder = collection.photo_folder and collection.photo_folder.resolve()
    return lambda item: folder / item.file if folder and item.file else None
