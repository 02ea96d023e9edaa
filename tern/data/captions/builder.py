"""Gathers what a reader finds, and applies the rules that hold for every layout."""

import logging
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from tern.data.captions.splits import parse_split
from tern.data.collection import CaptionedImage
from tern.errors import TernError, abridge

log = logging.getLogger(__name__)

MAX_CAPTION_CHARACTERS = 100_000
MAX_NAME_CHARACTERS = 1_000

# JSON's escapes can spell NUL and half a surrogate pair, which neither file systems nor tokenizers take.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


@dataclass(slots=True)
class _Entry:
    split: str | None
    file: str | None
    size: tuple[int, int] | None
    captions: list[str] = field(default_factory=list)
    caption_ids: list[str] = field(default_factory=list)


class CollectionBuilder:
    """Collects and checks the images and captions that readers find. `where` is a file and line, for messages."""

    def __init__(self, source: Path) -> None:
        self._source = source
        self._entries: dict[str, _Entry] = {}
        self._caption_ids: set[str] = set()
        self._skipped: defaultdict[str, list[str]] = defaultdict(list)

    def add_image(
        self,
        where: str,
        image_id: object,
        *,
        split: object = None,
        file: object = None,
        size: tuple[object, object] = (None, None),
    ) -> str:
        """Add an image, or fill in the split, file or size of one that was added before. Returns its id."""
        name = _text(where, "image id", image_id)
        if not name:
            raise TernError(f"{where}: an image has no id. Give it one, or remove it.")
        new = _Entry(
            split=parse_split(where, _text(where, "split", split)),
            file=_text(where, "file name", file).replace("\\", "/") or None,
            size=_size(where, *size),
        )
        entry = self._entries.setdefault(name, new)
        if entry.split and new.split and entry.split != new.split:
            raise TernError(f"{where}: image {name} is in both {entry.split} and {new.split}. Keep it in one split.")
        if entry.file and new.file and entry.file != new.file:
            raise TernError(f"{where}: image {name} is both {entry.file} and {new.file}. Give each photo its own id.")
        entry.split = entry.split or new.split
        entry.file, entry.size = entry.file or new.file, entry.size or new.size
        return name

    def add_caption(self, where: str, image_id: object, caption: object, caption_id: object = None) -> None:
        """Add a caption to an image that is already listed."""
        name = _text(where, "image id", image_id)
        text = _text(where, "caption", caption, MAX_CAPTION_CHARACTERS)
        entry = self._entries.get(name)
        if entry is None:
            self._skipped["captions that name no listed image"].append(f"{name or 'none'} ({where})")
        elif not text:
            self._skipped["empty captions"].append(f"{name} ({where})")
        else:
            own_id = _text(where, "caption id", caption_id) or f"{name}#{len(entry.captions)}"
            if own_id in self._caption_ids:
                raise TernError(f"{where}: caption id {own_id} is used twice. Give each caption its own id.")
            self._caption_ids.add(own_id)
            entry.captions.append(text)
            entry.caption_ids.append(own_id)

    def build(self) -> tuple[CaptionedImage, ...]:
        """The usable images, in the order they were first listed. What is left out is reported."""
        has_splits = any(entry.split for entry in self._entries.values())
        images = []
        for name, entry in self._entries.items():
            if not entry.captions:
                self._skipped["images without captions"].append(name)
            elif has_splits and not entry.split:
                self._skipped["images that are in no split"].append(name)
            else:
                images.append(
                    CaptionedImage(
                        id=name,
                        captions=tuple(entry.captions),
                        caption_ids=tuple(entry.caption_ids),
                        split=entry.split,
                        file=entry.file,
                        size=entry.size,
                    )
                )
        for kind, names in self._skipped.items():
            log.warning("Skipped %s (%s): %s.", kind, f"{len(names):,}", abridge(names))
        if not images:
            raise TernError(f"{self._source} holds no image with a caption. Check that it is the right file.")
        return tuple(images)


def _text(where: str, role: str, value: object, limit: int = MAX_NAME_CHARACTERS) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise TernError(f"{where}: the {role} is a {type(value).__name__}. Write it as text.")
    if len(value) > limit:
        raise TernError(f"{where}: the {role} has {len(value):,} characters. Shorten it to {limit:,}.")
    if not value.isprintable() and (stray := _NOT_TEXT.search(value)):
        raise TernError(f"{where}: the {role} holds {stray[0]!a}, which is not text. Remove it.")
    return value.strip()


def _size(where: str, width: object, height: object) -> tuple[int, int] | None:
    if not (width and height):
        return None
    sides = re.fullmatch(r"(\d{1,9})(?:\.0*)? +(\d{1,9})(?:\.0*)?", f"{width} {height}".strip())
    if not sides:
        raise TernError(f"{where}: the size {width!s:.20} by {height!s:.20} is not in whole pixels. Mend it.")
    size = int(sides[1]), int(sides[2])
    return size if all(size) else None  # exporters write 0 for "unknown"
