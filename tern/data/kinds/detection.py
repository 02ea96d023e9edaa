"""Finds each column's type: the one kind and convention that fit all its values. In doubt it is text, and says why."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tern.data.columns import FieldValues, Notation, RawValue, flat_texts
from tern.data.kinds.choices import Choice, choices_by_field, option
from tern.data.kinds.dates import DATE_CONVENTIONS, DAY_FIRST, is_far_fetched
from tern.data.kinds.field_type import TEXT, FieldType, is_missing_mark
from tern.data.kinds.numbers import (
    DECIMAL_COMMA,
    DECIMAL_POINT,
    EITHER_DECIMAL_MARK,
    NUMBER_CONVENTIONS,
    distinct_units,
    is_currency,
)
from tern.errors import TernError, abridge

CONVENTIONS_BY_KIND = {"boolean": ("",), "number": NUMBER_CONVENTIONS, "date": DATE_CONVENTIONS}
LIST_SEPARATORS = "|;,\n"  # the first that a column holds is its separator
_SAMPLE_SIZE = 40  # distinct values, by which a column that fits no type is judged to be nearly numbers or dates
_RECENT_SERIAL_DAYS = (36_526, 51_136)  # the years 2000 to 2039, as a spreadsheet counts them
_CODE_NAME = re.compile(
    r"(?:^|[\W_])(?i:id|sku|zip|ean|upc|gtin|isbn|asin|mpn|key|no|ref|model|uid)s?$"
    r"|[a-z]I[Dd]s?$|(?i:code|phone|number)s?$"
)
GROUPS_OF_DIGITS = re.compile(r"[0-9]+([ ,][0-9]+)+|[0-9]+(\.[0-9]{3}){2,}")

Places = dict[str, str]  # the file and line where each distinct text first occurs


@dataclass
class _Column:
    """All that the records hold in one field."""

    strings: Places = field(default_factory=dict)
    raw_values: Places = field(default_factory=dict)  # apart, since the number 1.500 is not the string "1.500"
    has_cells: bool = False  # whether some strings come from a table, which cannot mark a number as one


class _Reading(NamedTuple):
    """A type that fits a whole column."""

    field_type: FieldType
    values: list[Any]  # one for each text of the column
    units: set[str]


def detect_types(
    rows: Iterable[FieldValues], chosen: Mapping[str, str], earlier: Mapping[str, str]
) -> dict[str, FieldType]:
    """The type of each field of these rows. Nested fields get dotted names, such as `size.width`.

    Args:
        chosen: the user's kinds. A value that does not fit one is refused.
        earlier: the kinds that an index has, which hold likewise unless another is chosen. The convention of one, as
            in "date:day-first", decides where the values now fit two.
    """
    columns: dict[str, _Column] = defaultdict(_Column)
    for row in rows:
        for name, text, _ in flat_texts(row):
            column = columns[name]
            if isinstance(text, RawValue):
                column.raw_values.setdefault(text, row.where)
            elif text:
                column.strings.setdefault(text, row.where)
                column.has_cells |= row.notation is Notation.CELLS
    choices = choices_by_field(chosen, columns)
    types: dict[str, FieldType] = {}
    for name, column in columns.items():
        if not name:
            if column.strings or column.raw_values:
                doubt = f"a column without a name is skipped: {abridge([*column.strings, *column.raw_values]):.200}"
                types[name] = FieldType("skip", doubt=doubt)
        elif column.strings or column.raw_values or name in choices:
            earlier_choice = Choice.parse(earlier[name]) if name in earlier else None
            types[name] = _type_of(name, column, choices.get(name), earlier_choice)
    return types


def _type_of(name: str, column: _Column, choice: Choice | None, earlier: Choice | None) -> FieldType:
    if choice and choice.kind == "auto":
        choice = earlier = None
    if choice and choice.kind in ("text", "skip"):
        return FieldType(choice.kind, is_chosen=True)
    if choice and choice.kind == "list":
        return _list_type(name, column, choice.format, earlier)
    detector = _Detector(name, column)
    if choice:
        earlier_convention = earlier.format if earlier and earlier.kind == choice.kind else ""
        return detector.required(choice, earlier_convention, is_chosen=True)
    if earlier and earlier.kind != "text":
        return detector.required(Choice(earlier.kind), earlier.format, is_chosen=False)
    detected = detector.detect()
    if earlier and detected.kind != "text":
        doubt = f"{name} stays text, as the index has it; {option(name, detected.kind)} would change that"
        return FieldType("text", doubt=doubt)
    return detected


def _list_type(name: str, column: _Column, separator: str, earlier: Choice | None) -> FieldType:
    """The items' kind is found as that of any column is."""
    present = [mark for mark in LIST_SEPARATORS if any(mark in text for text in column.strings)]
    separator = separator or next(iter(present), ",")
    splitter = FieldType("text", separator=separator)
    items: Places = {}
    for text, where in column.strings.items():
        for item in splitter.items_in(text):
            items.setdefault(item, where)
    try:
        of_items = _type_of(name, replace(column, strings=items), None, earlier)
    except TernError:  # any other kind that the refusal could advise would end the list
        of_items = _type_of(name, replace(column, strings=items), None, None)
    remark = "; ".join(filter(None, (f"split at {separator!r}", of_items.remark)))
    return replace(of_items, separator=separator, remark=remark, doubt="")


