"""A source as an index takes it: all its images, with or without captions, and its other columns as typed fields."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from tern.data.captions import FieldNames, survey
from tern.data.collection import Collection
from tern.data.columns import Notation, Row, typed_fields
from tern.io.packed import holder
from tern.io.photo_header import read_header

PHOTO_KINDS = {"folder": "text", "size": "number", "width": "number", "height": "number", "taken": "date"}


@dataclass(frozen=True)
class Catalogue:
    collection: Collection
    fields: dict[str, dict[str, Any]]  # by image id: str, int, float, bool or a list of one; dates as ISO text
    kinds: dict[str, str]  # by field: text, number, date or boolean


def read_catalogue(
    source: Path,
    photo_folder: Path | None,
    *,
    id_field: str | None = None,
    image_field: str | None = None,
    caption_field: str | None = None,
    kinds: Mapping[str, str] = {},
) -> Catalogue:
    """Read any source that `survey` does, and warn of what is left out. The photos need not be there.

    `kinds` are those of an earlier reading, which are kept; a value that does not fit is refused.
    """
    chosen = FieldNames(image=image_field, caption=caption_field, id=id_field, catalogue=True)
    reading = survey(source, photo_folder, chosen)
    collection = reading.after_warnings()
    rows = {image.id: list(reading.rows.get(image.id, ())) for image in collection.images}
    for image in collection.images:
        if image.split:
            rows[image.id].append(Row(str(source), {"split": image.split}, Notation.CELLS))
    return Catalogue(collection, *typed_fields(rows, kinds))


def photo_fields(path: Path, file: str) -> dict[str, Any]:
    """What the photo at `path`, known as `file`, says of itself without being decoded; see PHOTO_KINDS.

    What cannot be read is left out. The folder of a packed photo is its shard.
    """
    folder = PurePosixPath(file).parent
    return {"folder": str(folder if holder(path) == path else folder.parent)} | read_header(path)
