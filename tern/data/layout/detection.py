"""`detect`: finds the files of a data set that hold its records, identifies their format, and returns a Layout."""

import gc
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path

from tern.data.collection import SPLITS
from tern.data.json_text import read_json_file
from tern.data.layout.containers import Detected
from tern.data.layout.containers.coco import ID_ARRAYS, detect_coco, detect_id_arrays, is_coco
from tern.data.layout.containers.column_files import DATASET_DESCRIPTIONS, arrow_shards
from tern.data.layout.containers.flickr import detect_token_file, is_token_text
from tern.data.layout.containers.json_records import detect_json_records
from tern.data.layout.containers.karpathy import detect_karpathy, is_karpathy
from tern.data.layout.containers.parquet import detect_parquet
from tern.data.layout.containers.photo_folder import detect_photo_folder
from tern.data.layout.containers.scan import CAPS_SUFFIX, detect_scan, without_test_subset
from tern.data.layout.containers.sidecars import detect_sidecars, find_sidecars, has_text_files
from tern.data.layout.containers.tables import detect_table, detect_workbook
from tern.data.layout.containers.webdataset import detect_webdataset
from tern.data.layout.field_types import detect_field_types
from tern.data.layout.layout import Layout, reporting_os_errors
from tern.data.layout.overrides import NO_OVERRIDES, Contents, Overrides
from tern.data.layout.photo_root import PhotoRoot, PhotoSearch, subfolders
from tern.data.layout.records import Record
from tern.data.layout.roles import Subset
from tern.data.layout.splits import first_split_in, split_in_name, without_splits
from tern.data.layout.table_header import is_caption_table
from tern.data.table_cells import WORKBOOK_SUFFIXES
from tern.errors import TernError, abridge
from tern.io.packed import ARROW_SUFFIXES, PARQUET_SUFFIXES, TAR_SUFFIXES
from tern.io.photo_files import find_photos, is_photo_name, visible_files
from tern.io.text import peek, read_text_file

_KNOWN_LAYOUTS = """These layouts are understood:
  - Karpathy's dataset_*.json
  - COCO's captions JSON, alone or with the TERAN authors' coco_*_ids.npy
  - Flickr8k's folder, or a token file
  - SCAN's and VSE∞'s *_caps.txt, with or without *_ids.txt
  - CSV, TSV, Excel, JSON or JSON Lines with an image and a caption field
  - Parquet and Arrow files, and WebDataset's tar shards
  - photos with a .txt, .caption or .json beside each"""

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".token")
_JSON_OPENING = re.compile(r'\s*(\[\s*)?\{\s*"')
_CAPTION_KEY = re.compile(r'"(caption|text|sentence|comment|raw)s?_?\d*"\s*:', re.IGNORECASE)
_IMAGE_KEY = re.compile(r'"(image|img|file|photo|path)\w{0,10}"\s*:', re.IGNORECASE)


def detect(source: Path, overrides: Overrides = NO_OVERRIDES) -> Layout:
    """The layout of a caption file or a data set's folder. The photos need not be there.

    A source that could be read in two ways is refused, with an error that names the override to give. The whole source
    is parsed, unless `overrides.sample_size` limits that, and the first `read` reuses the result.
    """
    with reporting_os_errors(source), _cycle_collector_paused():
        if overrides.contents is Contents.PHOTOS:
            found = [detect_photo_folder(source)]
            photos = PhotoRoot(source)
        else:
            _check_paths(source, overrides.images)
            if source.is_dir():
                found, search = _detect_folder(source, overrides)
            else:
                found, search = _detect_files({source: Subset()}, source.parent, overrides)
            photos = _find_photo_root(found, search, overrides)
        field_types = detect_field_types(chain.from_iterable(detected.records for detected in found), overrides)
    layout = Layout(source, overrides, tuple(detected.container for detected in found), photos, field_types)
    is_sample = overrides.sample_size is not None and any(detected.is_sample for detected in found)
    if is_sample and not photos.is_packed:  # the chosen field names files, which must all be located
        return detect(source, replace(overrides, sample_size=None))
    if not is_sample:
        layout.read_ahead.extend(chain.from_iterable(detected.records for detected in found))
    return layout


def record_files(folder: Path) -> list[Path]:
    """The tables and JSON files directly in the folder, or else one level down, for reading each as its own source."""
    suffixes = _JSON_SUFFIXES + _TABLE_SUFFIXES + WORKBOOK_SUFFIXES + PARQUET_SUFFIXES
    with reporting_os_errors(folder):
        return _files_near_the_top(folder, lambda file: file.suffix.lower() in suffixes and file.is_file())