class _Detector:
    """Tries the kinds and conventions on one column."""

    def __init__(self, name: str, column: _Column) -> None:
        self.name = name
        self.column = column
        self.texts = [text for text in (*column.strings, *column.raw_values) if not is_missing_mark(text)]

    def detect(self) -> FieldType:
        if not self.texts or self._holds_codes():
            return TEXT
        for kind in CONVENTIONS_BY_KIND:
            readings = self._readings(candidate_types(Choice(kind), is_chosen=False))
            if not readings:
                continue
            if reason := self._mixed_units(readings[0]):
                return self._text_because(f"{reason}. {option(self.name, kind)} would compare them regardless")
            likely = self._without_far_fetched(readings)
            if reason := self._ambiguity(likely):
                return self._text_because(reason)
            return self._described(likely[0], is_settled=len(likely) == 1, rivals=readings)
        return self._text_that_fits_nothing()

    def required(self, choice: Choice, earlier_convention: str, *, is_chosen: bool) -> FieldType:
        """The type of this kind that fits. Refuses a column that fits none, or two that disagree."""
        candidates = candidate_types(choice, is_chosen)
        readings = self._readings(candidates)
        subject = self.name if is_chosen else f"{self.name}, which is a {choice.kind} in the index"
        if not readings:
            date_format = f"its format, as in {option(self.name, 'date:%m/%Y')}, or " if choice.kind == "date" else ""
            raise TernError(
                f"Cannot read {subject}: {self._misfit(candidates)}. Correct it or leave it empty, or give "
                f"{date_format}{option(self.name, 'text')}."
            )
        if not choice.format and earlier_convention not in ("", EITHER_DECIMAL_MARK):
            self._check_meanings_stay(readings, earlier_convention)
        doubt = self._mixed_units(readings[0])
        if doubt and not is_chosen:
            raise TernError(
                f"Cannot read {subject}: {doubt}. Give {option(self.name, 'number')} to compare them regardless, or "
                f"{option(self.name, 'text')}."
            )
        if doubt:
            doubt = f"{self.name} is compared without regard to units: {doubt}"
        likely = self._without_far_fetched(readings)
        ambiguity = self._ambiguity(likely)
        if ambiguity and earlier_convention == EITHER_DECIMAL_MARK:
            earlier_convention = DECIMAL_COMMA if any("," in text for text in self.texts) else DECIMAL_POINT
            doubt = f"{self.name} is read as decimal numbers, as the index has it: {ambiguity}"
        for reading in readings:
            if reading.field_type.convention == earlier_convention:
                return self._described(reading, is_settled=True, doubt=doubt)
        if ambiguity and not (is_chosen and choice.kind == "number"):
            raise TernError(f"Cannot read {subject}: {ambiguity}.")
        if ambiguity:
            doubt = f"{self.name} is read with a decimal point: {ambiguity}"
        return self._described(likely[0], is_settled=len(likely) == 1, doubt=doubt, rivals=readings)

    def _check_meanings_stay(self, readings: list[_Reading], earlier_convention: str) -> None:
        """A column may change its convention, unless that gives a value another meaning than an index has for it."""
        if any(reading.field_type.convention == earlier_convention for reading in readings):
            return
        new_type, values, _ = readings[0]
        earlier_type = replace(new_type, convention=earlier_convention)
        for text, value in zip(self.texts, values, strict=True):
            if earlier_type.parse(text) not in (None, value):
                misfit = self._cited(self._first_misfit([earlier_type]))
                remedy = option(self.name, f"{new_type.kind}:{new_type.convention}")
                raise TernError(
                    f"Cannot read {self.name}: the index has it as {earlier_convention}, which {misfit} is not. "
                    f"Correct it, or give {remedy}, which makes {str(text)!r} {value}."
                )

    def _readings(self, candidates: list[FieldType]) -> list[_Reading]:
        return [reading for candidate in candidates if (reading := self._reading(candidate))]

    def _reading(self, field_type: FieldType) -> _Reading | None:
        values = []
        units = set()
        for text in self.texts:
            if field_type.kind == "number":
                value, unit = field_type.parse_amount(text) or (None, "")
                if value:  # 0 is the same in any unit
                    units.add(unit)
            else:
                value = field_type.parse(text)
            if value is None:
                return None
            values.append(value)
        return _Reading(field_type, values, units)

    def _without_far_fetched(self, readings: list[_Reading]) -> list[_Reading]:
        first, *others = readings
        if first.field_type.convention != DAY_FIRST:
            return readings
        likely = [first]
        for other in others:
            if not is_far_fetched(other.field_type.convention, self.texts, other.values, first.values):
                likely.append(other)
        return likely

    def _holds_codes(self) -> bool:
        """Whether digits under a name such as `zip`, `phone` or `category_ids` are no amounts.

        They are none if they stand in groups, as in 555 123 456 or 12,15; nor if JSON or Parquet has them as strings.
        """
        if not self.column.strings or not _CODE_NAME.search(self.name):
            return False
        if any(GROUPS_OF_DIGITS.fullmatch(text) for text in self.texts):
            return True
        return not self.column.has_cells and all(text.isdecimal() for text in self.texts)

    # What the summary says

    def _described(
        self, reading: _Reading, *, is_settled: bool, doubt: str = "", rivals: Sequence[_Reading] = ()
    ) -> FieldType:
        """`rivals` are the other readings that fit."""
        field_type = reading.field_type
        pairs = zip(self.texts, reading.values, strict=True)
        parsed = {text: value for text, value in pairs if not isinstance(text, RawValue)}
        remarks = []
        example = next((text for text, value in parsed.items() if not _is_plain(text, value)), None)
        if example is not None:
            convention = f"{field_type.convention}, so " if is_settled and field_type.convention else ""
            remarks.append(f"{convention}{example!r} is {parsed[example]}")
        for rival in rivals:
            if field_type.kind == "date" and rival.values != reading.values:
                convention = rival.field_type.convention
                remarks.append(f"if they are {convention}, give {option(self.name, f'date:{convention}')}")
        if marks := [repr(text) for text in self.column.strings if text not in parsed]:
            remarks.append(f"{abridge(marks)} as empty")
        if field_type.kind == "number" and not field_type.is_chosen and _may_be_serial_days(reading):
            remarks.append(f"if these are a spreadsheet's serial dates, give {option(self.name, 'date')}")
        return replace(field_type, is_settled=is_settled, remark="; ".join(remarks), doubt=doubt, parsed=parsed)

    def _text_because(self, reason: str) -> FieldType:
        return FieldType("text", doubt=f"{self.name} stays text: {reason}")

    def _text_that_fits_nothing(self) -> FieldType:
        """Says why, if at least half of the values look like numbers or dates."""
        sample = self.texts[:_SAMPLE_SIZE]
        for kind in ("date", "number"):
            candidates = candidate_types(Choice(kind), is_chosen=False)
            loose_candidates = candidate_types(Choice(kind), is_chosen=kind == "number")
            looks_so = sum(any(loose.parse(text) is not None for loose in loose_candidates) for text in sample)
            if 2 * looks_so < len(sample):
                continue
            misfit = self._first_misfit(candidates)
            if kind == "number" and misfit.isdecimal():
                return FieldType("text", remark=f"codes, such as {misfit!r:.60}")
            loose_readings = self._readings(loose_candidates)
            if loose_readings and not self._mixed_units(loose_readings[0]):
                remedy = f"{option(self.name, kind)} would take the numbers alone"
            else:
                remedy = f"Correct it or leave it empty, or confirm with {option(self.name, 'text')}"
            return self._text_because(f"{self._misfit(candidates)}. {remedy}")
        if any("\xa0" in text for text in sample):
            return FieldType("text", remark="no-break spaces are kept")
        return TEXT

    def _ambiguity(self, readings: list[_Reading]) -> str:
        """Names a value on which the readings disagree, and the options that settle it. Empty if they agree."""
        first, *others = readings
        if all(other.values == first.values for other in others):
            return ""
        place = next(p for p, value in enumerate(first.values) if any(other.values[p] != value for other in others))
        meanings = []
        for field_type, values, _ in readings:
            choice = option(self.name, f"{field_type.kind}:{field_type.convention}")
            meanings.append(f"{values[place]} with {choice}")
        return f"{self._cited(self.texts[place])} is ambiguous. It is {', or '.join(meanings)}"

    def _mixed_units(self, reading: _Reading) -> str:
        """Names the units, if there are several. A bare number goes with a currency; but is 0.2 beside 15% a fifth?"""
        units = distinct_units(reading.units)
        if "" in reading.units and not all(map(is_currency, units)):
            units.append("bare numbers")
        return f"it mixes {abridge(units)}" if len(units) > 1 else ""

    def _misfit(self, candidates: list[FieldType]) -> str:
        misfit = self._first_misfit(candidates)
        kind = candidates[0].kind
        if any(candidate.parse(misfit) is not None for candidate in candidates):
            return f"{self._cited(misfit)} is not written as the other {kind}s are"
        date_format = f" of the form {candidates[0].convention}" if len(candidates) == 1 and kind == "date" else ""
        return f"{self._cited(misfit)} is no {kind}{date_format}"

    def _first_misfit(self, candidates: list[FieldType]) -> str:
        """The first text that the candidate which reads the most of a sample cannot read."""
        sample = self.texts[: 10 * _SAMPLE_SIZE]
        best = max(candidates, key=lambda candidate: sum(candidate.parse(text) is not None for text in sample))
        return next(text for text in self.texts if best.parse(text) is None)

    def _cited(self, text: str) -> str:
        where = self.column.strings.get(text) or self.column.raw_values[text]
        return f"{str(text)!r:.60} ({where})"


def candidate_types(choice: Choice, is_chosen: bool) -> list[FieldType]:
    conventions = [choice.format] if choice.format else CONVENTIONS_BY_KIND[choice.kind]
    return [FieldType(choice.kind, convention, is_chosen=is_chosen) for convention in conventions]


def _is_plain(text: str, value: Any) -> bool:
    """Whether the text is written so like its value that the summary need not show the two."""
    if isinstance(value, bool):
        return True
    if isinstance(value, str):
        return text[:10] == value[:10]
    try:
        return bool(float(text) == value)
    except ValueError:
        return False


def _may_be_serial_days(reading: _Reading) -> bool:
    first_day, last_day = _RECENT_SERIAL_DAYS
    return reading.units == {""} and all(first_day <= value <= last_day for value in reading.values)
