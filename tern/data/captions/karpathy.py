"""Karpathy's dataset_*.json: images with their split and sentences."""

from pathlib import Path
from typing import Any

from tern.data.captions.builder import CollectionBuilder
from tern.data.captions.json_text import objects_under
from tern.errors import TernError


def read_karpathy(file: Path, document: dict[str, Any], builder: CollectionBuilder) -> None:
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
