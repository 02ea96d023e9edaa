"""The last step of detection: the types of the records' fields that have no role."""

from collections.abc import Iterable, Iterator

from tern.data.columns import FieldValues, without_bulk
from tern.data.kinds.detection import detect_types
from tern.data.kinds.field_type import FieldType
from tern.data.layout.overrides import Overrides
from tern.data.layout.records import Record, Skipped


def detect_field_types(records: Iterable[Record | Skipped], overrides: Overrides) -> dict[str, FieldType]:
    """A row that names no image, such as one of units or totals, has no say in them."""
    chosen = dict(overrides.fields)
    if overrides.group_field:  # as numbers, the labels 1.1 and 1.10 would be equal
        chosen = {overrides.group_field: "text"} | chosen
    return detect_types(_rows(records, overrides.is_catalogue), chosen, overrides.earlier_kinds)


def _rows(records: Iterable[Record | Skipped], is_catalogue: bool) -> Iterator[FieldValues]:
    for record in records:
        if isinstance(record, Skipped) or not record.image_id or not record.fields:
            continue
        if record.fields.values.keys() <= record.fields.used:
            continue
        if not is_catalogue:
            yield without_bulk(record.fields)
        elif record.lists_image:
            yield record.fields
