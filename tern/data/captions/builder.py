"""Gathers what a reader finds, and applies the rules that hold for every layout."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tern.data.captions.fields import FieldNames
from tern.data.captions.other_fields import ImageRows, with_other_fields
from tern.data.captions.photo_search import PhotoSearch
from tern.data.captions.splits import parse_split, split_by_folders, split_in_name
from tern.data.collection import CaptionedImage, Collection
from tern.data.columns import NOT_TEXT, Row
from tern.data.reading import Reading
from tern.errors import TernError, abridge

MAX_CAPTION_CHARACTERS = 100_000
MAX_NAME_CHARACTERS = 1_000


@dataclass(slots=True)
class _Entry:
    split: str | None
    file: str | None
    size: tuple[int, int] | None
    captions: list[str] = field(default_factory=list)
    caption_ids: list[str] = field(default_factory=list)
    negatives: list[str] = field(default_factory=list)
    rows: ImageRows = field(default_factory=ImageRows)


class CollectionBuilder:
    """Collects and checks the images and captions that readers find. `where` is a file and line, for messages."""

    def __init__(self, source: Path, chosen: FieldNames, photos: PhotoSearch) -> None:
        self._source, self.chosen, self.photos = source, chosen, photos
        self.image_field: str | None = None  # the field that names the images, once a reader has found it
        self._entries: dict[str, _Entry] = {}
        self._caption_ids: set[str] = set()
        self._facts: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._skipped: defaultdict[str, list[str]] = defaultdict(list)

    def begin(self, layout: str, path: Path, *, has_fields: bool = True) -> None:
        """Say what is read next."""
        if (self.chosen or self.chosen.id) and not has_fields:
            raise TernError(f"{path} holds {layout}, which has no fields to choose from. Leave out the fields' names.")
        self.note("source", str(path))
        self.note("layout", layout)

    def note(self, heading: str, fact: str) -> None:
        self._facts[heading][fact] = None

    def skip(self, reason: str, *names: str) -> None:
        for name in names:
            self._skipped[reason].append(name)

    def add_image(
        self,
        where: str,
        image_id: object,
        *,
        split: object = None,
        file: object = None,
        size: tuple[object, object] = (None, None),
        row: Row | None = None,
    ) -> str:
        """Add an image, or fill in the split, file or size of one that was added before. Returns its id.

        `row` holds the other fields of the record that names it.
        """
        name = _text(where, "image id", image_id)
        if not name:
            raise TernError(f"{where}: an image has no id. Give it one, or remove it.")
        new = _Entry(
            split=parse_split(where, _text(where, "split", split)),
            file=_text(where, "file name", file).replace("\\", "/") or None,
            size=_size(*size),
        )
        entry = self._entries.setdefault(name, new)
        if entry.split != new.split and name == entry.file == new.file:
            placed = [self.photos.in_split_folder(name, own.split) for own in (entry, new)]
            if placed[0] and placed[1]:  # two photos of one name
                name, entry = placed[1], self._entries.setdefault(placed[1], new)
        if entry.split and new.split and entry.split != new.split:
            raise TernError(f"{where}: image {name} is in both {entry.split} and {new.split}. Keep it in one split.")
        if entry.file and new.file and entry.file != new.file:
            hint = f", or leave out --id-field and search with --group-by {self.chosen.id!r}" if self.chosen.id else ""
            raise TernError(
                f"{where}: image {name} is both {entry.file} and {new.file}. Give each photo its own id{hint}."
            )
        if row:
            entry.rows.of_image.append(row)
        entry.split = entry.split or new.split
        entry.file, entry.size = entry.file or new.file, entry.size or new.size
        return name

    def add_caption(
        self, where: str, image_id: object, caption: object, caption_id: object = None, row: Row | None = None
    ) -> None:
        """Add a caption to an image that is already listed."""
        name = _text(where, "image id", image_id)
        text = _text(where, "caption", caption, MAX_CAPTION_CHARACTERS)
        entry = self._entries.get(name)
        if entry is None:
            self._skipped["captions that name no listed image"].append(f"{name or 'none'} ({where})")
        elif not text:
            if not self.chosen.catalogue:  # in which it is an empty cell like any other
                self._skipped["empty captions"].append(f"{name} ({where})")
        else:
            own_id = _text(where, "caption id", caption_id) or f"{name}#{len(entry.captions)}"
            if own_id in self._caption_ids:
                raise TernError(f"{where}: caption id {own_id} is used twice. Give each caption its own id.")
            self._caption_ids.add(own_id)
            entry.captions.append(text)
            entry.caption_ids.append(own_id)
            entry.rows.of_captions.append(row)

    def add_negative(self, where: str, image_id: object, caption: object) -> None:
        """Add a wrong caption to an image that is already listed. An empty one is none."""
        entry = self._entries.get(_text(where, "image id", image_id))
        text = _text(where, "negative", caption, MAX_CAPTION_CHARACTERS)
        if entry and text and text not in entry.negatives:
            entry.negatives.append(text)

    def build(self) -> Reading:
        """The usable images, in the order they were first listed, with their photos."""
        has_splits = any(entry.split for entry in self._entries.values())
        images, keeps_all = [], self.chosen.catalogue
        for name, entry in self._entries.items():
            # With groups, an image's captions may be those of another.
            if not (entry.captions or entry.negatives or self.chosen.group or keeps_all):
                self._skipped["images without captions"].append(name)
            elif has_splits and not (entry.split or keeps_all):
                self._skipped["images that are in no split"].append(name)
            else:
                captions, ids = tuple(entry.captions), tuple(entry.caption_ids)
                known: dict[str, Any] = {"split": entry.split, "file": entry.file, "size": entry.size}
                known["negatives"] = tuple(entry.negatives)
                images.append(CaptionedImage(id=name, captions=captions, caption_ids=ids, **known))
        if not any(image.captions or keeps_all for image in images):
            causes = "".join(f" Skipped {reason}: {abridge(names, 3)}." for reason, names in self._skipped.items())
            wanted = "image" if keeps_all else "image with a caption"
            raise TernError(f"{self._source} holds no {wanted}.{causes} Check that it is the right file.")
        rows = [self._entries[image.id].rows for image in images]
        facts = {heading: list(own) for heading, own in self._facts.items()}
        collection = Collection(images=tuple(images)) if self.chosen.by_id else self._with_photos(images)
        if keeps_all:  # whose reader types the fields, since it may know their kinds already
            by_id = {image.id: image_rows.of_image for image, image_rows in zip(images, rows, strict=True)}
            return Reading(collection, facts, self._skipped, by_id)
        return Reading(with_other_fields(collection, rows, self.chosen.group), facts, self._skipped)

    def _with_photos(self, images: list[CaptionedImage]) -> Collection:
        collection = self._attach_shared(images) if self.chosen.catalogue else self.photos.attach(tuple(images))
        # A file that is named for one split may well take photos from the folders of others, as COCO's restval does.
        if any(split_in_name(Path(own).name) for own in self._facts["source"] if Path(own).is_file()):
            return collection
        return split_by_folders(collection)

    def _attach_shared(self, images: list[CaptionedImage]) -> Collection:
        """Several products may show one photo, which is looked for once: a name that is wanted twice finds nothing."""
        keys = [(image.file, image.split) if image.file else image.id for image in images]
        wanted = dict(zip(keys, images, strict=True))
        found = self.photos.attach(tuple(wanted.values()))
        if len(wanted) == len(images):
            return found
        files = {key: image.file for key, image in zip(wanted, found.images, strict=True)}
        located = (replace(image, file=files[key]) for key, image in zip(keys, images, strict=True))
        return replace(found, images=tuple(located))


def _text(where: str, role: str, value: object, limit: int = MAX_NAME_CHARACTERS) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise TernError(f"{where}: the {role} is a {type(value).__name__}. Write it as text.")
    if len(value) > limit:
        raise TernError(f"{where}: the {role} has {len(value):,} characters. Shorten it to {limit:,}.")
    if not value.isprintable() and (stray := NOT_TEXT.search(value)):
        raise TernError(f"{where}: the {role} holds {stray[0]!a}, which is not text. Remove it.")
    return value.strip()


def _size(width: object, height: object) -> tuple[int, int] | None:
    """None for anything but whole pixels: exporters write 0 or N/A for "unknown", and shops give centimetres."""
    sides = re.fullmatch(r"0*([1-9]\d{0,8})(?:\.0*)? +0*([1-9]\d{0,8})(?:\.0*)?", f"{width} {height}".strip())
    return (int(sides[1]), int(sides[2])) if sides else None
