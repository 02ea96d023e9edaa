"""COCO's JSON: a list of images, and a list of annotations that name them."""

import re
from pathlib import Path
from typing import Any

from tern.data.captions.builder import CollectionBuilder
from tern.data.captions.json_text import objects_under
from tern.errors import TernError


def read_coco(file: Path, document: dict[str, Any], split: str | None, builder: CollectionBuilder) -> None:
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
