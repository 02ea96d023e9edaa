"""Which of a source's fields hold the image, the captions and the split: as the user says, or by their names."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jmespath
from jmespath.exceptions import JMESPathError

from tern.data.captions.splits import is_split
from tern.data.columns import plain_name
from tern.errors import TernError, abridge
from tern.io.photo_files import is_photo_name

Values = dict[str, Any]  # of one record, by field. Numbers come as text

# Names are compared in lower case without spaces or punctuation. The first that is present is taken.
_FILE = (
    *("filename", "imagefilename", "imagefile", "imagepath", "imgpath", "filepath", "path", "file"),
    *("imagename", "imgname", "image", "img", "photo", "picture", "images", "imagepaths", "filenames", "photos"),
)
_IMAGE_ID = ("imageid", "cocoid", "imgid", "photoid")
_CAPTION = ("caption", "text", "sentence", "comment", "description", "raw")
_SURELY_CAPTION = ("caption", "sentence")  # to a shop, the other names are plain fields
_OF_LAST_RESORT = ("title", "txt", "alttext", "query", "searchterm", "searchquery")
_PRODUCT_ID = ("sku", "productid", "itemid", "product", "item")
_NOT_THE_PHOTO = re.compile(r"thumb|mask|preview|icon|avatar|logo", re.IGNORECASE)
_SAMPLE = 50


@dataclass(frozen=True)
class FieldNames:
    """What the user chose. Each is a field's literal name, or a JMESPath into a record."""

    image: str | None = None
    caption: str | None = None
    split: str | None = None
    id: str | None = None
    catalogue: bool = False  # it is read for its images, which need no captions
    negative: str | None = None
    group: str | None = None  # this and the weight are among the other fields, and so take no JMESPath
    weight: str | None = None
    by_id: bool = False  # the images are named by the ids of a catalogue

    def __bool__(self) -> bool:
        """Whether it changes how records are read."""
        return any((self.image, self.caption, self.split, self.negative))


BY_NAME = FieldNames()  # nothing is chosen


class PackedPhoto(NamedTuple):
    """The value of a field that holds a photo's bytes."""

    file: str  # its path into the container
    name: str | None = None  # what it was called before it was packed


class Field(NamedTuple):
    label: str
    get: Callable[[Values], Any]
    others: tuple[str, ...] = ()  # the names that it reads besides its label


@dataclass(frozen=True, kw_only=True)
class Fields:
    image_id: Field | None
    file: Field | None
    captions: list[Field]
    negatives: list[Field]
    caption_id: Field | None
    split: Field | None
    unused_split: str | None  # a field that looks like one
    size: tuple[Field | None, Field | None]
    used: frozenset[str]  # the names that have a role, and so are not kept as fields

    def __str__(self) -> str:
        roles: list[list[Any]] = [[self.image_id], [self.file], self.captions, self.negatives, [self.split]]
        named = zip(("id", "photo", "caption", "negatives", "split"), roles, strict=True)
        labels = {role: [field.label for field in fields if field] for role, fields in named}
        hint = f"; --split-field {self.unused_split!r} would give splits" if self.unused_split else ""
        return "; ".join(f"{role} from {abridge(own)}" for role, own in labels.items() if own) + hint


def id_names(names: Sequence[str]) -> list[str]:
    """Those of a catalogue's fields that are named like an id."""
    return [name for name in names if plain_name(name) in (*_PRODUCT_ID, *_IMAGE_ID, "id")]


def is_url(value: object) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"(https?|s3|gs)://\S+", value.strip()))


def names_a_photo(value: object) -> bool:
    return isinstance(value, PackedPhoto) or is_photo_name(value) or is_url(value)


def has_caption(names: Sequence[str], chosen: FieldNames, *, or_title: bool = True) -> bool:
    """Whether a record with these fields has the chosen caption field, or else one that is named like a caption."""
    wanted = [*_CAPTION, *(_OF_LAST_RESORT if or_title else ())]
    if chosen.caption:
        wanted = [_kind(chosen.caption), _kind(re.split(r"[.\[]", chosen.caption)[0])]
    return any(_kind(name) in wanted for name in names)


def has_image(names: Sequence[str], chosen: FieldNames) -> bool:
    wanted = [plain_name(chosen.image)] if chosen.image else [*_FILE, *_IMAGE_ID, "id"]
    if chosen.by_id and not chosen.image:
        wanted += _PRODUCT_ID
    return any(plain_name(name) in wanted for name in names)


def text_inside(caption: Values) -> Any:
    """What an object that stands for a caption says; the object itself if no field of it is named like a caption."""
    return next((caption[name] for kind in _CAPTION for name in caption if _kind(name) == kind), caption)


