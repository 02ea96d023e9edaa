"""Reads a date as people write it, such as 31/05/2024 or May 31, 2024 2:30 PM, once the order of its parts is known.

Babel gives the names of months. dateutil's parser is too lenient to tell which order fits a column: it swaps day and
month where the given order fails, and takes missing parts from today.
"""

import re
from collections.abc import Sequence
from datetime import UTC, date, datetime, time, timedelta
from functools import cache, lru_cache

from tern.data.kinds.numbers import to_ascii

DAY_FIRST = "day-first"
MONTH_FIRST = "month-first"
YEAR_FIRST = "year-first"
DATE_CONVENTIONS = (DAY_FIRST, MONTH_FIRST, YEAR_FIRST)

_LONGEST_DATE = 100  # in characters
_SPREADSHEET_EPOCH = datetime(1899, 12, 30)

# The languages whose names of months and weekdays are known. No month's name means another month in one of the others.
_LANGUAGES = "en de de_AT fr es es_MX it pt nl pl cs sv da nb fi ro hu tr el ru uk id".split()  # noqa: SIM905
_FILLERS = {"st", "nd", "rd", "th", "er", "of", "de", "del", "den", "г", "р", "r", "feira"}  # noqa: RUF001

_ISO_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}([T ][0-9]{2}:[0-9]{2}.*)?")
_DAY_AND_TIME = re.compile(
    r"""
    (?P<day>.+?)(?:t|,?\s+(?:(?:at|um|à|-)\s+)?|(?<=[a-z/][0-9]{4}):)  # SAS and web servers' logs put a colon
    (?P<hour>[0-9]{1,2})
    (?:[:.h](?P<minute>[0-9]{2})(?:[:.](?P<second>[0-9]{2}(?:[.,][0-9]+)?))?|(?=\s*[ap]\.?m))
    \s*(?:(?P<half>[ap])\.?\s?m\b\.?)?
    \s*(?P<zone>z|utc|[a-z]{2,4}t|mes?z|msk|wib|uhr|hrs|h)?  # not any word, which may be another language's PM
    \s*(?:(?P<offset>[-+][0-9]{1,2}(?::?[0-9]{2})?)\s*(?:[a-z]{3,4}|\([a-z\ ]+\)|\[[a-z_/]+\])?)?
    (?:\s+(?P<year>[0-9]{4}))?  # C's ctime writes the year last
    """,
    re.VERBOSE,
)
_YEAR_MONTH_DAY = re.compile(r"([0-9]{4})(?:[-/:年년]|\.) ?([0-9]{1,2})[-/:.月월] ?([0-9]{1,2})[.日일]?")
_YEAR_LAST_OR_SHORT = re.compile(r"([0-9]{1,2})([-/.]) ?([0-9]{1,2})\2 ?([0-9]{4}|[0-9]{2})\.?")
_WORD_OR_NUMBER = re.compile(r"[0-9]+|[^\W\d_]+")
_UNIX_TIME = re.compile(r"[0-9]{9,10}(\.[0-9]+)?|1[0-9]{12}")  # in seconds, or in milliseconds
_SERIAL = re.compile(r"[0-9]{5}([.,][0-9]+)?")


def parse_date(text: str, convention: str, *, is_known_date: bool = False) -> str | None:
    """The date as ISO text, or None if it is none in this convention, which may also be a format of `strptime`.

    A date that begins with its whole year, or that names its month, is the same in every convention. With
    `is_known_date`, the user has said that it is a date, so 20240531, a spreadsheet's 45443 and a Unix time are too.

    >>> parse_date("03/04/2024", DAY_FIRST), parse_date("May 31, 2024 2:30 PM", DAY_FIRST)
    ('2024-04-03', '2024-05-31T14:30:00')
    """
    if len(text) > _LONGEST_DATE:
        return None
    try:
        if convention not in DATE_CONVENTIONS:
            return _parse_by_format(text, convention)
        if is_known_date and _SERIAL.fullmatch(text):
            return _from_serial(float(text.replace(",", ".")))
        if is_known_date and _UNIX_TIME.fullmatch(text):
            seconds = float(text) / 1000 if len(text) == 13 and text.isdecimal() else float(text)
            return datetime.fromtimestamp(seconds, UTC).isoformat()
        if is_known_date and re.fullmatch(r"[0-9]{8}", text):
            return date.fromisoformat(text).isoformat()
        return _parse_iso(text) or _parse_written(to_ascii(text).lower(), convention)
    except ValueError:  # such as 30 February, or 25 o'clock
        return None


