"""The names that splits go by."""

import re
from dataclasses import replace

from tern.data.collection import Collection
from tern.errors import TernError
from tern.io.packed import is_present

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


def split_in_name(name: str) -> str | None:
    """The one split that a file's or folder's name mentions.

    >>> split_in_name("captions_val2017.json"), split_in_name("contest.csv")
    ('val', None)
    """
    splits = {_SPELLINGS[word] for word in re.findall("[a-z]+", name.lower()) if word in _SPELLINGS}
    return splits.pop() if len(splits) == 1 else None


def without_splits(name: str) -> str:
    return re.sub("[a-z]+", lambda word: "" if is_split(word[0]) else word[0], name.lower())


def split_by_folders(collection: Collection) -> Collection:
    """Where the captions give no splits, the photos' folders do, if each photo lies in one that is named for a split.

    All must, since train/ beside boat/ is a kind of vehicle.
    """
    if collection.has_splits:
        return collection
    folders = [(image.file or "").split("/")[:-1] for image in collection.images]
    splits = [next(filter(None, map(split_in_name, own)), None) for own in folders]
    found = {split for split, own in zip(splits, folders, strict=True) if own}
    # A photo that was not found may have a bare name. One that lies beside the folders speaks against them.
    bare = (collection.photo(image) for image, own in zip(collection.images, folders, strict=True) if not own)
    if None in found or len(found) < 2 or any(photo and is_present(photo) for photo in bare):
        return collection
    images = (replace(image, split=split) for image, split in zip(collection.images, splits, strict=True))
    return replace(collection, images=tuple(images))
