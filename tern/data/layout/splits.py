"""The spellings of train, val and test, in a field or in the name of a file or folder."""

import re

from tern.errors import TernError

_SPELLINGS = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "testall"), "test"),
}


def is_split(name: str) -> bool:
    return name.lower() in _SPELLINGS


def parse_split(where: str, name: str) -> str | None:
    """The split that a field names; None if it is empty."""
    if name and not is_split(name):
        raise TernError(f"{where}: {name!r} is not a split. Use one of {', '.join(_SPELLINGS)}.")
    return _SPELLINGS.get(name.lower())


def split_among(where: str, tags: list[str]) -> str | None:
    """The split that one of an image's tags names, if any does."""
    splits = sorted({_SPELLINGS[tag.strip().lower()] for tag in tags if is_split(tag.strip())})
    if len(splits) > 1:
        raise TernError(f"{where}: the image is tagged as both {' and '.join(splits)}. Keep it in one split.")
    return splits[0] if splits else None


def split_in_name(name: str) -> str | None:
    """The one split that a file's or folder's name mentions.

    >>> split_in_name("captions_val2017.json"), split_in_name("contest.csv")
    ('val', None)
    """
    splits = {_SPELLINGS[word] for word in re.findall("[a-z]+", name.lower()) if word in _SPELLINGS}
    return splits.pop() if len(splits) == 1 else None


def first_split_in(names: list[str]) -> str | None:
    """The split of the first name that mentions one."""
    return next(filter(None, map(split_in_name, names)), None)


def without_splits(name: str) -> str:
    """The name in lower case, without the words that name splits."""
    return re.sub("[a-z]+", lambda word: "" if is_split(word[0]) else word[0], name.lower())