def choose_fields(
    origin: str, records: Sequence[Values], chosen: FieldNames, are_on_disk: Callable[[list[str]], bool]
) -> Fields:
    """The fields that matter in the `records` of one source. `are_on_disk` says whether names lead to photos."""
    table = _Table(origin, records, chosen.catalogue)
    negatives = table.given("negative", chosen.negative)
    captions = table.given("caption", chosen.caption) or table.captions()
    captions = [field for field in captions if field.label not in (negative.label for negative in negatives)]
    several = table.numbered_photos() if chosen.catalogue and not chosen.image and len(captions) < 2 else None
    file: Field | None
    if chosen.image:
        image_id, file = None, table.given("image", chosen.image)[0]
    elif chosen.by_id:
        image_id, file = None, table.catalogue_id()
    else:
        image_id, file = (table.named(*_IMAGE_ID), several) if several else table.image(captions, are_on_disk)
    if chosen.id:
        image_id, file = table.given("id", chosen.id)[0], file or image_id
    found = {"image": image_id or file, "caption": captions or chosen.catalogue}
    if lacking := [role for role in found if not found[role]]:
        raise table.refusal(f"cannot tell which field is the {' and which the '.join(lacking)}", *lacking)
    if len(captions) > 1 and not chosen.caption and re.search(r"\d$", chosen.image or ""):
        raise table.refusal(f"the photos are numbered, so not all captions may be those of {chosen.image}", "caption")
    split = table.given("split", chosen.split)[0] if chosen.split else table.named("split")
    if split and chosen.catalogue and not table.holds_only_splits(split):
        split = None
    caption_id = table.named("captionid", "sentid")
    # A column that only leads to the photos, as a product's number may, is still worth keeping.
    is_photo = file and (has_image([file.label], BY_NAME) or table.mostly(file, names_a_photo) or chosen.by_id)
    roles = [file if is_photo else None, image_id, split, *captions, *negatives, caption_id if captions else None]
    used = {name.replace("[]", "") for own in roles if own for name in (own.label, *own.others)}
    used -= {name for name in used if chosen.group and plain_name(name) == plain_name(chosen.group)}
    return Fields(
        image_id=image_id,
        file=file,
        captions=captions,
        negatives=negatives,
        caption_id=caption_id,
        split=split,
        unused_split=None if split else table.holding_splits(),
        size=(table.named("width"), table.named("height")),
        used=frozenset(used - ({image_id.label, *image_id.others} if image_id and chosen.id else set())),
    )


