"""The one step from records, whichever container gave them, to images and captions."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tern.data.captions.builder import CollectionBuilder
from tern.data.captions.fields import Field, FieldNames, Fields, PackedPhoto, Values, choose_fields, text_inside
from tern.errors import TernError, abridge
from tern.io.packed import open_bytes
from tern.io.photo_files import is_photo_name


class Part(NamedTuple):
    """The split and photo folder that a caption file's name or location implies for its records."""

    split: str | None = None
    folder: str = ""  # "train/" for train/metadata.jsonl, whose names start from there


class Record(NamedTuple):
    where: str  # its file and line, for messages
    values: Values
    part: Part = Part()


class _Pair(NamedTuple):
    record: Record
    image_id: Any
    file: Any
    captions: Any
    split: Any


def add_records(
    origin: str, records: Iterable[Record], builder: CollectionBuilder, chosen: FieldNames | None = None
) -> None:
    """`origin` names the file or files that hold the records. `chosen` takes the place of the builder's."""
    if not (records := list(records)):
        return
    rows = [record.values for record in records]
    fields = choose_fields(origin, rows, chosen or builder.chosen, builder.photos.are_on_disk)
    builder.note("fields", str(fields))
    pairs = (pair for record in records for pair in _pairs(record, fields))
    for record, image_id, file, found, split in _with_packed_photos_named(list(pairs), builder.photos.home):
        where, values, part = record
        if file is None and is_photo_name(image_id):
            file = image_id
        image_id = file if fields.image_id is None and image_id is None else image_id
        if isinstance(file, str) and file.strip():
            placed = part.folder + file.strip()
            image_id, file = placed if image_id == file else image_id, placed
        if image_id:
            width, height = (_get(side, values) for side in fields.size)
            image_id = builder.add_image(where, image_id, split=split or part.split, file=file, size=(width, height))
        captions = list(_texts(where, found))
        if len(fields.captions) > 1:  # in a wide table, images with fewer captions leave cells empty
            captions = [caption for caption in captions if caption]
        caption_id = _get(fields.caption_id, values) if len(captions) == 1 else None
        for caption in captions:
            builder.add_caption(where, image_id, caption, None if isinstance(caption_id, list) else caption_id)


def _get(field: Field | None, values: Values) -> Any:
    return field.get(values) if field else None


def _pairs(record: Record, fields: Fields) -> Iterator[_Pair]:
    """One for each image. Where a record lists several, its other lists run parallel, and single values are shared."""
    image_id, file, split = (_get(field, record.values) for field in (fields.image_id, fields.file, fields.split))
    captions = [field.get(record.values) for field in fields.captions]
    listed = next((own for own in (file, image_id) if isinstance(own, list)), None)
    if listed is None:
        yield _Pair(record, image_id, file, captions, split)
        return

    def at(place: int, value: Any) -> Any:
        if isinstance(value, list) and len(value) != len(listed):
            raise TernError(
                f"{record.where} lists {len(listed):,} images beside {len(value):,} captions or splits. "
                "Give each image one entry, which may be a list."
            )
        return value[place] if isinstance(value, list) else value

    for place in range(len(listed)):
        own = captions if len(listed) == 1 else [at(place, value) for value in captions]
        yield _Pair(record, at(place, image_id), at(place, file), own, at(place, split))


def _texts(where: str, value: Any, depth: int = 4) -> Iterator[Any]:
    """The captions in a value, which may be a list, or an object with the text inside."""
    if isinstance(value, list) and depth:
        for item in value:
            yield from _texts(where, item, depth - 1)
    elif isinstance(value, dict) and value and depth:
        if (inner := text_inside(value)) is value:
            raise TernError(
                f"{where}: the caption is an object with {abridge(list(value)):.200}. "
                "Give the path to its text with --caption-field, such as caption.en."
            )
        yield from _texts(where, inner, depth - 1)
    else:
        yield value or None


def _with_packed_photos_named(pairs: Sequence[_Pair], home: Path) -> Iterator[_Pair]:
    """Give each packed photo an id and a file.

    A photo may be packed again for each caption, and two shards may each have their own 0.jpg. So where a name is
    repeated or missing, the bytes decide. Without names, only neighbours are taken for the same photo.
    """

    def name_of(pair: _Pair) -> Any:
        return pair.image_id or pair.file.name

    uses = Counter(str(name_of(pair)) for pair in pairs if isinstance(pair.file, PackedPhoto))
    known: dict[tuple[Any, ...], tuple[str, str]] = {}
    taken, run, previous = set[str](), 0, b""
    for pair in pairs:
        if not isinstance(pair.file, PackedPhoto):
            yield pair
            continue
        name, file = name_of(pair), pair.file.file
        if name is None or uses[str(name)] > 1:
            with open_bytes(home / file) as stream:
                digest = hashlib.sha256(stream.read()).digest()
            run, previous = run + (digest != previous), digest
            key = (str(name), digest) if name else (run, pair.split or pair.record.part.split)
            name, file = known.setdefault(key, (file if name is None or str(name) in taken else name, file))
            taken.add(str(name))
        yield pair._replace(image_id=name, file=file)
