"""Finds the folder that holds a source's photos, and each photo in it, even if the source's spelling differs."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from tern.data.layout.name_matching import dropped_folder, look_alikes, match_names
from tern.data.layout.overrides import Overrides
from tern.data.layout.photo_lists import photos_in_cell
from tern.data.layout.records import Record
from tern.data.layout.splits import first_split_in, split_in_name
from tern.io.packed import file_on_disk, is_present
from tern.io.photo_files import find_photos, is_photo_name, is_visible, visible_files

log = logging.getLogger(__name__)

_SAMPLE_SIZE = 50
_MAX_DEPTH = 3  # limits the search below the captions' folder, which may be a whole home directory
_PHOTO_FOLDER = re.compile(r"image|img|photo|picture|flicke?r8k_dataset|(train|val)20\d\d", re.IGNORECASE)
# Such a name says nothing of what the photos show, so the folder may stand for any that a source names.
_NEUTRAL_FOLDER = re.compile(
    r"(image|img|photo|picture|pic|foto|download|upload|file|asset)s?|downloaded|media|data", re.IGNORECASE
)
_CAPTION_FOLDER = re.compile(r"annotations?|captions?|\w*precomp|flickr8k_text", re.IGNORECASE)


@dataclass(frozen=True)
class PhotoRoot:
    """The photos' folder, and the paths and splits found there. `files` and `splits` are keyed by image id."""

    folder: Path | None = None  # None if no photos were found
    is_packed: bool = False  # the photos are inside the shards in that folder
    files: Mapping[str, str] = field(default_factory=dict, repr=False)  # paths that differ from the source's
    splits: Mapping[str, str] = field(default_factory=dict, repr=False)  # only if the folders' names give them
    # Maps (id, split) to a new id, for a photo whose name an earlier photo has in another split's folder.
    namesakes: Mapping[tuple[str, str | None], str] = field(default_factory=dict, repr=False)


@dataclass(slots=True)
class _Wanted:
    """An image whose photo is looked for."""

    id: str
    file: str | None
    split: str | None
    has_text: bool = False


def subfolders(folder: Path) -> list[Path]:
    """The visible folders directly in `folder`."""
    return sorted(path for path in folder.glob("[!_]*/") if path.is_dir() and is_visible(path.name))


