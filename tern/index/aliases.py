"""Aliases for ids that are absolute paths of photos, which would tell the public how the machine's folders are named.

An alias is the hash by which the index looks an id up, so it needs no table and is the same in every worker.
"""

import re

from tern.index.gallery import Gallery
from tern.index.segment_files import id_hashes
from tern.io.photo_files import is_photo_name

_ALIAS = re.compile(r"photo-[0-9a-f]{16}")
_ABSOLUTE = re.compile(r"([A-Za-z]:)?[/\\]|file:")  # the start of a path, on any system


def public_id(image_id: str) -> str:
    """
    >>> [public_id(image_id)[:6] for image_id in ("/home/ann/1.jpg", "C:/Ann/1.jpg", "ann/1.jpg", "/shoes/17")]
    ['photo-', 'photo-', 'ann/1.', '/shoes']
    """
    if not (_ABSOLUTE.match(image_id) and is_photo_name(image_id)):
        return image_id
    return f"photo-{int(id_hashes([image_id])[0]):016x}"


def resolve_alias(given: str, images: Gallery) -> str:
    """The id that has this alias. Anything else is returned as it is."""
    if not _ALIAS.fullmatch(given):
        return given
    return images.id_of_alias(given) or given


def hash_of_alias(alias: str) -> int:
    return int(alias.removeprefix("photo-"), 16)
