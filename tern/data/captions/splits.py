"""The names that splits go by."""

import re

from tern.errors import TernError

_SPELLINGS = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "testall"), "test"),
}


def parse_split(where: str, name: str) -> str | None:
    """The split that a field names; None if it is empty."""
    if name and name.lower() not in _SPELLINGS:
        raise TernError(f"{where}: {name!r} is not a split. Use one of {', '.join(_SPELLINGS)}.")
    return _SPELLINGS.get(name.lower())


def split_in_name(name: str) -> str | None:
    """The one split that a file's or folder's name mentions.

    >>> split_in_name("captions_val2017.json"), split_in_name("contest.csv")
    ('val', None)
    """
    splits = {_SPELLINGS[word] for word in re.findall("[a-z]+", name.lower()) if word in _SPELLINGS}
    return splits.pop() if len(splits) == 1 else None
