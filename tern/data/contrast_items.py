"""Reads contrast items: a photo with right and wrong captions, as in SugarCrepe. See docs/evaluation.md."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tern.data.captions import collect_images
from tern.data.columns import flat_texts, plain_name
from tern.data.datasets import read_dataset
from tern.data.field_roles import find_field
from tern.data.image_set import ImageSet
from tern.data.layout import Contents, Layout, Overrides, Record, detect, read
from tern.data.layout.detection import record_files
from tern.data.layout.photo_root import PhotoRoot
from tern.data.listed_images import SkippedNames, nothing_left
from tern.data.loaded_source import LoadedSource
from tern.data.photos import MISSING, missing_photos
from tern.data.relation import text_key
from tern.data.sources import is_store
from tern.data.summary import format_summary, warn_of_skipped
from tern.errors import TernError, abridge

log = logging.getLogger(__name__)

MEAN = "mean"  # the name of the mean over the kinds, which no kind may have
_KIND_FIELD = "kind"
_DATASET_KIND = "all"


@dataclass(frozen=True, kw_only=True)
class ContrastItem:
    """A model gets it right if every right caption scores above every wrong one with the photo."""

    where: str  # its file and line
    kind: str
    image_id: str
    split: str | None
    right: tuple[str, ...]
    wrong: tuple[str, ...]

    @property
    def is_complete(self) -> bool:
        return bool(self.image_id and self.right and self.wrong)


def open_items(source: Path, overrides: Overrides, kind_field: str | None) -> tuple[ImageSet, list[ContrastItem]]:
    """The photos that are there, and all the items of a file or of a folder's files, incomplete ones included.

    An item's kind is its value of `kind_field`, by default of a field named `kind`, or else its file's name.
    """
    overrides = replace(overrides, contents=Contents.CONTRAST_ITEMS)
    layouts = [detect(file, overrides) for file in _item_files(source)]
    skipped: SkippedNames = {}
    records: list[Record] = []
    items: list[ContrastItem] = []
    for layout in layouts:
        of_file = list(_named_by_photo(layout, skipped))
        if not of_file:
            raise nothing_left(layout.source, "item", skipped)
        records += of_file
        items += _items(of_file, kind_field, layout.source.stem)
    items = _with_one_spelling(items)
    complete = [record for record, item in zip(records, items, strict=True) if item.is_complete]
    # The files share their photos, so they are read as one source.
    containers = tuple(container for layout in layouts for container in layout.containers)
    joined = Layout(source, overrides, containers, PhotoRoot(_photo_folder(layouts)), field_types={})
    log.info("%s", format_summary(joined.summary()))
    _check_complete(source, items)
    collection = collect_images((record._replace(fields=None) for record in complete), joined, skipped)
    loaded = LoadedSource(joined, collection, skipped).without_images(MISSING, missing_photos(source, collection))
    warn_of_skipped(loaded.skipped)
    return ImageSet(str(source), loaded.collection), items


def open_dataset_items(
    dataset: Any, overrides: Overrides, kind_field: str | None
) -> tuple[ImageSet, list[ContrastItem]]:
    """`open_items` for a Hugging Face or PyTorch data set."""
    images, layout = read_dataset(dataset, replace(overrides, contents=Contents.CONTRAST_ITEMS))
    items = _with_one_spelling(_items(list(read(layout)), kind_field, _DATASET_KIND))
    _check_complete(layout.source, items)
    return images, items


def _item_files(source: Path) -> list[Path]:
    if not source.is_dir():
        return [source]
    if is_store(source):
        raise TernError(
            f"{source} is a store, which does not keep which wrong caption goes with which right one. "
            "Give `path` the items' file or folder, and `images` their photos."
        )
    files = record_files(source)
    if not files:
        raise TernError(f"{source} holds no table or JSON file. Give `path` the items, and `images` their photos.")
    if len({file.stem for file in files}) < len(files):
        names = abridge([file.relative_to(source) for file in files], 10)
        raise TernError(f"{source} holds files of the same name, among {names}. Give the file or folder that you mean.")
    return files


def _named_by_photo(layout: Layout, skipped: SkippedNames) -> Iterator[Record]:
    """The records, with the photo's path as the image's id, since an id of the source holds only within its file."""
    photos = layout.photos
    for record in read(layout, skipped):
        image_id = photos.namesakes.get((record.image_id, record.split), record.image_id)
        file = photos.files.get(image_id, record.file)
        split = record.split or photos.splits.get(image_id)
        yield record._replace(image_id=file or image_id, file=file, split=split, caption_ids=())


def _photo_folder(layouts: list[Layout]) -> Path | None:
    folders = list(dict.fromkeys(layout.photos.folder for layout in layouts if layout.photos.folder))
    if len(folders) > 1:
        raise TernError(f"The items' photos were found in several folders: {abridge(folders)}. Choose with `images`.")
    return folders[0] if folders else None


def _items(records: list[Record], kind_field: str | None, default_kind: str) -> list[ContrastItem]:
    rows = [{name: text for name, text, _ in flat_texts(record.fields)} if record.fields else {} for record in records]
    names = list(dict.fromkeys(name for row in rows for name in row))
    if kind_field or _KIND_FIELD in map(plain_name, names):
        kind_field = find_field(names, kind_field or _KIND_FIELD, "to take the items' kinds from")
    items = []
    for record, row in zip(records, rows, strict=True):
        item = ContrastItem(
            where=record.where,
            kind=str(row.get(kind_field, "")) if kind_field else default_kind,
            image_id=record.image_id,
            split=record.split,
            right=tuple(caption for caption in record.captions if caption),
            wrong=record.negatives,
        )
        if item.is_complete and not item.kind:
            raise TernError(f"{item.where}: the item's {kind_field} is empty. Fill it in, or remove the item.")
        if item.kind == MEAN:
            raise TernError(f"{item.where}: contrast/{MEAN} is the mean over the kinds. Give this kind another name.")
        items.append(item)
    return items


def _with_one_spelling(items: list[ContrastItem]) -> list[ContrastItem]:
    """Each kind as it is first spelt. Swap and swap are one kind, or else it would count twice in the mean."""
    spellings: dict[str, str] = {}
    return [replace(item, kind=spellings.setdefault(text_key(item.kind), item.kind)) for item in items]


def _check_complete(source: Path, items: list[ContrastItem]) -> None:
    """Warn of the incomplete items, and refuse a source that has no other."""
    incomplete = [item.where for item in items if not item.is_complete]
    skipped = {"items that lack a photo, a right caption or a wrong one": incomplete} if incomplete else {}
    if len(incomplete) == len(items):
        raise nothing_left(source, "complete item", skipped)
    warn_of_skipped(skipped)
