"""Captions in JSON: Karpathy's layout, COCO's, and plain records in a list or one per line."""

import re
from pathlib import Path
from typing import Any

from tern.data.captions.builder import CollectionBuilder
from tern.data.captions.json_text import json_values, objects_under
from tern.data.captions.records import FIELD_ADVICE, Part, add_record, find_columns
from tern.errors import TernError, abridge


def read_json(file: Path, part: Part, builder: CollectionBuilder) -> None:
    for line, value in json_values(file):
        if isinstance(value, list):
            for number, record in enumerate(value, start=1):
                _read_record(f"{file}, record {number}", record, part, builder)
        elif isinstance(value, dict) and "images" in value and "annotations" in value:
            _read_coco(file, value, part.split, builder)
        elif isinstance(value, dict) and "images" in value:
            _read_karpathy(file, value, builder)
        else:
            _read_record(f"{file}, line {line}", value, part, builder)


def _read_record(where: str, record: object, part: Part, builder: CollectionBuilder) -> None:
    if not isinstance(record, dict):
        raise TernError(f'{where}: expected an object such as {{"image": "a.jpg", "caption": "A dog."}}.')
    columns = find_columns(where, list(record))
    if columns is None:
        raise TernError(f"{where}: found only the fields {abridge(list(record)):.200}. {FIELD_ADVICE}")
    add_record(where, list(record.values()), columns, part, builder)


def _read_karpathy(file: Path, document: dict[str, Any], builder: CollectionBuilder) -> None:
    """Karpathy's dataset_*.json: images with their split and sentences."""
    for where, image in objects_under(str(file), document, "images"):
        name, folder = image.get("filename"), image.get("filepath")
        # The published features go by COCO's id, and for Flickr by `imgid`.
        image_id = builder.add_image(
            where,
            image.get("cocoid") or image.get("imgid") or name,
            split=image.get("split"),
            file=f"{folder}/{name}" if folder and name else name,
            size=(image.get("width"), image.get("height")),
        )
        for place, sentence in objects_under(where, image, "sentences"):
            if "raw" not in sentence:
                raise TernError(f'{place} has no "raw" text. Add it, or use Karpathy\'s original file.')
            builder.add_caption(place, image_id, sentence["raw"], sentence.get("sentid"))


def _read_coco(file: Path, document: dict[str, Any], split: str | None, builder: CollectionBuilder) -> None:
    """COCO's JSON: a list of images, and a list of annotations that name them."""
    annotations = document["annotations"]
    if annotations and not any("caption" in item for _, item in objects_under(str(file), document, "annotations")):
        raise TernError(f"{file} has annotations but no captions. Use COCO's captions_*.json instead.")
    for where, image in objects_under(str(file), document, "images"):
        add_coco_image(file, where, image, split, builder)
    for where, annotation in objects_under(str(file), document, "annotations"):
        add_coco_caption(where, annotation, builder)


def add_coco_image(
    file: Path, where: str, image: dict[str, Any], split: str | None, builder: CollectionBuilder
) -> None:
    name = image.get("file_name")
    # COCO keeps the photos of captions_val2017.json in val2017/.
    official = re.fullmatch(r"captions_([a-z]+\d{4})\.json", file.name)
    if official and isinstance(name, str) and "/" not in name:
        name = f"{official[1]}/{name}"
    size = image.get("width"), image.get("height")
    builder.add_image(where, image.get("id"), split=image.get("split") or split, file=name, size=size)


def add_coco_caption(where: str, annotation: dict[str, Any], builder: CollectionBuilder) -> None:
    builder.add_caption(where, annotation.get("image_id"), annotation.get("caption"), annotation.get("id"))