class PhotoSearch:
    """Searches the folder that the user has `given`, or else near `home`, to which the source's paths are relative."""

    def __init__(self, home: Path, given: Path | None, *, keeps_folders: bool = False) -> None:
        self.home = home
        self.given = given
        self.keeps_folders = keeps_folders
        self._listings: dict[Path, list[str]] = {}

    def are_on_disk(self, names: Sequence[object]) -> bool:
        """Whether most of these names lead to photos."""
        wanted = {name: name.replace("\\", "/") for name in photos_in_cell(list(names)) if isinstance(name, str)}
        folders = [self.given] if self.given else self._folders_worth_walking()
        return any(2 * len(match_names([wanted], self._photos_in(folder))) > len(wanted) for folder in folders)

    def find_root(self, records: Iterable[Record], overrides: Overrides, *, may_give_splits: bool) -> PhotoRoot:
        """Where the photos of these records are. Some may be missing."""
        images, namesakes = self._distinct_images(records)
        if not overrides.is_catalogue:
            # Ignore the images that training and evaluation will skip. With groups, an image needs no text of its own.
            if any(image.split for image in images):
                images = [image for image in images if image.split]
            if not overrides.group_field:
                images = [image for image in images if image.has_text]
        if not images:
            return PhotoRoot(namesakes=namesakes)
        root = self._locate_repeated(images) if overrides.is_catalogue else self._locate(images)
        files = {
            image.id: root.files[image.id] for image in images if root.files.get(image.id, image.file) != image.file
        }
        splits = _splits_by_folder(images, root) if may_give_splits else {}
        return replace(root, files=files, splits=splits, namesakes=namesakes)

    def _distinct_images(self, records: Iterable[Record]) -> tuple[list[_Wanted], dict[tuple[str, str | None], str]]:
        """The distinct images that the records list, and the value for `PhotoRoot.namesakes`."""
        images: dict[str, _Wanted] = {}
        namesakes: dict[tuple[str, str | None], str] = {}
        for record in records:
            image = images.get(namesakes.get((record.image_id, record.split), record.image_id))
            if image is None:
                if not (record.lists_image and record.image_id):
                    continue
                image = images[record.image_id] = _Wanted(record.image_id, record.file, record.split)
            elif image.split != record.split and image.id == image.file == record.file:
                second = self._in_split_folder(image.id, record.split)
                if second and self._in_split_folder(image.id, image.split):
                    namesakes[image.id, record.split] = second
                    image = images.setdefault(second, _Wanted(second, record.file, record.split))
            image.file = image.file or record.file
            image.split = image.split or record.split
            image.has_text = image.has_text or any(record.captions) or bool(record.negatives)
        return list(images.values()), namesakes

    def _locate_repeated(self, images: list[_Wanted]) -> PhotoRoot:
        """Locate each distinct photo once. Products may share a photo, and `match_names` drops repeated names."""
        keys = [(image.file, image.split) if image.file else image.id for image in images]
        distinct = dict(zip(keys, images, strict=True))
        root = self._locate(list(distinct.values()))
        found = {key: root.files[image.id] for key, image in distinct.items() if image.id in root.files}
        return replace(
            root, files={image.id: found[key] for key, image in zip(keys, images, strict=True) if key in found}
        )

    def _locate(self, images: list[_Wanted]) -> PhotoRoot:
        """Locate the photos in their splits' folders, or by their names alone, whichever finds more."""
        files = {}
        for image in images:
            if file := self._in_split_folder(image.file, image.split):
                files[image.id] = file
        by_split = PhotoRoot(self._split_folders[0], files=files)
        if len(files) == len(images):
            return by_split
        by_name = self._locate_by_name(images)
        if not files or len(files) < sum(_is_found(image, by_name) for image in images):
            return by_name
        return by_split

    def _in_split_folder(self, file: str | None, split: str | None) -> str | None:
        """The path in the split's folder, such as val/0.jpg, if it exists. Each split may have its own 0.jpg."""
        root, folders = self._split_folders
        if split not in folders or not file or "/" in file:
            return None
        path = f"{folders[split]}/{file}"
        return path if is_present(root / path) and not is_present(root / file) else None

    @cached_property
    def _split_folders(self) -> tuple[Path, dict[str | None, str]]:
        """The first folder that has a subfolder for each of several splits, and the subfolders' names by split."""
        nearest = (self.given, self.home, self.home.resolve().parent)
        for place in [self.given] if self.given else self._nearby_folders():
            if place in nearest or self._looks_like_photo_folder(place):
                names = [folder.name for folder in subfolders(place) if split_in_name(folder.name)]
                by_split = {split_in_name(name): name for name in names}
                if len(by_split) == len(names) > 1:
                    return place, by_split
        return self.home, {}

    def _locate_by_name(self, images: list[_Wanted]) -> PhotoRoot:
        sample = [image.file for image in images[:: max(1, len(images) // _SAMPLE_SIZE)]]
        if any(file and file_on_disk(self.home / file) != self.home / file for file in sample):
            return PhotoRoot(self.home)  # the source lists paths into shards
        folders = [self.given] if self.given else self._nearby_folders()
        counts = {folder: sum(is_present(folder / file) for file in sample if file) for folder in folders}
        # Take the first folder with at least half the best count, or a few missing photos would favour thumbnails/.
        best = next(folder for folder in folders if 2 * counts[folder] >= max(counts.values()))
        if counts[best] == len(sample) and all(image.file and image.file.isascii() for image in images):
            return PhotoRoot(best)
        return self._match_loosely(images, best if self.given or counts[best] else None)

    def _match_loosely(self, images: list[_Wanted], best: Path | None) -> PhotoRoot:
        """Match names that lack a suffix or a folder, have an extra folder, or encode their accents differently.

        `best` is the folder that is known to hold some of the photos, or None.
        """
        wanted = {image.id: image.file or image.id for image in images}
        folders = [best] if best else self._folders_worth_walking()
        if best and not self.given and (split_in_name(best.name) or not self._looks_like_photo_folder(best)):
            folders.append(self.home)  # `best` may be one of several folders, as train/ or shoes/ are
        matches = {folder: self._match_in(folder, wanted) for folder in folders}
        if self.home in matches and self.home != folders[0] and 2 * len(matches[self.home]) <= len(wanted):
            del matches[self.home]  # a few matching names somewhere below `home` are a coincidence
        folder = max(matches, key=lambda candidate: len(matches[candidate]))
        _point_out_look_alikes(wanted, self._photos_in(folder), matches[folder])
        return PhotoRoot(folder, files=matches[folder]) if matches[folder] else PhotoRoot(best)

    def _match_in(self, folder: Path, wanted: dict[str, str]) -> dict[str, str]:
        """Folders are not dropped at will where something shows which of a name's folders `folder` stands for.

        If shoes/a.jpg is there, or with `keeps_folders`, hats/1.jpg is not 1.jpg. If `folder` is train_images,
        test_images/1.jpg is not in it, unless the user gave that folder. The folders of a URL are the server's.
        """
        matches = match_names([wanted], self._photos_in(folder))
        dropped = {
            image_id: dropped_folder(wanted[image_id], file)
            for image_id, file in matches.items()
            if "/" in wanted[image_id] and "://" not in wanted[image_id]
        }
        stands_for = {name for image_id, name in dropped.items() if "/" in matches[image_id]}
        own_name = (folder.name or folder.resolve().name).casefold()
        is_telling_guess = folder not in (self.given, self.home) and not _NEUTRAL_FOLDER.fullmatch(folder.name)
        if self.keeps_folders or is_telling_guess or own_name in dropped.values():
            stands_for.add(own_name)
        if not stands_for:
            return matches
        stands_for.add(None)
        return {image_id: file for image_id, file in matches.items() if dropped.get(image_id) in stands_for}

    def _nearby_folders(self) -> list[Path]:
        """The folders near `home` that may hold the photos, likeliest first."""
        roots = [self.home]
        if _CAPTION_FOLDER.fullmatch(self.home.resolve().name):
            roots.append(self.home.resolve().parent)
        below = [folder for root in roots for folder in subfolders(root)]
        return roots + sorted(below, key=lambda folder: not _PHOTO_FOLDER.search(folder.name))

    def _folders_worth_walking(self) -> list[Path]:
        """The nearby folders that look like photo folders, then `home`, then those such as downloads/."""
        nearby = self._nearby_folders()
        likely = [folder for folder in nearby if self._looks_like_photo_folder(folder)]
        neutral = [folder for folder in subfolders(self.home) if _NEUTRAL_FOLDER.fullmatch(folder.name)]
        return list(dict.fromkeys([*likely, self.home, *neutral]))

    def _looks_like_photo_folder(self, folder: Path) -> bool:
        holds_photos = folder == self.home and any(is_photo_name(path.name) for path in folder.iterdir())
        return holds_photos or bool(_PHOTO_FOLDER.search(folder.name))

    def _photos_in(self, folder: Path) -> list[str]:
        if folder not in self._listings:
            is_shallow = folder == self.home or _NEUTRAL_FOLDER.fullmatch(folder.name)
            if is_shallow and folder != self.given and not self._looks_like_photo_folder(folder):
                self._listings[folder] = list(filter(is_photo_name, visible_files(folder, _MAX_DEPTH)))
            else:
                self._listings[folder] = find_photos(folder)
        return self._listings[folder]


def _is_found(image: _Wanted, root: PhotoRoot) -> bool:
    file = root.files.get(image.id, image.file)
    return is_present(root.folder / file) if root.folder and file else False


def _splits_by_folder(images: list[_Wanted], root: PhotoRoot) -> dict[str, str]:
    """Take the images' splits from their folders' names, if the source gives none.

    Every photo must be in a folder that is named for a split, since train/ beside boat/ is a kind of vehicle.
    """
    if any(image.split for image in images):
        return {}
    splits: dict[str, str] = {}
    without_folder = []
    for image in images:
        folders = (root.files.get(image.id, image.file) or "").split("/")[:-1]
        if not folders:
            without_folder.append(image)
        elif split := first_split_in(folders):
            splits[image.id] = split
        else:
            return {}
    # A photo that was not found may have a bare name. One that exists outside the folders rules them out.
    if len(set(splits.values())) < 2 or any(_is_found(image, root) for image in without_folder):
        return {}
    return splits


def _point_out_look_alikes(wanted: dict[str, str], offered: list[str], found: dict[str, str]) -> None:
    """Warn of unused files that are named like missing photos. They are not taken: one may be a mask or thumbnail."""
    missing = {image_id: name for image_id, name in wanted.items() if image_id not in found}
    alike = look_alikes(missing, set(offered) - set(found.values())) if missing else {}
    if alike:
        image_id, file = next(iter(alike.items()))
        log.warning(
            "Missing photos may be there under another path, %d in all: is %s perhaps %s? "
            "If so, write those paths in the captions, or point `images` at their folder.",
            len(alike),
            wanted[image_id],
            file,
        )
