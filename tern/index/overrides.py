"""Fields that were changed by id, which an update lays over the source's values."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from tern.errors import abridge, counted
from tern.index.items import Item

log = logging.getLogger(__name__)

FieldChanges = Mapping[str, Any]  # the new value of each field, or None for a field that is removed


def with_changed_fields(fields: Mapping[str, Any], changes: FieldChanges) -> dict[str, Any]:
    """
    >>> with_changed_fields({"price": 9, "brand": "acme", "sale": True}, {"price": 7, "sale": None})
    {'price': 7, 'brand': 'acme'}
    """
    return {name: value for name, value in {**fields, **changes}.items() if value is not None}


def open_overrides(images: Iterable[Item], source_fields: Mapping[str, Mapping[str, Any]]) -> dict[str, FieldChanges]:
    """By image id, the fields that were changed by id, except those for which the source now has the same value.

    Such a field follows the source again. `source_fields` may lack an image whose fields the source does not list.
    """
    overrides: dict[str, FieldChanges] = {}
    for image in images:
        changes = {name: image.fields.get(name) for name in image.overridden}
        if changes and image.id in source_fields:
            offered = source_fields[image.id]
            changes = {name: value for name, value in changes.items() if offered.get(name) != value}
        if changes:
            overrides[image.id] = changes
    return overrides


def with_overrides(item: Item, overrides: Mapping[str, FieldChanges]) -> Item:
    """An image or a caption from the source, as the index is to hold it."""
    changes = overrides.get(item.image or item.id)
    if changes is None:
        return item
    overridden = sorted(changes) if item.image is None else ()
    return item._replace(fields=with_changed_fields(item.fields, changes), overridden=overridden)


def log_overrides(overrides: Mapping[str, FieldChanges]) -> None:
    counts = Counter(name for changes in overrides.values() for name in changes)
    for name, count in counts.most_common():
        ids = [image_id for image_id, changes in overrides.items() if name in changes]
        log.info("The source's %s is overridden for %s, as set by id: %s.", name, counted(count, "photo"), abridge(ids))
