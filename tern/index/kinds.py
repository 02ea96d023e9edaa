"""What an index remembers of its fields' kinds, and how the values that were given by id follow a change of kind."""

import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from tern.data.columns import plain_name
from tern.data.kinds.choices import Choice, choices_by_field
from tern.data.kinds.field_type import FieldType
from tern.data.kinds.numbers import EITHER_DECIMAL_MARK
from tern.data.kinds.reading import Fields
from tern.data.kinds.retyping import retyped
from tern.errors import TernError
from tern.index.manifest import Manifest

if TYPE_CHECKING:  # imports torch, which takes seconds
    from tern.index.items import Item

log = logging.getLogger(__name__)

_VALUE_KINDS = ("text", "number", "date", "boolean")


def merged_choices(remembered: Mapping[str, str], given: Mapping[str, str]) -> dict[str, str]:
    """The chosen kinds after an update that is `given` some. `auto` withdraws a choice."""
    renewed = set(map(plain_name, given))
    chosen = {name: kind for name, kind in remembered.items() if plain_name(name) not in renewed}
    return chosen | {name: kind for name, kind in given.items() if kind != "auto"}


def earlier_kinds(manifest: Manifest, given: Mapping[str, str]) -> dict[str, str]:
    """The kinds that an update must keep, with their conventions. `auto` and `list` have a field detected anew."""
    released = {
        name for name, choice in choices_by_field(given, manifest.fields).items() if choice.kind in ("auto", "list")
    }
    kinds = {name: kind for name, kind in manifest.fields.items() if name not in released}
    return {name: f"{kind}:{manifest.conventions.get(name, '')}" for name, kind in kinds.items()}


def settled_conventions(types: Mapping[str, FieldType], earlier: Mapping[str, str]) -> dict[str, str]:
    """Each field's convention, where this source or an earlier one has shown it. `earlier` is from `earlier_kinds`."""
    conventions = {}
    for name, field_type in types.items():
        before = Choice.parse(earlier.get(name, ""))
        if field_type.is_settled and field_type.convention:
            conventions[name] = field_type.convention
        elif before.kind == field_type.kind and before.format not in ("", EITHER_DECIMAL_MARK):
            conventions[name] = before.format
    return conventions


def chosen_value_kinds(chosen: Mapping[str, str], names: Sequence[str]) -> dict[str, str]:
    """For those of these fields whose values have a chosen kind, that kind without its format."""
    choices = choices_by_field(chosen, names)
    return {name: choice.kind for name, choice in choices.items() if choice.kind in _VALUE_KINDS}


def with_kinds(images: Sequence["Item"], kinds: Mapping[str, str], chosen: Mapping[str, str]) -> list["Item"]:
    """Convert those fields of the images that `kinds` names, and that were given by id rather than by the source."""
    fields = {image.id: dict(image.fields) for image in images}
    choices = choices_by_field(chosen, kinds)
    for name, kind in kinds.items():
        given = [image for image in images if name in image.fields and (image.is_added or name in image.overridden)]
        values = {image.id: {name: fields[image.id].pop(name)} for image in given}
        choice = choices.get(name)
        value_format = choice.format if choice and choice.kind == kind else ""
        for image_id, converted in _converted(values, name, kind, value_format).items():
            fields[image_id] |= converted
    return [image._replace(fields=fields[image.id]) for image in images]


def _converted(values: Mapping[str, Fields], name: str, kind: str, value_format: str) -> dict[str, Fields]:
    """The chosen format is the source's, in which a program need not have written its values."""
    try:
        converted, types = retyped(values, {name: f"{kind}:{value_format}"})
    except TernError as error:
        if value_format:
            return _converted(values, name, kind, "")
        raise TernError(
            f"{error} That value was given by id: Index.update and PATCH /api/image change or remove it."
        ) from None
    for field_type in types.values():
        if field_type.doubt:
            log.warning("Among the values that were given by id, %s.", field_type.doubt)
    return converted
