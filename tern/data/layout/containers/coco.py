"""COCO's JSON: a list of `images`, and a list of `annotations` that name them.

It is read alone, or with the id arrays of the VSE++ and TERAN authors, which choose and order its annotations.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tern.data.columns import FieldValues, Notation
from tern.data.json_text import JsonFile, objects_under, read_json_file, read_json_object
from tern.data.layout.containers import Container, Detected
from tern.data.layout.overrides import Overrides
from tern.data.layout.records import (
    Record,
    Skipped,
    checked_caption,
    checked_file,
    checked_id,
    checked_negatives,
    checked_split,
    checked_text,
    pixel_size,
)
from tern.data.layout.roles import NO_ROLES
from tern.errors import TernError, abridge
from tern.io.npy import read_array
from tern.io.photo_files import is_photo_name

_SPLITS_BY_FILE = {"captions_train2014.json": ("train",), "captions_val2014.json": ("restval", "dev", "test")}
ID_ARRAYS = {split: f"coco_{split}_ids.npy" for splits in _SPLITS_BY_FILE.values() for split in splits}


@dataclass(frozen=True)
class CocoKeys:
    """The keys of COCO's image and annotation objects that the user may override."""

    id: str | None = None  # of an image, in place of `id`
    split: str = "split"  # of an image
    caption: str = "caption"  # of an annotation
    negative: str | None = None  # of an annotation

    @cached_property
    def used_in_annotation(self) -> set[str]:
        """The keys that have a role, and so are not among the other fields."""
        return {"image_id", "caption", "id", self.caption, self.negative or ""}


@dataclass(frozen=True)
class CocoJson(Container):
    """One file in COCO's format."""

    path: Path
    encoding: str
    split: str | None  # the default for images that name no split
    keys: CocoKeys
    has_captions: bool  # False for a file of boxes, whose images a catalogue still takes

    name = "COCO's JSON"
    roles = NO_ROLES

    @property
    def paths(self) -> list[Path]:
        return [self.path]

    def records(self) -> Iterator[Record | Skipped]:
        return self.records_in(read_json_file(self.path, self.encoding))

    def records_in(self, parsed: JsonFile) -> Iterator[Record | Skipped]:
        """Yield the records. This empties the annotations of `parsed`, which take most of the memory."""
        folder = _photo_folder(self.path)
        for document in parsed.values:
            ids = {}
            for where, image in objects_under(str(self.path), document, "images"):
                record = _image_record(where, image, self.keys, folder, self.split)
                ids[str(image.get("id"))] = record.image_id
                yield record
            for where, annotation in objects_under(str(self.path), document, "annotations"):
                if self.has_captions:
                    image_id = annotation.get("image_id")
                    image_id = ids.get(str(image_id)) if self.keys.id else image_id
                    yield _caption_record(where, annotation, image_id, self.keys, self.split)
                else:
                    yield Skipped("annotations that are not captions", where)
                annotation.clear()


@dataclass(frozen=True)
class CocoIdArrays(Container):
    """A folder with COCO's captions of 2014, and for each of Karpathy's splits an array of annotation ids."""

    folder: Path
    splits: tuple[str, ...]  # those that have an array

    name = "COCO's captions, as id arrays split them"
    roles = NO_ROLES

    @property
    def paths(self) -> list[Path]:
        return [self.folder]

    def records(self) -> Iterator[Record | Skipped]:
        for name, splits in _SPLITS_BY_FILE.items():
            if present := [split for split in splits if split in self.splits]:
                yield from self._listed_records(self.folder / name, present)

    def _listed_records(self, file: Path, splits: list[str]) -> Iterator[Record]:
        if not file.exists():
            raise TernError(f"{file} is missing, but the id arrays refer to it. Copy it from COCO's annotations.")
        document = read_json_object(file)
        keys = CocoKeys()
        images = {str(image.get("id")): image for _, image in objects_under(str(file), document, "images")}
        captions = {}
        for where, annotation in objects_under(str(file), document, "annotations"):
            captions[str(annotation.get("id"))] = _caption_record(where, annotation, annotation.get("image_id"), keys)
            annotation.clear()
        for split in splits:
            array = self.folder / ID_ARRAYS[split]
            annotation_ids = _load_ids(array)
            if unknown := [name for name in annotation_ids if name not in captions]:
                raise TernError(
                    f"{array} lists annotations that {file.name} lacks: {abridge(unknown)}. "
                    "It must hold annotation ids of COCO 2014, not image ids."
                )
            listed = set()
            for name in annotation_ids:
                caption = captions[name]
                if caption.image_id in images and caption.image_id not in listed:
                    listed.add(caption.image_id)
                    image = images[caption.image_id]
                    yield _image_record(f"{array}, annotation {name}", image, keys, _photo_folder(file), split)
                yield caption


