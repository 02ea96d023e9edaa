"""The kinds that a user chooses for fields, such as `--field price=number` or `--field added=date:%d/%m/%Y`."""

import re
from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from tern.data.columns import plain_name
from tern.data.kinds.dates import DATE_CONVENTIONS
from tern.data.kinds.numbers import NUMBER_CONVENTIONS
from tern.errors import TernError, abridge

KINDS = ("text", "number", "date", "boolean", "list", "skip", "auto")

GivenKinds = Mapping[str, str] | Sequence[str]  # a kind by each field's name, or texts such as "price=number"


class Choice(NamedTuple):
    """A kind as the user writes it: `date:day-first` has the format `day-first`."""

    kind: str
    format: str = ""  # a number's or a date's convention, or a list's separator

    @classmethod
    def parse(cls, text: str) -> "Choice":
        kind, _, value_format = text.partition(":")
        return cls(kind, value_format)


def checked_kinds(given: GivenKinds | None) -> dict[str, str]:
    """The chosen kinds by field.

    >>> checked_kinds(["a=b=number", "Added = date:%d.%m.%Y %H:%M"])
    {'a=b': 'number', 'Added': 'date:%d.%m.%Y %H:%M'}
    """
    if not given:
        return {}
    if isinstance(given, str) or not isinstance(given, Mapping | Sequence):
        raise TernError(f"`fields` takes a kind for each field, as in {option('price', 'number')}; got {given!r:.80}.")
    pairs = given.items() if isinstance(given, Mapping) else map(_name_and_kind, given)
    kinds = {str(name).strip(): str(kind).lstrip() for name, kind in pairs}
    for name, kind in kinds.items():
        _check_choice(name, Choice.parse(kind))
    return kinds


def choices_by_field(chosen: Mapping[str, str], names: Collection[str]) -> dict[str, Choice]:
    """The choice for each of these fields that has one. Of two choices for a field, the later counts."""
    return {name: Choice.parse(kind) for wanted, kind in chosen.items() for name in _fields_named(wanted, names)}


def check_are_fields(chosen: Collection[str], names: Collection[str]) -> None:
    """Refuse a misspelt name, which would otherwise leave its field as it was."""
    for wanted in chosen:
        if not _fields_named(wanted, names):
            others = f"The fields without a role are {abridge(list(names), 40)}" if names else "The source has none"
            raise TernError(f"There is no field {wanted!r:.80} for `fields` to give a kind. {others}.")


def option(name: str, kind: str) -> str:
    """The argument that chooses this kind, for a message. A command prints it as --field NAME=KIND."""
    return f"`fields={ {name: kind}!r}`"


def _fields_named(wanted: str, names: Collection[str]) -> list[str]:
    """The field of this name, or else those whose names differ only in case and punctuation, or lie within it."""
    if wanted in names:
        return [wanted]
    plain = plain_name(wanted)
    return [name for name in names if (plain and plain_name(name) == plain) or name.startswith(f"{wanted}.")]


def _name_and_kind(text: object) -> tuple[str, str]:
    parts = re.fullmatch(r"(.+?)=([^=:]*(?::.*)?)", str(text), re.DOTALL)  # a name and a format may both hold "="
    if not parts:
        raise TernError(f"`fields` takes NAME=KIND, such as price=number; got {text!r:.80}.")
    return parts[1], parts[2]


def _check_choice(name: str, choice: Choice) -> None:
    if choice.kind not in KINDS:
        raise TernError(f"The kind of {name} must be one of {', '.join(KINDS)}; got {choice.kind!r:.80}.")
    if not choice.format or choice.kind == "list":
        return
    if choice.kind == "number":
        is_valid, formats = choice.format in NUMBER_CONVENTIONS, " or ".join(NUMBER_CONVENTIONS)
    elif choice.kind == "date":
        is_valid = choice.format in DATE_CONVENTIONS or _is_date_format(choice.format)
        formats = f"{', '.join(DATE_CONVENTIONS)}, or one of strptime with a year, such as %d/%m/%Y"
    else:
        raise TernError(f"The kind {choice.kind} has no format. Write {option(name, choice.kind)}.")
    if not is_valid:
        raise TernError(f"The format of the {choice.kind} {name} must be {formats}; got {choice.format!r:.80}.")


def _is_date_format(text: str) -> bool:
    if not re.search("%[YyGcx]", text):
        return False
    try:
        datetime.strptime(datetime(2024, 5, 31, tzinfo=UTC).strftime(text), text)
    except (ValueError, re.error):  # an unknown directive, or the same one twice
        return False
    return True