def is_far_fetched(convention: str, texts: Sequence[str], dates: Sequence[str], day_first: Sequence[str]) -> bool:
    """Whether nobody would read these texts as the ISO `dates` of that convention, since `day_first` fits them too.

    No country writes 03.04.2024 with the month first. And the year is not first in 31/05/24, 01/06/24 and 15/06/24,
    which it would scatter over decades. With dashes it often is first, and so may it be in a series such as 24/04/01.
    """
    if convention == MONTH_FIRST:
        differing = [text for text, one, other in zip(texts, dates, day_first, strict=True) if one != other]
        return bool(differing) and all(re.match(r"[0-9]+\.", text) for text in differing)
    if convention != YEAR_FIRST or any("-" in text[:8] for text in texts):
        return False
    if len({moment[:10] for moment in dates}) < 3 or all(moment[8:10] == "01" for moment in dates):
        return False
    return _span_in_years(dates) > max(10, 4 * _span_in_years(day_first))


def _span_in_years(dates: Sequence[str]) -> int:
    return int(max(dates)[:4]) - int(min(dates)[:4])


def _parse_iso(text: str) -> str | None:
    parts = _ISO_DATE.fullmatch(text)
    if not parts:
        return None
    try:
        return (datetime if parts[1] else date).fromisoformat(text).isoformat()
    except ValueError:  # it may have PM, or a zone's name
        return None


def _parse_by_format(text: str, date_format: str) -> str | None:
    try:
        moment = datetime.strptime(text, date_format)
    except ValueError:
        return _parse_iso(text)  # as a workbook's own dates, and those in an index, are written
    has_time = re.search("%[HIXc]", date_format)
    return moment.isoformat() if has_time else moment.date().isoformat()


def _from_serial(days: float) -> str:
    moment = _SPREADSHEET_EPOCH + timedelta(seconds=round(days * 24 * 60 * 60))
    return moment.date().isoformat() if days.is_integer() else moment.isoformat()


def _parse_written(text: str, convention: str) -> str | None:
    parts = _DAY_AND_TIME.fullmatch(text)
    day = _parse_day(f"{parts['day']} {parts['year'] or ''}".strip() if parts else text, convention)
    if day is None:
        return None
    return datetime.combine(day, _time_of(parts)).isoformat() if parts else day.isoformat()


def _time_of(parts: re.Match[str]) -> time:
    """A zone's name other than UTC is dropped, since names such as CST and IST each stand for several zones."""
    hour = int(parts["hour"])
    if parts["half"]:
        if hour > 12:
            raise ValueError(hour)
        hour = hour % 12 + (12 if parts["half"] == "p" else 0)
    offset = re.sub(r"^([-+])(\d(?::?\d\d)?)$", r"\g<1>0\2", parts["offset"] or "")  # +2 is +02
    if not offset and parts["zone"] in ("z", "utc", "gmt"):
        offset = "Z"
    return time.fromisoformat(f"{hour:02}:{parts['minute'] or '00'}:{parts['second'] or '00'}{offset}")


@lru_cache(maxsize=16_384)
def _parse_day(text: str, convention: str) -> date | None:
    if parts := _YEAR_MONTH_DAY.fullmatch(text):
        return date(*map(int, parts.groups()))
    parts = _YEAR_LAST_OR_SHORT.fullmatch(text)
    if not parts:
        return _parse_day_with_month_name(text)
    first, separator, middle, last = parts.groups()
    is_version = separator == "." and len(last) == 2 and (len(first + middle) < 4 or convention == MONTH_FIRST)
    if is_version:  # such as 1.2.10 or 10.13.12
        return None
    if convention == YEAR_FIRST:
        return date(_year(first), int(middle), int(last)) if len(first + middle + last) == 6 else None
    day, month = (first, middle) if convention == DAY_FIRST else (middle, first)
    return date(_year(last), int(month), int(day))


def _parse_day_with_month_name(text: str) -> date | None:
    tokens = [token for token in _WORD_OR_NUMBER.findall(text) if token not in _FILLERS]
    numbers = [token for token in tokens if token.isdecimal()]
    words = [token for token in tokens if not token.isdecimal()]
    if len(numbers) != 2 or len(words) not in (1, 2):
        return None
    day, year = reversed(numbers) if len(numbers[0]) == 4 else numbers
    if len(day) > 2 or len(year) not in (2, 4):
        return None
    months, weekdays = _calendar_names()
    if len(words) == 2 and words[0] not in weekdays:
        return None
    return date(_year(year), months[words[-1]], int(day)) if words[-1] in months else None


def _year(digits: str) -> int:
    """Two digits stand for 1950 to 2049. POSIX would put a photo of '65 in the future."""
    year = int(digits)
    if len(digits) > 2:
        return year
    return year + (2000 if year < 50 else 1900)


@cache
def _calendar_names() -> tuple[dict[str, int], set[str]]:
    """Each month's number by its names, and the names of the weekdays; in lower case, and without punctuation."""
    from babel.dates import get_day_names, get_month_names

    months = {}
    weekdays = set()
    for language in _LANGUAGES:
        for width in ("wide", "abbreviated"):
            for context in ("format", "stand-alone"):
                for number, name in get_month_names(width, context, language).items():
                    months[name.lower().rstrip(".")] = number
                for name in get_day_names(width, context, language).values():
                    weekdays.add(_WORD_OR_NUMBER.findall(name.lower())[0])
    return months | {"mrz": 3}, weekdays  # as Excel abbreviates März