def _photo_folder(file: Path) -> str:
    """COCO keeps the photos of captions_val2017.json in val2017/."""
    official = re.fullmatch(r"captions_([a-z]+\d{4})\.json", file.name)
    return f"{official[1]}/" if official else ""


def _image_record(where: str, image: dict[str, Any], keys: CocoKeys, folder: str, split: str | None) -> Record:
    file = image.get("file_name")
    if isinstance(file, str) and "/" not in file:
        file = folder + file
    return Record(
        where,
        image_id_of(where, image, keys.id, "id"),
        file=checked_file(where, file),
        split=checked_split(where, image.get(keys.split) or split),
        size=pixel_size(image.get("width"), image.get("height")),
        fields=fields_besides(where, image, {"id", "file_name", "split"} - {keys.id}),
    )


def _caption_record(
    where: str, annotation: dict[str, Any], image_id: object, keys: CocoKeys, split: str | None = None
) -> Record:
    negatives: tuple[str, ...] = ()
    if keys.negative:
        wrong = annotation.get(keys.negative)
        negatives = checked_negatives(where, wrong if isinstance(wrong, list) else [wrong])
    return Record(
        where,
        checked_text(where, "image id", image_id),
        split=split,
        captions=(checked_caption(where, annotation.get(keys.caption)),),
        caption_ids=(checked_text(where, "caption id", annotation.get("id")),),
        negatives=negatives,
        fields=fields_besides(where, annotation, keys.used_in_annotation),
        lists_image=False,
    )


def image_id_of(where: str, image: dict[str, Any], chosen_key: str | None, usual_key: str) -> str:
    """The id in an image's object, under the key that the user chose or else the usual one."""
    if chosen_key and chosen_key not in image:
        fields = abridge(list(image), 40)
        raise TernError(f"{where} has no {chosen_key!r}. Its fields are {fields}. Choose with `id_field`.")
    return checked_id(where, image.get(chosen_key or usual_key))


def fields_besides(where: str, item: dict[str, Any], used: set[str]) -> FieldValues | None:
    """A copy of an object's other fields, so that the rest of a large document can be freed."""
    if item.keys() <= used:
        return None
    return FieldValues(where, {name: value for name, value in item.items() if name not in used}, Notation.TYPED)


def _load_ids(array: Path) -> list[str]:
    try:
        with array.open("rb") as stream:
            ids = read_array(stream)
    except ValueError as error:
        raise TernError(f"{array} is not a plain NumPy array ({error}). Fetch it again.") from None
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise TernError(f"{array} holds {ids.dtype} of shape {ids.shape}. It should be a list of integers.")
    return [str(number) for number in ids.tolist()]


# Detection


def is_coco(document: Any) -> bool:
    """Whether the document is in COCO's format. If `images` holds photos' names, it is parallel lists instead."""
    images = document.get("images") if isinstance(document, dict) else None
    return isinstance(images, list) and "annotations" in document and not any(map(is_photo_name, images[:1]))


def detect_coco(parsed: JsonFile, split: str | None, overrides: Overrides) -> Detected:
    file = parsed.path
    keys = CocoKeys(
        id=overrides.id_field,
        split=overrides.split_field or "split",
        caption=overrides.caption_field or "caption",
        negative=overrides.negative_field,
    )

    def annotations() -> Iterator[dict[str, Any]]:
        return (item for document in parsed.values for _, item in objects_under(str(file), document, "annotations"))

    first = next(annotations(), None)
    has_captions = any(keys.caption in annotation for annotation in annotations())
    if first is not None and not has_captions and (overrides.caption_field or not overrides.is_catalogue):
        raise TernError(
            f"{file} has annotations but no {keys.caption}s, only {abridge(list(first), 20)}. "
            "Use COCO's captions_*.json instead, or choose with `caption_field`."
        )
    if keys.negative and not any(keys.negative in annotation for annotation in annotations()):
        raise TernError(f"{file}: no annotation has {keys.negative!r}. Choose with `negative_field`.")
    container = CocoJson(file, parsed.encoding, split, keys, has_captions)
    return Detected(container, list(container.records_in(parsed)))


def detect_id_arrays(folder: Path) -> Detected:
    container = CocoIdArrays(folder, tuple(split for split, name in ID_ARRAYS.items() if (folder / name).exists()))
    return Detected(container, list(container.records()))