class _Table:
    """The fields that a source's records have between them."""

    def __init__(self, origin: str, records: Sequence[Values], is_catalogue: bool) -> None:
        self.origin, self.records, self.is_catalogue = origin, records, is_catalogue
        self.shapes = list(dict.fromkeys(map(tuple, records)))  # JSON's records need not all have the same fields
        self.names = list(dict.fromkeys(name for shape in self.shapes for name in shape))

    def named(self, *wanted: str) -> Field | None:
        return self._first_of([name for plain in wanted for name in self.names if plain_name(name) == plain])

    def given(self, role: str, path: str | None) -> list[Field]:
        """The field with this name, else those numbered after it, else what it finds as a JMESPath."""
        if path is None:
            return []
        if path in self.names:
            return [self._field(path)]
        if role in ("caption", "negative") and (
            numbered := [name for name in self.names if _kind(name) == plain_name(path)]
        ):
            return list(map(self._field, numbered))
        if alike := self.named(plain_name(path)):
            return [alike]
        try:
            field = Field(path, jmespath.compile(path).search)
            if any(field.get(record) not in (None, []) for record in self.records):
                return [field]
        except JMESPathError:
            pass  # most likely a misspelt name, for which the list of fields is the better answer
        raise self.refusal(f"no record has {path!r}", role)

    def captions(self) -> list[Field]:
        """`captions` and `caption_2` count as `caption`."""
        kinds = {_kind(name) for name in self.names}
        present = [kind for kind in _CAPTION if kind in kinds] or [kind for kind in _OF_LAST_RESORT if kind in kinds]
        present = [kind for kind in present if kind in _SURELY_CAPTION or not self.is_catalogue]
        together = [kind for kind in present if any({kind, present[0]} <= {*map(_kind, s)} for s in self.shapes)]
        if len(together) > 1 and together[0] != "caption":
            raise self.refusal(f"any of {abridge(together)} could be the caption", "caption")
        # Files that were joined may each have their own word for it.
        taken = present[:1] + [kind for kind in present if kind not in together]
        return [self._field(name) for name in self.names if _kind(name) in taken]

    def image(self, captions: list[Field], are_on_disk: Callable[[list[str]], bool]) -> tuple[Field | None, ...]:
        """The image's id and its file. A plain `id` often counts rows, so any field that names photos comes first."""
        image_id, file, plain_id = self.named(*_IMAGE_ID), self.named(*_FILE), self.named("id")
        others = [name for name in self.names if name not in (own.label for own in captions)]
        photos = [self._field(name) for name in others if not _NOT_THE_PHOTO.search(name)]
        photos = [field for field in photos if self.mostly(field, names_a_photo)]
        if packed := [field for field in photos if self.mostly(field, lambda value: isinstance(value, PackedPhoto))]:
            usual = [field for field in packed if plain_name(field.label) in _FILE]
            named_file = self._first_of([f.label for f in photos if f not in packed and plain_name(f.label) in _FILE])
            return image_id or named_file, self._only(usual or packed)
        if file and self.mostly(file, lambda value: is_photo_name(value) and not is_url(value)):
            return image_id, file
        if found := [field for field in photos if are_on_disk(self._sample(field))]:
            return image_id, file if file and file.label in (own.label for own in found) else self._only(found)
        if file or not photos:
            return image_id or (None if file else plain_id), file
        if (own_id := image_id or plain_id) and are_on_disk(self._sample(own_id)):
            return own_id, None
        local = [field for field in photos if not self.mostly(field, is_url)]
        return (image_id, self._only(local)) if local else (image_id or plain_id, photos[0])

    def catalogue_id(self) -> Field | None:
        """A plain `id` often counts rows, so it is taken only if nothing else is named like a product or a photo."""
        names = [name for name in self.names if plain_name(name) in (*_PRODUCT_ID, *_IMAGE_ID, *_FILE)]
        if len(names) > 1:
            raise self.refusal(f"any of {abridge(names)} could be the catalogue's id", "image")
        return self._field(names[0]) if names else self.named("id")

    def numbered_photos(self) -> Field | None:
        """`image`, `image_2` and so on as one list, unless another field is named like the photo."""
        names = [name for name in self.names if _kind(name) in _FILE or plain_name(name) in _FILE]
        names = [name for name in names if any(is_photo_name(record.get(name)) for record in self.records)]
        if len(names) < 2 or len({*map(_kind, names)}) > 1 or not any(name[-1].isdecimal() for name in names):
            return None
        return Field(names[0], lambda record: [record[name] for name in names if record.get(name)], tuple(names))

    def holds_only_splits(self, field: Field) -> bool:
        values = (own if isinstance(own, list) else [own] for own in map(field.get, self.records))
        return all(value is None or value == "" or is_split(str(value).strip()) for own in values for value in own)

    def holding_splits(self) -> str | None:
        return next((name for name in self.names if self.mostly(self._field(name), lambda v: is_split(str(v)))), None)

    def refusal(self, cause: str, *roles: str) -> TernError:
        paths = dict.fromkeys(path for record in self.records[:_SAMPLE] for path in _paths(record))
        options = " and ".join(f"--{role}-field" for role in roles)
        keys = " and ".join(f"data.{role}_field" for role in roles)
        found = abridge([f"{path:.60}" for path in paths], 40)
        elsewhere = "" if self.is_catalogue else f" ({keys} in evaluate)"
        return TernError(f"{self.origin}: {cause}. Its fields are {found}. Choose with {options}{elsewhere}.")

    def _only(self, fields: list[Field]) -> Field:
        if len(fields) > 1 and any(self._sample(field) != self._sample(fields[0]) for field in fields):
            raise self.refusal(f"any of {abridge([field.label for field in fields])} could be the photo", "image")
        return fields[0]

    def _field(self, name: str) -> Field:
        return Field(name, lambda record: record.get(name))

    def _first_of(self, names: list[str]) -> Field | None:
        """The first of `names`, or in a record that lacks it, another that never stands beside it."""
        if not names:
            return None
        beside = {name for shape in self.shapes if names[0] in shape for name in shape}
        if any(plain_name(name) == plain_name(names[0]) for name in beside - {names[0]}):
            raise TernError(f"{self.origin}: two fields are named {names[0]!r}. Rename or remove one.")
        spellings = [names[0], *(name for name in names if name not in beside)]
        return Field(names[0], lambda own: next((own[name] for name in spellings if name in own), None), (*spellings,))

    def _sample(self, field: Field) -> list[Any]:
        values = (field.get(record) for record in self.records[:: max(1, len(self.records) // _SAMPLE)])
        return [own for value in values if value for own in (value[:_SAMPLE] if isinstance(value, list) else [value])]

    def mostly(self, field: Field, holds: Callable[[Any], bool]) -> bool:
        values = self._sample(field)
        return 2 * sum(map(holds, values)) > len(values)


def _paths(value: Any, path: str = "", depth: int = 4) -> Iterator[str]:
    """The JMESPath of each value in a record."""
    if isinstance(value, dict) and value and depth:
        for name, inner in value.items():
            is_literal = not path and not isinstance(inner, dict | list)
            spelt = name if is_literal or re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) else f'"{name}"'
            yield from _paths(inner, f"{path}.{spelt}" if path else spelt, depth - 1)
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        yield from _paths(value[0], f"{path}[]", depth)
    else:
        yield path


def _kind(name: str) -> str:
    return re.sub(r"s?\d*$", "", plain_name(name)[:40]) or plain_name(name)
