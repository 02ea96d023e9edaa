"""Decides which fields hold the photo, the captions and the split: as the user says, or by their names and values."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jmespath.exceptions import JMESPathError

from tern.data.columns import plain_name
from tern.data.layout.field_names import (
    CAPTION_NAMES,
    CATALOGUE_CAPTION_NAMES,
    IMAGE_ID_NAMES,
    PHOTO_NAMES,
    PRODUCT_ID_NAMES,
    RIGHT_CAPTION_NAMES,
    TITLE_NAMES,
    WRONG_CAPTION_NAMES,
    has_image,
    is_photo_or_url,
    is_url,
    singular_name,
)
from tern.data.layout.overrides import NO_OVERRIDES, Contents, Overrides
from tern.data.layout.photo_lists import photos_in_cell
from tern.data.layout.photo_root import PhotoSearch
from tern.data.layout.product_rows import detect_product_rows
from tern.data.layout.records import Record, Skipped, drain
from tern.data.layout.roles import (
    NO_ROLES,
    ListSelector,
    PackedPhoto,
    PathSelector,
    RawRecord,
    Roles,
    Selector,
    Values,
    apply_roles,
)
from tern.data.layout.splits import is_split
from tern.errors import TernError, abridge
from tern.io.photo_files import is_photo_name

_NOT_THE_PHOTO = re.compile(r"thumb|mask|preview|icon|avatar|logo", re.IGNORECASE)
_FURTHER_PHOTOS = re.compile(r"(additional|gallery|extra|other)[\W_]*(image|photo|picture)", re.IGNORECASE)
_SHOPS_PHOTO_NAME = re.compile(r"(product)?(image|photo|picture)(url|link|file)?")
_SAMPLE_SIZE = 50


def detect_roles(
    origin: str,
    rows: Iterable[RawRecord | Skipped],
    overrides: Overrides,
    search: PhotoSearch,
    packed_fields: Iterable[str] = (),
) -> tuple[Roles, list[Record | Skipped]]:
    """The roles of the fields in `rows`, and the rows as records by those roles.

    `origin` names the file in errors. `packed_fields` hold photos' bytes, and so are never kept as fields.
    """
    rows = list(rows)
    values = [row.values for row in rows if isinstance(row, RawRecord)]
    roles = _choose_roles(_Fields(origin, values), overrides, search, packed_fields) if values else NO_ROLES
    values.clear()
    return roles, list(apply_roles(drain(rows), roles))


class _Fields:
    """All the fields that occur in a source's rows, and ways to look one up."""

    def __init__(self, origin: str, rows: Sequence[Values]) -> None:
        self.origin = origin
        self.rows = rows
        self.key_sets = list(dict.fromkeys(map(tuple, rows)))  # JSON's records need not all have the same fields
        self.names = list(dict.fromkeys(name for keys in self.key_sets for name in keys))

    def named(self, *plain_names: str) -> Selector | None:
        """The field with the first of these names that is present."""
        return self.first_of([name for plain in plain_names for name in self.names if plain_name(name) == plain])

    def first_of(self, names: list[str]) -> Selector | None:
        """Select the first of `names`. A row that lacks it falls back on a name that never shares a row with it."""
        if not names:
            return None
        first = names[0]
        beside = {name for keys in self.key_sets if first in keys for name in keys}
        if any(plain_name(name) == plain_name(first) for name in beside - {first}):
            raise TernError(f"{self.origin}: two fields are named {first!r}. Rename or remove one.")
        return Selector((first, *(name for name in names if name not in beside)))

    def chosen(self, role: str, path: str) -> list[Selector]:
        """Resolve the user's `path`: as a field's name, as numbered fields such as caption_1, or as a JMESPath."""
        if path in self.names:
            return [Selector((path,))]
        numbered = [name for name in self.names if singular_name(name) == plain_name(path)]
        if numbered and role in ("caption", "negative"):
            return [Selector((name,)) for name in numbered]
        if alike := self.named(plain_name(path)):
            return [alike]
        selector = PathSelector((path,))
        try:
            if any(selector.get(row) not in (None, []) for row in self.rows):
                return [selector]
        except JMESPathError:
            pass  # most likely a misspelt name, for which the list of fields is the better answer
        raise self.refusal(f"no record has {path!r}", role)

    def sample(self, selector: Selector) -> list[Any]:
        """Values from evenly spaced rows, with lists flattened and empty values left out."""
        values = []
        for row in self.rows[:: max(1, len(self.rows) // _SAMPLE_SIZE)]:
            if value := selector.get(row):
                values += value[:_SAMPLE_SIZE] if isinstance(value, list) else [value]
        return values

    def mostly(self, selector: Selector, test: Callable[[Any], bool]) -> bool:
        values = self.sample(selector)
        return 2 * sum(map(test, values)) > len(values)

    def refusal(self, cause: str, *roles: str) -> TernError:
        """An error that lists the fields, and names the arguments that would settle these roles."""
        paths = dict.fromkeys(path for row in self.rows[:_SAMPLE_SIZE] for path in _jmespaths(row))
        found = abridge([f"{path:.60}" for path in paths], 40)
        arguments = " and ".join(f"`{role}_field`" for role in roles)
        return TernError(f"{self.origin}: {cause}. Its fields are {found}. Choose with {arguments}.")


def _choose_roles(fields: _Fields, overrides: Overrides, search: PhotoSearch, packed_fields: Iterable[str]) -> Roles:
    negatives = _negatives(fields, overrides)
    negative_labels = {selector.label for selector in negatives}
    captions = [selector for selector in _captions(fields, overrides) if selector.label not in negative_labels]
    image_id, photo = _id_and_photo(fields, overrides, captions, search)

    lacking = []
    if not (image_id or photo):
        lacking.append("image")
    if not (captions or overrides.is_catalogue):
        lacking.append("caption")
    if overrides.contents is Contents.CONTRAST_ITEMS and not negatives:
        lacking.append("negative")
    if lacking:
        raise fields.refusal(f"cannot tell which field is the {' and which the '.join(lacking)}", *lacking)
    if len(captions) > 1 and not overrides.caption_field and re.search(r"\d$", overrides.image_field or ""):
        cause = f"the photos are numbered, so not all captions may be those of {overrides.image_field}"
        raise fields.refusal(cause, "caption")

    split = _split(fields, overrides)
    caption_id = fields.named("captionid", "sentid")
    with_role = [image_id, split, *captions, *negatives]
    if captions:
        with_role.append(caption_id)
    if photo and not _is_worth_keeping(fields, photo, overrides):
        with_role.append(photo)
    used = {name.replace("[]", "") for selector in with_role if selector for name in selector.names}
    # A field that the user chose for the groups, the keywords or the ids stays a field too.
    chosen = {plain_name(name) for name in (overrides.group_field, *overrides.text_fields) if name}
    used = {name for name in used if plain_name(name) not in chosen}
    if overrides.id_field and image_id:
        used -= set(image_id.names)
    product_rows = None
    if photo and not packed_fields and overrides.contents is not Contents.PAIRS_BY_ID:
        ids = [name for selector in (image_id, caption_id) if selector for name in selector.names]
        texts = [name for selector in (*captions, *negatives, split) if selector for name in selector.names]
        product_rows = detect_product_rows(fields.names, fields.rows, photo.label, ids, texts)
    return Roles(
        image_id=image_id,
        photo=photo,
        captions=tuple(captions),
        negatives=tuple(negatives),
        caption_id=caption_id,
        split=split,
        width=fields.named("width"),
        height=fields.named("height"),
        used=frozenset(used).union(packed_fields),
        likely_split=None if split else _likely_split(fields),
        requires_id=bool(overrides.id_field),
        product_rows=product_rows,
    )


def _negatives(fields: _Fields, overrides: Overrides) -> list[Selector]:
    """The chosen fields. Only contrast items, which must have negatives, are searched for them by name."""
    if overrides.negative_field:
        return fields.chosen("negative", overrides.negative_field)
    if overrides.contents is not Contents.CONTRAST_ITEMS:
        return []
    return [Selector((name,)) for name in fields.names if singular_name(name) in WRONG_CAPTION_NAMES]


def _captions(fields: _Fields, overrides: Overrides) -> list[Selector]:
    """The chosen fields, or those named like a caption: `captions` and `caption_2` count as `caption`."""
    if overrides.caption_field:
        return fields.chosen("caption", overrides.caption_field)
    singulars = {singular_name(name) for name in fields.names}
    present = [word for word in CAPTION_NAMES if word in singulars]
    if overrides.contents is Contents.CONTRAST_ITEMS:
        present += [word for word in RIGHT_CAPTION_NAMES if word in singulars]
    present = present or [word for word in TITLE_NAMES if word in singulars]
    if overrides.is_catalogue:
        present = [word for word in present if word in CATALOGUE_CAPTION_NAMES]
    if not present:
        return []
    best = present[0]
    singular_sets = [set(map(singular_name, keys)) for keys in fields.key_sets]
    rivals = [word for word in present[1:] if any({best, word} <= words for words in singular_sets)]
    if rivals and best != "caption":
        raise fields.refusal(f"any of {abridge([best, *rivals])} could be the caption", "caption")
    # Concatenated files may each name the caption differently, so also take names that never share a row with `best`.
    taken = set(present) - set(rivals)
    return [Selector((name,)) for name in fields.names if singular_name(name) in taken]


def _id_and_photo(
    fields: _Fields, overrides: Overrides, captions: list[Selector], search: PhotoSearch
) -> tuple[Selector | None, Selector | None]:
    image_id: Selector | None = None
    photo: Selector | None
    if overrides.image_field:
        photo = fields.chosen("image", overrides.image_field)[0]
    elif overrides.contents is Contents.PAIRS_BY_ID:
        photo = _catalogue_id(fields)
    elif len(captions) < 2 and (photo := _numbered_photos(fields)):
        image_id = fields.named(*IMAGE_ID_NAMES)
    else:
        image_id, photo = _guess_id_and_photo(fields, captions, search)
        if photo and not (image_id or overrides.id_field):
            photo = _with_further_photos(fields, photo)
    if overrides.id_field:
        return fields.chosen("id", overrides.id_field)[0], photo or image_id
    if photo and overrides.contents is Contents.CONTRAST_ITEMS:  # SugarCrepe's keys number the items, not the photos
        return None, photo
    return image_id, photo


def _guess_id_and_photo(
    fields: _Fields, captions: list[Selector], search: PhotoSearch
) -> tuple[Selector | None, Selector | None]:
    """The rules are tried in order. A plain `id` often just numbers the rows, so any field of photos comes first."""
    image_id = fields.named(*IMAGE_ID_NAMES)
    named_photo = fields.named(*PHOTO_NAMES)
    plain_id = fields.named("id")
    caption_labels = {selector.label for selector in captions}
    others = [name for name in fields.names if name not in caption_labels and not _NOT_THE_PHOTO.search(name)]
    holding_photos = [Selector((name,)) for name in others if fields.mostly(Selector((name,)), _is_photo)]

    # Photos' bytes. A field of file names beside them gives the ids.
    packed = [selector for selector in holding_photos if fields.mostly(selector, _is_packed)]
    if packed:
        well_named = [selector for selector in holding_photos if plain_name(selector.label) in PHOTO_NAMES]
        file_name = fields.first_of([selector.label for selector in well_named if selector not in packed])
        return image_id or file_name, _the_only(fields, [s for s in packed if s in well_named] or packed)

    # A field that is named like a photo, and holds file names.
    if named_photo and fields.mostly(named_photo, lambda value: is_photo_name(value) and not is_url(value)):
        return image_id, named_photo

    # Any field whose photos are on disk.
    on_disk = [selector for selector in holding_photos if search.are_on_disk(fields.sample(selector))]
    if named_photo and any(selector.label == named_photo.label for selector in on_disk):
        return image_id, named_photo
    if on_disk:
        return image_id, _the_only(fields, on_disk)

    # A field that is named like a photo, whatever it holds.
    if named_photo:
        return image_id, named_photo

    # Ids, which may also be the photos' names. Otherwise photos that are not on disk, preferring files to URLs.
    any_id = image_id or plain_id
    if not holding_photos or (any_id and search.are_on_disk(fields.sample(any_id))):
        return any_id, None
    if files := [selector for selector in holding_photos if not fields.mostly(selector, is_url)]:
        return image_id, _the_only(fields, files)
    return any_id, holding_photos[0]


def _the_only(fields: _Fields, candidates: list[Selector]) -> Selector:
    """The photo's field. Several candidates are refused, unless their sampled values are equal."""
    # A variant's photo is one of its product's.
    main = [selector for selector in candidates if not selector.label.lower().startswith("variant")]
    candidates = [selector for selector in main if not _FURTHER_PHOTOS.match(selector.label)] or candidates
    first = candidates[0]
    if any(fields.sample(other) != fields.sample(first) for other in candidates[1:]):
        labels = [selector.label for selector in candidates]
        raise fields.refusal(f"any of {abridge(labels)} could be the photo", "image")
    return first


def _catalogue_id(fields: _Fields) -> Selector | None:
    """The field with the catalogue's ids. A plain `id` often just numbers the rows, so it is the last resort."""
    names = [name for name in fields.names if plain_name(name) in (*PRODUCT_ID_NAMES, *IMAGE_ID_NAMES, *PHOTO_NAMES)]
    if len(names) > 1:
        raise fields.refusal(f"any of {abridge(names)} could be the catalogue's id", "image")
    return Selector((names[0],)) if names else fields.named("id")


def _numbered_photos(fields: _Fields) -> Selector | None:
    """`image`, `image_2` and so on as one list, unless another field is named like the photo."""
    names = [name for name in fields.names if singular_name(name) in PHOTO_NAMES or plain_name(name) in PHOTO_NAMES]
    names = names or [name for name in fields.names if _SHOPS_PHOTO_NAME.fullmatch(singular_name(name))]
    names = [name for name in names if any(is_photo_name(row.get(name)) for row in fields.rows)]
    is_one_series = len(set(map(singular_name, names))) == 1 and any(name[-1].isdecimal() for name in names)
    return ListSelector(tuple(names)) if len(names) > 1 and is_one_series else None


def _with_further_photos(fields: _Fields, photo: Selector) -> Selector:
    """`photo`, together with any field such as `additional_images`."""
    names = [name for name in fields.names if _FURTHER_PHOTOS.match(name) and name not in photo.names]
    names = [name for name in names if any(is_photo_name(row.get(name)) for row in fields.rows)]
    return ListSelector((*photo.names, *names)) if names else photo


def _is_worth_keeping(fields: _Fields, photo: Selector, overrides: Overrides) -> bool:
    """Whether to keep the photo's field as data too: it may be a product number that also names the photo."""
    if overrides.contents is Contents.PAIRS_BY_ID:
        return False
    return not (has_image([photo.label], NO_OVERRIDES) or fields.mostly(photo, _is_photo))


def _split(fields: _Fields, overrides: Overrides) -> Selector | None:
    """The split's field. In a catalogue, it is treated as an ordinary field if any of its values is not a split."""
    split = fields.chosen("split", overrides.split_field)[0] if overrides.split_field else fields.named("split")
    if split and overrides.is_catalogue:
        for cell in map(split.get, fields.rows):
            for value in cell if isinstance(cell, list) else [cell]:
                if value not in (None, "") and not is_split(str(value).strip()):
                    return None
    elif split and overrides.split_field:
        tags = [tag for cell in map(split.get, fields.rows) if isinstance(cell, list) for tag in cell]
        if tags and not any(is_split(str(tag).strip()) for tag in tags):
            raise fields.refusal(f"no tag in {split.label} is train, val or test", "split")
    return split


def _likely_split(fields: _Fields) -> str | None:
    for name in fields.names:
        if fields.mostly(Selector((name,)), lambda value: is_split(str(value))):
            return name
    return None


def _is_packed(value: object) -> bool:
    return isinstance(value, PackedPhoto)


def _is_photo(value: object) -> bool:
    return _is_packed(value) or is_photo_or_url(value) or any(map(is_photo_name, photos_in_cell([value])))


def _jmespaths(value: Any, path: str = "", depth: int = 4) -> Iterator[str]:
    """The JMESPath of each value in a row."""
    if isinstance(value, dict) and value and depth:
        for name, inner in value.items():
            is_literal = not path and not isinstance(inner, dict | list)
            step = name if is_literal or re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) else f'"{name}"'
            yield from _jmespaths(inner, f"{path}.{step}" if path else step, depth - 1)
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        yield from _jmespaths(value[0], f"{path}[]", depth)
    else:
        yield path
