"""The one step from records, whichever container gave them, to images and captions."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tern.data.captions.builder import CollectionBuilder
from tern.data.captions.fields import Field, FieldNames, Fields, PackedPhoto, Values, choose_fields, text_inside
from tern.data.columns import Notation, Row
from tern.errors import TernError, abridge
from tern.io.packed import open_bytes
from tern.io.photo_files import is_photo_name


class Part(NamedTuple):
    """What a caption file's name, location or kind implies for its records."""

    split: str | None = None
    folder: str = ""  # "train/" for train/metadata.jsonl, whose names start from there
    notation: Notation = Notation.JSON


class Record(NamedTuple):
    where: str  # its file and line, for messages
    values: Values
    part: Part = Part()
    extra: Values | None = None  # more fields to keep, in which no role is looked for
    by_column: bool = False  # it is a whole file, whose lists all run parallel


class _Pair(NamedTuple):
    record: Record
    image_id: Any
    file: Any
    captions: Any
    negatives: Any
    split: Any
    place: int = 0  # among the record's images
    among: int = 1


def add_records(
    origin: str, records: Iterable[Record], builder: CollectionBuilder, chosen: FieldNames | None = None
) -> None:
    """`origin` names the file or files that hold the records. `chosen` takes the place of the builder's."""
    if not (records := list(records)):
        return
    rows = [record.values for record in records]
    chosen = chosen or builder.chosen
    fields = choose_fields(origin, rows, chosen, builder.photos.are_on_disk)
    builder.note("fields", str(replace(fields, image_id=fields.file, file=None) if chosen.by_id else fields))
    builder.image_field = fields.file.label if fields.file else None
    pairs = [pair for record in records for pair in _pairs(record, fields, chosen.catalogue)]
    for pair in _with_packed_photos_named(pairs, builder.photos.home, keep_ids=bool(chosen.id)):
        (where, values, part, extra, _), image_id, file, found, wrong, split, *_ = pair
        has_other_fields = chosen.catalogue or extra or not values.keys() <= fields.used
        row = _row(pair, fields) if has_other_fields else None
        if file is None and is_photo_name(image_id):
            file = image_id
        image_id = file if fields.image_id is None and image_id is None else image_id
        if isinstance(file, str) and file.strip():
            placed = part.folder + file.strip()
            image_id, file = placed if image_id == file else image_id, placed
        if image_id:
            width, height = (_get(side, values) for side in fields.size)
            image_id = builder.add_image(
                where, image_id, split=split or part.split, file=file, size=(width, height), row=row
            )
        elif chosen.catalogue:
            builder.skip("rows without an id" if fields.image_id else "rows that name no photo", where)
            continue
        captions = list(_texts(where, found))
        if len(fields.captions) > 1:  # in a wide table, images with fewer captions leave cells empty
            captions = [caption for caption in captions if caption]
        caption_id = _get(fields.caption_id, values) if len(captions) == 1 else None
        for caption in captions:
            builder.add_caption(where, image_id, caption, None if isinstance(caption_id, list) else caption_id, row)
        for negative in _texts(where, wrong):
            builder.add_negative(where, image_id, negative)


def _get(field: Field | None, values: Values) -> Any:
    return field.get(values) if field else None


def _row(pair: _Pair, fields: Fields) -> Row:
    """All the images of a record share its fields, but for a list of their ids."""
    record, own_id = pair.record, fields.image_id and fields.image_id.label
    values = (record.extra or {}) | record.values
    for name, value in values.items():
        if isinstance(value, list) and len(value) == pair.among and (record.by_column or name == own_id):
            values[name] = value[pair.place]
    packed = [name for name, value in values.items() if isinstance(_first(value), PackedPhoto)]
    return Row(record.where, values, record.part.notation, fields.used.union(packed) if packed else fields.used)


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, list) and value else value


def _photos_in(cell: Any) -> Any:
    """A shop lists photos in one cell, as "a.jpg, b.jpg". A row without any is still a row."""
    if isinstance(cell, str) and len(names := re.split(r"\s*[,;|\n]\s*", cell.strip(",;| "))) > 1:
        return names if all(map(is_photo_name, names)) else cell
    return cell or None


def _pairs(record: Record, fields: Fields, is_catalogue: bool) -> Iterator[_Pair]:
    """One for each image. Where a record lists several, its other lists run parallel, and single values are shared."""
    image_id, file, split = (_get(field, record.values) for field in (fields.image_id, fields.file, fields.split))
    captions = [field.get(record.values) for field in fields.captions]
    negatives = [field.get(record.values) for field in fields.negatives]
    file = _photos_in(file) if is_catalogue else file
    listed = next((own for own in (file, image_id) if isinstance(own, list)), None)
    if listed is None:
        yield _Pair(record, image_id, file, captions, negatives, split)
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
        wrong = negatives if len(listed) == 1 else [at(place, value) for value in negatives]
        yield _Pair(record, at(place, image_id), at(place, file), own, wrong, at(place, split), place, len(listed))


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


def _with_packed_photos_named(pairs: Sequence[_Pair], home: Path, *, keep_ids: bool) -> Iterator[_Pair]:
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
        if keep_ids and not pair.image_id:
            name = None
        elif name is None or uses[str(name)] > 1:
            with open_bytes(home / file) as stream:
                digest = hashlib.sha256(stream.read()).digest()
            run, previous = run + (digest != previous), digest
            key = (str(name), digest) if name else (run, pair.split or pair.record.part.split)
            is_taken = str(name) in taken and not keep_ids  # an id that the user chose is refused instead
            name, file = known.setdefault(key, (file if name is None or is_taken else name, file))
            taken.add(str(name))
        yield pair._replace(image_id=name, file=file)