@contextmanager
def _cycle_collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which would repeatedly scan the growing heap of records for cycles in vain."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _check_paths(source: Path, images: Path | None) -> None:
    if not (source.is_file() or source.is_dir()):
        problem = "is not a regular file" if source.exists() else "does not exist"
        raise TernError(f"{source} {problem}. Give a caption file or a data set's folder.")
    if images and not images.is_dir():
        raise TernError(f"{images} is not a folder. Give `images` the folder of the photos.")


def _find_photo_root(found: list[Detected], search: PhotoSearch, overrides: Overrides) -> PhotoRoot:
    records = [item for detected in found for item in detected.records if isinstance(item, Record)]
    if any(record.is_packed for record in records):
        return PhotoRoot(search.home, is_packed=True)
    if overrides.contents is Contents.PAIRS_BY_ID:  # the catalogue has the photos
        return PhotoRoot()
    # A file that is named for one split may well take photos from the folders of others, as COCO's restval does.
    paths = [path for detected in found for path in detected.container.paths]
    is_named_for_split = any(path.is_file() and split_in_name(path.name) for path in paths)
    return search.find_root(records, overrides, may_give_splits=not is_named_for_split)


def _detect_folder(source: Path, overrides: Overrides) -> tuple[list[Detected], PhotoSearch]:
    """Try caption files first, then shards or sidecar files, and last any table or JSON with unknown fields."""
    files = _files_near_the_top(source, lambda file: _surely_holds_captions(file, overrides))
    search = PhotoSearch(source, overrides.images)
    if not files:
        if detected := _detect_shards_or_sidecars(source, overrides, search):
            return [detected], search
        suffixes = _JSON_SUFFIXES + _TABLE_SUFFIXES + WORKBOOK_SUFFIXES
        files = _files_near_the_top(source, lambda file: file.suffix.lower() in suffixes and file.is_file())
    if not files:
        if not overrides.is_catalogue:
            raise TernError(f"Found no captions in {source}. {_KNOWN_LAYOUTS}")
        _refuse_chosen_fields(source, "photos without captions", overrides)
        return [detect_photo_folder(source)], search
    if arrays := [file for file in files if file.name in ID_ARRAYS.values()]:
        folder = arrays[0].parent
        _refuse_chosen_fields(folder, "COCO's captions, as id arrays split them", overrides)
        return [detect_id_arrays(folder)], PhotoSearch(folder, overrides.images)
    subsets = _subsets_of(source, without_test_subset(files))
    home = source if any(subset.folder for subset in subsets.values()) else files[0].parent
    return _detect_files(subsets, home, overrides)


def _detect_files(subsets: dict[Path, Subset], home: Path, overrides: Overrides) -> tuple[list[Detected], PhotoSearch]:
    """`home` is the folder to which the photos' paths are relative."""
    search = PhotoSearch(home, overrides.images, keeps_folders=overrides.keeps_folders)
    return [_detect_file(file, subset, overrides, search) for file, subset in subsets.items()], search


def _detect_file(file: Path, subset: Subset, overrides: Overrides, search: PhotoSearch) -> Detected:
    name = file.name.lower()
    opening = peek(file)
    if name.endswith(TAR_SUFFIXES):
        return detect_webdataset(file.parent, {file.name: subset}, overrides, search)
    if name.endswith(PARQUET_SUFFIXES + ARROW_SUFFIXES):
        return detect_parquet(file.parent, {file.name: subset}, overrides, search)
    if name.endswith(WORKBOOK_SUFFIXES):
        return detect_workbook(file, subset, overrides, search)
    if file.name.endswith(CAPS_SUFFIX):
        _refuse_chosen_fields(file, "SCAN's one caption per line", overrides)
        return detect_scan(file, overrides.encoding)
    if name.endswith(_JSON_SUFFIXES) or _JSON_OPENING.match(opening):
        return _detect_json(file, subset, overrides, search)
    if is_token_text(opening):
        _refuse_chosen_fields(file, "a token file", overrides)
        return detect_token_file(file, overrides.encoding)
    text_file = read_text_file(file, overrides.encoding)
    if table := detect_table(text_file, subset, overrides, search):
        return table
    first_line = text_file.text.lstrip()[:80].partition("\n")[0]
    if not first_line:
        raise TernError(f"{file} is empty. {_KNOWN_LAYOUTS}")
    raise TernError(f"{file} is in no known layout: it begins {first_line!r}. {_KNOWN_LAYOUTS}")


def _detect_json(file: Path, subset: Subset, overrides: Overrides, search: PhotoSearch) -> Detected:
    parsed = read_json_file(file, overrides.encoding)
    if parsed.values and not overrides.image_field and all(map(is_coco, parsed.values)):
        return detect_coco(parsed, subset.split, overrides)
    if parsed.values and not overrides.chooses_roles and all(map(is_karpathy, parsed.values)):
        return detect_karpathy(parsed, overrides)
    return detect_json_records(parsed, subset, overrides, search)


