"""Finds the folder that holds a collection's photos, and each photo in it."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tern.data.captions.layouts import subfolders
from tern.data.captions.names import match_names
from tern.data.captions.records import is_photo_name
from tern.data.collection import CaptionedImage, Collection
from tern.io.photos import find_photos

log = logging.getLogger(__name__)

_SAMPLE = 50
_PHOTO_FOLDER = re.compile(r"image|img|photo|picture|flicke?r8k_dataset|(train|val)20\d\d", re.IGNORECASE)
_CAPTION_FOLDER = re.compile(r"annotations?|captions?|\w*precomp|flickr8k_text", re.IGNORECASE)


def attach_photos(images: tuple[CaptionedImage, ...], home: Path, given: Path | None) -> Collection:
    """The images with their photos' folder: `given`, or one near the captions' `home`. Missing photos are allowed."""
    sample = images[:: max(1, len(images) // _SAMPLE)]
    places = [given] if given else _usual_places(home)
    counts = {place: _count_present(place, sample) for place in places}
    # A few missing photos must not hand the choice to masks/ or thumbnails/.
    best, present = next(item for item in counts.items() if 2 * item[1] >= max(counts.values()))
    if present == len(sample) and all(image.file and image.file.isascii() for image in images):
        return Collection(images=images, photo_folder=best)
    # Names may lack a suffix or a folder, have a folder too many, or spell their accents another way.
    wanted = {image.id: image.file or image.id for image in images}
    searched = [best] if given or present else [place for place in places if _is_photo_folder(place, home)]
    offered = {place: find_photos(place) for place in searched}
    matches = {place: match_names([wanted], offered[place]) for place in searched}
    folder = max(matches, key=lambda place: len(matches[place]), default=best)
    if not (files := matches.get(folder)):
        return Collection(images=images, photo_folder=best if given or present else None)
    _point_out_look_alikes(wanted, offered[folder], files)
    located = tuple(replace(image, file=files.get(image.id, image.file)) for image in images)
    return Collection(images=located, photo_folder=folder)


def _point_out_look_alikes(wanted: dict[str, str], offered: list[str], files: dict[str, str]) -> None:
    """Warn of unused files that are named like missing photos. They are not taken: one may be a mask or thumbnail."""
    missing = {image_id: name for image_id, name in wanted.items() if image_id not in files}
    if missing and (alike := match_names([missing], set(offered) - set(files.values()))):
        image_id, name = next(iter(alike.items()))
        log.warning(
            "Missing photos may be there under another path, %d in all: is %s perhaps %s? "
            "If so, write those paths in the captions.",
            *(len(alike), wanted[image_id], name),
        )


def _usual_places(home: Path) -> list[Path]:
    """The folders near `home` that may hold the photos, likeliest first."""
    roots = [home, home.resolve().parent] if _CAPTION_FOLDER.fullmatch(home.resolve().name) else [home]
    below = [folder for root in roots for folder in subfolders(root)]
    return roots + sorted(below, key=lambda folder: not _PHOTO_FOLDER.search(folder.name))


def _count_present(folder: Path, images: Sequence[CaptionedImage]) -> int:
    # Unlike Path.is_file, this answers False for a name that is too long or a folder that is closed to us.
    return sum(os.path.isfile(folder / image.file) for image in images if image.file)  # noqa: PTH113


def _is_photo_folder(folder: Path, home: Path) -> bool:
    """Whether `folder` looks like a photo folder, and so is worth walking: `home` may be a whole home directory."""
    holds_photos = folder == home and any(is_photo_name(path.name) for path in folder.iterdir())
    return holds_photos or bool(_PHOTO_FOLDER.search(folder.name))
