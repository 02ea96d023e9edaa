"""Which fields hold the photo, the captions and the split (`Roles`), and how they turn rows into records."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jmespath

from tern.data.columns import FieldValues, Notation
from tern.data.layout.field_names import CAPTION_NAMES, singular_name
from tern.data.layout.photo_lists import photos_in_cell
from tern.data.layout.product_rows import ProductRows
from tern.data.layout.records import (
    DAMAGED,
    BadCaption,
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
from tern.data.layout.splits import is_split
from tern.errors import TernError, abridge
from tern.io.photo_files import is_photo_name

Values = dict[str, Any]  # one row's values by field name; numbers are given as text

_MAX_CAPTION_DEPTH = 4  # limits how deeply a caption may be nested in lists and objects


class Subset(NamedTuple):
    """The part of a data set that a file holds, as its name or its folder says."""

    split: str | None = None
    folder: str = ""  # "train/" for train/metadata.jsonl, whose photos' paths are relative to that folder


class PackedPhoto(NamedTuple):
    """The value of a field that holds a photo's bytes."""

    file: str  # its path into the shard
    name: str | None = None  # what it was called before it was packed


class RawRecord(NamedTuple):
    """A table's row or a JSON object, before its fields have roles."""

    where: str  # its file and line, for messages
    values: Values
    notation: Notation = Notation.TYPED
    subset: Subset = Subset()
    extra: Values | None = None  # more fields to keep, which role detection ignores
    by_column: bool = False  # the record is a whole file of parallel lists, each with one entry per image


@dataclass(frozen=True)
class Selector:
    """Picks from a row the first of `names` that it has, since concatenated files may spell a field differently."""

    names: tuple[str, ...]

    @property
    def label(self) -> str:
        return self.names[0]

    def get(self, values: Values) -> Any:
        for name in self.names:
            if name in values:
                return values[name]
        return None


class PathSelector(Selector):
    """A selector whose only name is a JMESPath."""

    def get(self, values: Values) -> Any:
        return jmespath.search(self.label, values)


class ListSelector(Selector):
    """Picks the photos of all its `names` as one list, as for image_1 and image_2. A repeated photo counts once."""

    def get(self, values: Values) -> Any:
        photos = photos_in_cell([values[name] for name in self.names if values.get(name)])
        return [photo for place, photo in enumerate(photos) if photo not in photos[:place]]


@dataclass(frozen=True, kw_only=True)
class Roles:
    """Where in a row each part of a Record is found."""

    image_id: Selector | None = None
    photo: Selector | None = None
    captions: tuple[Selector, ...] = ()
    negatives: tuple[Selector, ...] = ()
    caption_id: Selector | None = None
    split: Selector | None = None
    width: Selector | None = None
    height: Selector | None = None
    used: frozenset[str] = frozenset()  # the names that have a role, and so are not among the other fields
    likely_split: str | None = None  # a field whose values look like splits; it is only suggested to the user
    requires_id: bool = False  # the user chose the id field, so an empty id never falls back on a packed photo's name
    product_rows: ProductRows | None = None

    def describe(self, *, names_ids: bool = False) -> str:
        """Describe the roles for the user. With `names_ids`, the photo's field holds a catalogue's ids."""
        photos = [self.photo]
        if isinstance(self.photo, ListSelector):
            photos = [Selector((name,)) for name in self.photo.names]
        by_role: dict[str, Iterable[Selector | None]] = {
            "id": [self.photo if names_ids else self.image_id],
            "photo": [] if names_ids else photos,
            "caption": self.captions,
            "negatives": self.negatives,
            "split": [self.split],
        }
        phrases = []
        for role, selectors in by_role.items():
            if labels := [selector.label for selector in selectors if selector]:
                phrases.append(f"{role} from {abridge(labels)}")
        if self.product_rows:
            phrases.append(self.product_rows.describe())
        if self.likely_split:
            phrases.append(f"`split_field={self.likely_split!r}` would give splits")
        return "; ".join(phrases)


NO_ROLES = Roles()


class _ImageValues(NamedTuple):
    """What a row holds for one of its images, unchecked."""

    image_id: Any
    photo: Any
    split: Any
    captions: list[Any]  # a value for each caption field
    negatives: list[Any]


def apply_roles(rows: Iterable[RawRecord | Skipped], roles: Roles) -> Iterator[Record | Skipped]:
    """A Record for each image of each row."""
    joined: set[int] = set()  # the `id` of each row whose values other rows have taken
    if roles.product_rows:
        rows = list(rows)  # a sorted table may have a product's rows in any order
        joined.update(map(id, roles.product_rows.join([row.values for row in rows if isinstance(row, RawRecord)])))
    for row in rows:
        if isinstance(row, Skipped):
            yield row
            continue
        whole = _ImageValues(
            _select(roles.image_id, row.values),
            photos_in_cell(_select(roles.photo, row.values)) or None,  # a row with an empty list is not to be lost
            _select(roles.split, row.values),
            [selector.get(row.values) for selector in roles.captions],
            [selector.get(row.values) for selector in roles.negatives],
        )
        if id(row.values) in joined and not whole.photo:
            continue
        images = _each_image(row.where, whole)
        for place, image in enumerate(images):
            try:
                yield _record(row, image, roles, _other_fields(row, roles, place, len(images)))
            except BadCaption as error:
                if not isinstance(image.photo, PackedPhoto):
                    raise
                yield Skipped(DAMAGED, str(error))