def _detect_shards_or_sidecars(source: Path, overrides: Overrides, search: PhotoSearch) -> Detected | None:
    """None if the folder has neither shards nor sidecar files."""
    files = visible_files(source)
    sidecars = find_sidecars(find_photos(source, files), files)
    tars = [file for file in files if file.lower().endswith(TAR_SUFFIXES)]
    # A downloader leaves a Parquet file of URLs beside each tar shard, so the tars come first.
    shards = tars or [file for file in files if file.lower().endswith(PARQUET_SUFFIXES)]
    shards = shards or arrow_shards(source, files)
    if shards and not has_text_files(sidecars):
        detect_shards = detect_webdataset if tars else detect_parquet
        return detect_shards(source, _subsets_of_shards(source, shards), overrides, search)
    if any(sidecars.values()):
        return detect_sidecars(source, sidecars, set(files) - set(shards), overrides, search)
    return None


def _refuse_chosen_fields(path: Path, format_name: str, overrides: Overrides) -> None:
    if overrides.chooses_roles or overrides.id_field:
        raise TernError(f"{path} holds {format_name}, which has no fields to choose from. Leave out the fields' names.")


def _files_near_the_top(source: Path, is_wanted: Callable[[Path], bool]) -> list[Path]:
    """The wanted files directly in `source`, or else one level down. Photos and their sidecars are excluded."""

    def files_in(folder: Path) -> list[Path]:
        paths = sorted(folder.glob("[!.~]*"))
        photos = [path for path in paths if is_photo_name(path.name)]
        sidecars = find_sidecars([photo.name for photo in photos], [path.name for path in paths])
        sidecar_names = {name for by_ending in sidecars.values() for name in by_ending.values()}
        photo_stems = {name for photo in photos for name in (photo.stem, photo.name)}
        others = [path for path in paths if path.name not in sidecar_names and path.stem not in photo_stems]
        return [path for path in others if path.name not in DATASET_DESCRIPTIONS and is_wanted(path)]

    return files_in(source) or [file for folder in subfolders(source) for file in files_in(folder)]


def _surely_holds_captions(file: Path, overrides: Overrides) -> bool:
    """Judge by the file's name, start and end: COCO's instances_*.json are too large to parse just to find out."""
    name = file.name.lower()
    if name.endswith(CAPS_SUFFIX) or name in ID_ARRAYS.values():
        return True
    if name.endswith(_JSON_SUFFIXES) and file.is_file():
        ends = peek(file)
        is_named_so = re.match(r"captions?[._]|metadata\.jsonl", name)
        return bool(is_named_so or (_CAPTION_KEY.search(ends) and _IMAGE_KEY.search(ends)))
    is_likely_text = name.endswith(".txt") and re.search("caption|token", name) and "lemma" not in name
    if (name.endswith(_TABLE_SUFFIXES) or is_likely_text) and file.is_file():
        ends = peek(file)
        return name in ("captions.csv", "metadata.csv") or is_token_text(ends) or is_caption_table(ends, overrides)
    return False


def _subsets_of(source: Path, files: list[Path]) -> dict[Path, Subset]:
    """Each file's split and photo folder, train first. Several files must have one suffix and differ in split."""
    if len(files) == 1:
        return {files[0]: Subset()}
    if len({file.parent for file in files}) == 1:
        subsets = {file: Subset(split_in_name(file.name)) for file in files}
    else:
        subsets = {file: Subset(split_in_name(file.parent.name), f"{file.parent.name}/") for file in files}
    splits = {subset.split for subset in subsets.values() if subset.split}
    if len(splits) < len(files) or len({file.suffix for file in files}) > 1:
        names = abridge([file.relative_to(source) for file in files])
        raise TernError(f"{source} holds several caption files: {names}. Give the one you mean.")
    return {file: subsets[file] for file in sorted(files, key=lambda file: _train_first(subsets[file]))}


def _subsets_of_shards(source: Path, shards: list[str]) -> dict[str, Subset]:
    """Each shard's split, train first. The shards of one data set differ only in their numbers and splits."""
    examples = {re.sub(r"\d[^/]*$|[\W_]+$", "", without_splits(shard.partition(".")[0])): shard for shard in shards}
    if len({re.sub(r"[\W\d_]+", "", series) for series in examples}) > 1:
        folders = sorted({shard.rpartition("/")[0] for shard in examples.values()})
        names = folders if all(folders) and len(folders) > 1 else list(examples.values())
        raise TernError(f"{source} holds several data sets: {abridge(names)}. Give the one you mean.")
    subsets = {shard: Subset(first_split_in(shard.split("/")[::-1])) for shard in shards}
    return {shard: subsets[shard] for shard in sorted(shards, key=lambda shard: _train_first(subsets[shard]))}


def _train_first(subset: Subset) -> int:
    return (*SPLITS, None).index(subset.split)
