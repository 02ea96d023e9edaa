"""Finds the folder that holds a collection's photos, and each photo in it."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

from tern.data.captions.names import match_names
from tern.data.captions.splits import split_in_name
from tern.data.collection import CaptionedImage, Collection
from tern.io.packed import holder, is_present
from tern.io.photo_files import find_photos, is_photo_name, is_visible, visible_files

log = logging.getLogger(__name__)

_SAMPLE = 50
_DEPTH = 3  # of a search below the captions' own folder, which may be a whole home directory
_PHOTO_FOLDER = re.compile(r"image|img|photo|picture|flicke?r8k_dataset|(train|val)20\d\d", re.IGNORECASE)
_CAPTION_FOLDER = re.compile(r"annotations?|captions?|\w*precomp|flickr8k_text", re.IGNORECASE)


def subfolders(folder: Path) -> list[Path]:
    """The visible folders directly in `folder`."""
    return sorted(path for path in folder.glob("[!_]*/") if path.is_dir() and is_visible(path.name))


class PhotoSearch:
    """Looks in the folder that the user has `given`, or else near `home`, from where the captions' paths start."""

    def __init__(self, home: Path, given: Path | None) -> None:
        self.home, self.given, self._offered = home, given, cache(self._list)

    def are_on_disk(self, names: Sequence[object]) -> bool:
        """Whether most of these names lead to photos."""
        wanted = {name: name.replace("\\", "/") for name in names if isinstance(name, str)}
        places = [self.given] if self.given else self._likely_places()
        return any(2 * len(match_names([wanted], self._offered(place))) > len(wanted) for place in places)

    def attach(self, images: tuple[CaptionedImage, ...]) -> Collection:
        """The images with their photos' folder. Missing photos are allowed."""
        root = self._split_folders[0]
        placed = {image.id: own for image in images if (own := self.in_split_folder(image.file or "", image.split))}
        if len(placed) < len(images):
            usual = self._by_names(images)
            if not placed or len(placed) < sum(is_present(usual.photo(image) or root) for image in usual.images):
                return usual
        located = tuple(replace(image, file=placed.get(image.id, image.file)) for image in images)
        return Collection(images=located, photo_folder=root)

    def in_split_folder(self, file: str, split: str | None) -> str | None:
        """val/0.jpg for 0.jpg, if there is such a photo. Each split's folder may have a 0.jpg of its own."""
        root, folders = self._split_folders
        placed = f"{folders[split]}/{file}" if split in folders and file and "/" not in file else None
        return placed if placed and is_present(root / placed) and not is_present(root / file) else None

    @cached_property
    def _split_folders(self) -> tuple[Path, dict[str | None, str]]:
        """The first place that has a folder for each of several splits, and their names."""
        near = (self.given, self.home, self.home.resolve().parent)
        places = [self.given] if self.given else self._usual_places()
        for place in (place for place in places if place in near or self._is_photo_folder(place)):
            names = [folder.name for folder in subfolders(place) if split_in_name(folder.name)]
            if len({*map(split_in_name, names)}) == len(names) > 1:
                return place, {split_in_name(name): name for name in names}
        return self.home, {}

    def _by_names(self, images: tuple[CaptionedImage, ...]) -> Collection:
        sample = [image.file for image in images[:: max(1, len(images) // _SAMPLE)]]
        if any(file and holder(self.home / file) != self.home / file for file in sample):
            return Collection(images=images, photo_folder=self.home)
        places = [self.given] if self.given else self._usual_places()
        counts = {place: sum(is_present(place / file) for file in sample if file) for place in places}
        # A few missing photos must not hand the choice to masks/ or thumbnails/.
        best, present = next(item for item in counts.items() if 2 * item[1] >= max(counts.values()))
        if present == len(sample) and all(image.file and image.file.isascii() for image in images):
            return Collection(images=images, photo_folder=best)
        # Names may lack a suffix or a folder, have a folder too many, or spell their accents another way.
        wanted = {image.id: image.file or image.id for image in images}
        searched = [best] if self.given or present else self._likely_places()
        if present and not self.given and (split_in_name(best.name) or not self._is_photo_folder(best)):
            searched.append(self.home)  # `best` may be one of several folders, as train/ or shoes/ are
        matches = {place: match_names([wanted], self._offered(place)) for place in searched}
        if searched[-1] == self.home != searched[0] and 2 * len(matches[self.home]) <= len(wanted):
            del matches[self.home]  # a few namesakes somewhere below are chance
        folder = max(matches, key=lambda place: len(matches[place]))
        if not (files := matches[folder]):
            return Collection(images=images, photo_folder=best if self.given or present else None)
        _point_out_look_alikes(wanted, self._offered(folder), files)
        located = tuple(replace(image, file=files.get(image.id, image.file)) for image in images)
        return Collection(images=located, photo_folder=folder)

    def _usual_places(self) -> list[Path]:
        """The folders near `home` that may hold the photos, likeliest first."""
        home = self.home
        roots = [home, home.resolve().parent] if _CAPTION_FOLDER.fullmatch(home.resolve().name) else [home]
        below = [folder for root in roots for folder in subfolders(root)]
        return roots + sorted(below, key=lambda folder: not _PHOTO_FOLDER.search(folder.name))

    def _likely_places(self) -> list[Path]:
        """Those that look like photo folders, and so are worth walking; and last `home`, if it is not one of them."""
        named = [place for place in self._usual_places() if self._is_photo_folder(place)]
        return named if self.home in named else [*named, self.home]

    def _is_photo_folder(self, folder: Path) -> bool:
        holds_photos = folder == self.home and any(is_photo_name(path.name) for path in folder.iterdir())
        return holds_photos or bool(_PHOTO_FOLDER.search(folder.name))

    def _list(self, place: Path) -> list[str]:
        if place == self.home != self.given and not self._is_photo_folder(place):
            return list(filter(is_photo_name, visible_files(place, _DEPTH)))
        return find_photos(place)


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