def _select(selector: Selector | None, values: Values) -> Any:
    return selector.get(values) if selector else None


def _each_image(where: str, row: _ImageValues) -> list[_ImageValues]:
    """Split a row that lists several images. Its other lists have one entry per image; single values apply to all."""
    listed = row.photo if isinstance(row.photo, list) else row.image_id
    if not isinstance(listed, list):
        return [row]

    def at(place: int, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        if len(value) != len(listed):
            raise TernError(
                f"{where} lists {len(listed):,} images beside {len(value):,} captions or splits. "
                "Give each image one entry, which may be a list."
            )
        return value[place]

    # Splits that do not run parallel to the photos are the row's tags.
    has_tags = isinstance(row.split, list) and not all(not tag or is_split(str(tag)) for tag in row.split)
    has_one_split = has_tags or (isinstance(row.split, list) and len(row.split) < 2)

    def texts_at(place: int, fields: list[Any]) -> list[Any]:
        return fields if len(listed) == 1 else [at(place, value) for value in fields]

    return [
        _ImageValues(
            at(place, row.image_id),
            at(place, row.photo),
            row.split if has_one_split else at(place, row.split),
            texts_at(place, row.captions),
            texts_at(place, row.negatives),
        )
        for place in range(len(listed))
    ]


def _other_fields(row: RawRecord, roles: Roles, place: int, image_count: int) -> FieldValues:
    """The fields of the row's image at index `place`. Images share them, except for lists with one entry per image."""
    values = row.extra | row.values if row.extra else row.values
    parallel: Iterable[str] = ()
    if row.by_column:
        parallel = list(values)
    elif roles.image_id:
        parallel = [roles.image_id.label]
    for name in parallel:
        if isinstance(values.get(name), list) and len(values[name]) == image_count:
            values = values | {name: values[name][place]}
    return FieldValues(row.where, values, row.notation, roles.used)


def _record(row: RawRecord, image: _ImageValues, roles: Roles, fields: FieldValues) -> Record:
    where = row.where
    captions = [checked_caption(where, text) for text in _texts_in(where, image.captions)]
    if len(roles.captions) > 1:  # in a wide table, images with fewer captions leave cells empty
        captions = [caption for caption in captions if caption]
    image_id, file = _id_and_file(image, roles, row.subset.folder)
    if not image_id:
        return Record(where, "", captions=tuple(captions))
    caption_id = _select(roles.caption_id, row.values) if len(captions) == 1 and captions[0] else None
    has_caption_id = caption_id is not None and not isinstance(caption_id, list)
    return Record(
        where,
        checked_id(where, image_id),
        file=checked_file(where, file),
        split=checked_split(where, image.split) if image.split else row.subset.split,
        size=pixel_size(roles.width.get(row.values), _select(roles.height, row.values)) if roles.width else None,
        captions=tuple(captions),
        caption_ids=(checked_text(where, "caption id", caption_id),) if has_caption_id else (),
        negatives=checked_negatives(where, _texts_in(where, image.negatives)) if image.negatives else (),
        fields=fields,
        is_packed=isinstance(image.photo, PackedPhoto),
    )


def _id_and_file(image: _ImageValues, roles: Roles, folder: str) -> tuple[Any, Any]:
    """Without a field for the id, the photo's name is the id. An id that is a photo's name is also the photo."""
    image_id, file = image.image_id, image.photo
    if isinstance(file, PackedPhoto):
        if not image_id and not roles.requires_id:
            image_id = file.name or file.file
        return image_id, file.file
    if file is None and is_photo_name(image_id):
        file = image_id
    if roles.image_id is None:
        image_id = file
    if folder and isinstance(file, str) and file.strip():
        path = folder + file.strip()
        return (path if image_id == file else image_id), path
    return image_id, file


def _texts_in(where: str, values: list[Any], depth: int = _MAX_CAPTION_DEPTH) -> list[Any]:
    """The captions in these values, each of which may be a list, or an object with the text inside."""
    texts = []
    for value in values:
        if isinstance(value, list) and depth > 1:
            texts += _texts_in(where, value, depth - 1)
        elif isinstance(value, dict) and value and depth > 1:
            texts += _texts_in(where, [_text_inside(where, value)], depth - 1)
        else:
            texts.append(value or None)
    return texts


def _text_inside(where: str, caption: Values) -> Any:
    for wanted in CAPTION_NAMES:
        for name in caption:
            if singular_name(name) == wanted:
                return caption[name]
    raise TernError(
        f"{where}: the caption is an object with {abridge(list(caption)):.200}. "
        "Give the path to its text with `caption_field`, such as caption.en."
    )
