"""Turns the bounds of a condition on dates, which are ISO text, into the moments that a database compares."""

from bisect import bisect_left
from datetime import datetime, timedelta

from tern.index.fields import SortKey

_MICROSECOND = timedelta(microseconds=1)  # the finest step of a date, in Python and in the databases
_MOMENTS = range((datetime.max - datetime.min) // _MICROSECOND + 1)


def first_moment_from(key: SortKey) -> datetime | None:
    """The first moment whose ISO text sorts at `key` or after it, if any does. The key need not be a valid date.

    >>> first_moment_from(b"2023-02-31").isoformat()
    '2023-03-01T00:00:00'
    """
    position = bisect_left(_MOMENTS, key, key=lambda count: _moment(count).isoformat().encode())
    return _moment(position) if position < len(_MOMENTS) else None


def _moment(microseconds: int) -> datetime:
    return datetime.min + microseconds * _MICROSECOND
