"""Turns a field of a collection into the images' groups, and another into the captions' weights.

Photos of one group, such as a product's, are right for each other's captions. A weight, such as a count of clicks, says
how right a pair is.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from tern.data.collection import CaptionedImage, Collection
from tern.data.columns import plain_name
from tern.data.kinds.choices import option
from tern.errors import TernError, abridge


def with_roles(collection: Collection, group_field: str | None, weight_field: str | None) -> Collection:
    """The collection with groups and weights from these fields. None leaves that role unchanged."""
    if group_field:
        collection = grouped(collection, find_field(collection.kinds, group_field, "to group by"))
    if weight_field:
        name = find_field(collection.kinds, weight_field, "to take weights from")
        collection = weighted(collection, name)
        if not collection.captions:
            raise TernError(f"Every value of {name} is 0, so no image is right for any text. Choose another field.")
    return collection


def with_default_roles(collection: Collection, defaults: Mapping[str, str | None]) -> Collection:
    """Apply a run's `group_field` and `weight_field`, each if the data has that field and the role is still unset."""
    present = set(map(plain_name, collection.kinds))

    def field_for(role: str) -> str | None:
        name = defaults.get(role)
        return name if name and plain_name(name) in present and not getattr(collection, role) else None

    return with_roles(collection, field_for("group_field"), field_for("weight_field"))


def find_field(names: Iterable[str], wanted: str, purpose: str) -> str:
    """Find the field `wanted` among `names`, ignoring case, spaces and punctuation. `purpose` goes into the error."""
    names = list(names)
    alike = [wanted] if wanted in names else [name for name in names if plain_name(name) == plain_name(wanted)]
    if len(alike) == 1:
        return alike[0]
    if names:
        raise TernError(f"There is no field {wanted!r} {purpose}. The data's other fields are {abridge(names, 40)}.")
    raise TernError(
        f"There is no field {wanted!r} {purpose}: the data has none but its images, captions and splits. "
        "If it is a store whose source has more, prepare it again."
    )


def labels_of(value: Any) -> list[str]:
    """A field's value as a list of strings: none for a missing value, and one for each item of a list.

    >>> labels_of(None), labels_of(7), labels_of(["a", True])
    ([], ['7'], ['a', 'true'])
    """
    if value is None:
        return []
    values = value if isinstance(value, list) else [value]
    return [str(item).lower() if isinstance(item, bool) else str(item) for item in values]


def image_labels(image: CaptionedImage, name: str) -> list[str]:
    """The distinct values that the image's rows have in this field."""
    rows = (image.fields, *image.caption_fields)
    return list(dict.fromkeys(label for row in rows for label in labels_of(row.get(name))))


def grouped(collection: Collection, name: str) -> Collection:
    """Group the images by the field `name`. An image without a value is in no group."""
    images = []
    for image in collection.images:
        labels = image_labels(image, name)
        if len(labels) > 1:
            raise TernError(
                f"Image {image.id} has several values of {name}: {abridge(labels)}. An image can be in one group "
                "only, so correct its rows, or group by another field."
            )
        # The value becomes a field of the image, even if only some of its rows have it.
        values = [row[name] for row in (image.fields, *image.caption_fields) if name in row]
        fields = {**image.fields, name: values[0]} if values else image.fields
        images.append(replace(image, group=labels[0] if labels else None, fields=fields))
    return replace(collection, images=tuple(images), group_field=name)


def weighted(collection: Collection, name: str) -> Collection:
    """Weight the captions by the field `name`. Captions of weight 0 become their images' negatives."""
    if collection.weight_field == name:
        return collection
    if collection.weight_field:
        raise TernError(f"This store's weights are from {collection.weight_field}. For {name}, prepare it again.")
    images = []
    for image in collection.images:
        weights = tuple(_weight(image, place, name) for place in range(len(image.captions)))
        wrong = tuple(caption for caption, weight in zip(image.captions, weights, strict=True) if not weight)
        with_weights = replace(image, weights=weights, negatives=image.negatives + wrong)
        images.append(with_weights.with_captions(place for place, weight in enumerate(weights) if weight))
    if collection.kinds.get(name) == "text":  # such as 1.241, whose point may mark thousands
        raise TernError(
            f"{name} is a text field, since its numbers are codes or could be read in two ways. Give its source "
            f"{option(name, 'number:decimal-point')} or {option(name, 'number:decimal-comma')}."
        )
    return replace(collection, images=tuple(images), weight_field=name)


def _weight(image: CaptionedImage, place: int, name: str) -> float:
    """The weight of the image's caption at index `place`, from the field `name`."""
    value = image.fields_of(place).get(name, "")
    try:
        weight = float(value)
    except (TypeError, ValueError):
        weight = math.nan
    if not 0 <= weight < math.inf:
        found = "empty" if value == "" else f"{value!r:.60}"
        raise TernError(
            f"The {name} of {image.captions[place]!r:.80} with image {image.id} is {found}. "
            "Write a weight as a plain number: above 0 for a right pair, and 0 for a wrong one."
        )
    return weight
