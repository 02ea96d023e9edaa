"""The form of a field's typed values, which readers, indexes and exports share."""

LARGEST_EXACT_INTEGER = 2**53  # of float64, in which numbers are compared, and in which JSON readers hold them


def is_day(iso_date: str) -> bool:
    """Whether a date has no time of day.

    >>> is_day("2024-05-31"), is_day("2024-05-31T00:00:00")
    (True, False)
    """
    return len(iso_date) <= len("YYYY-MM-DD")
