"""Finds which layout a file or folder is in, and hands it to that reader."""

import re
from collections.abc import Callable
from itertools import chain
from pathlib import Path, PurePosixPath

from tern.data.captions.builder import CollectionBuilder
from tern.data.captions.fields import FieldNames
from tern.data.captions.flickr import is_token_text, read_tokens
from tern.data.captions.id_arrays import ID_ARRAYS, read_id_arrays
from tern.data.captions.json_files import read_json
from tern.data.captions.parquet import parquet_records
from tern.data.captions.photo_search import subfolders
from tern.data.captions.records import Part, add_records
from tern.data.captions.scan import CAPS_SUFFIX, read_scan, without_test_subset
from tern.data.captions.sidecars import find_sidecars, has_texts, sidecar_records, tar_records
from tern.data.captions.splits import split_in_name, without_splits
from tern.data.captions.tables import WORKBOOK_SUFFIXES, is_caption_table, table_records, workbook_records
from tern.data.collection import SPLITS
from tern.data.photos import survey_photos
from tern.errors import TernError, abridge
from tern.io.packed import PARQUET_SUFFIXES, TAR_SUFFIXES
from tern.io.photo_files import find_photos, is_photo_name, passed_over, visible_files
from tern.io.text import peek, read_text

LAYOUTS = """These layouts are understood:
  - Karpathy's dataset_*.json
  - COCO's captions JSON, alone or with the TERAN authors' coco_*_ids.npy
  - Flickr8k's folder, or a token file
  - SCAN's and VSE∞'s *_caps.txt, with or without *_ids.txt
  - CSV, TSV, Excel, JSON or JSON Lines with an image and a caption field
  - Parquet files and WebDataset's tar shards
  - photos with a .txt, .caption or .json beside each"""

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".token")
_CAPTION_KEY = re.compile(r'"(caption|text|sentence|comment|raw)s?_?\d*"\s*:', re.IGNORECASE)
_IMAGE_KEY = re.compile(r'"(image|img|file|photo|path)\w{0,10}"\s*:', re.IGNORECASE)


def read_source(source: Path, builder: CollectionBuilder) -> None:
    if not source.is_dir():
        _read_file(source, Part(), builder)
    elif files := _near_the_top(source, lambda file: _holds_captions(file, builder.chosen)):
        _read_files(source, files, builder)
    elif not _read_loose_or_packed(source, builder):
        suffixes = _JSON_SUFFIXES + _TABLE_SUFFIXES + WORKBOOK_SUFFIXES  # in which the user may have to choose fields
        if files := _near_the_top(source, lambda file: file.suffix.lower() in suffixes and file.is_file()):
            _read_files(source, files, builder)
        elif builder.chosen.catalogue:
            _read_photos(source, builder)
        else:
            raise TernError(f"Found no captions in {source}. {LAYOUTS}")


def _read_photos(source: Path, builder: CollectionBuilder) -> None:
    builder.begin("photos without captions", source, has_fields=False)
    reading = survey_photos(source)
    for reason, names in reading.skipped.items():
        builder.skip(reason, *names)
    for file in reading.collection.image_ids:
        builder.add_image(str(source / file), file, file=file)


def _read_files(source: Path, files: list[Path], builder: CollectionBuilder) -> None:
    if arrays := [file for file in files if file.name in ID_ARRAYS.values()]:
        builder.photos.home = arrays[0].parent
        builder.begin("COCO's captions, as id arrays split them", arrays[0].parent, has_fields=False)
        read_id_arrays(arrays[0].parent, builder)
        return
    parts = _parts(source, without_test_subset(files))
    builder.photos.home = source if any(part.folder for part in parts.values()) else files[0].parent
    for file, part in parts.items():
        _read_file(file, part, builder)


def _read_file(file: Path, part: Part, builder: CollectionBuilder) -> None:
    name, opening, chosen = file.name.lower(), peek(file), builder.chosen
    if name.endswith(TAR_SUFFIXES + PARQUET_SUFFIXES):
        _read_shards(file.parent, {file.name: part}, builder)
    elif name.endswith(WORKBOOK_SUFFIXES):
        builder.begin("a workbook", file)
        add_records(str(file), workbook_records(file, chosen, part), builder)
    elif file.name.endswith(CAPS_SUFFIX):
        builder.begin("SCAN's caption a line", file, has_fields=False)
        read_scan(file, builder)
    elif name.endswith(_JSON_SUFFIXES) or re.match(r'\s*(\[\s*)?\{\s*"', opening):
        read_json(file, part, builder)
    elif is_token_text(opening):
        builder.begin("a token file", file, has_fields=False)
        read_tokens(file, builder)
    elif records := table_records(file, text := read_text(file), chosen, part):
        builder.begin("a table", file)
        add_records(str(file), records, builder)
    else:
        raise TernError(f"{file} is in no known layout: it begins {text.lstrip()[:80].split(chr(10))[0]!r}. {LAYOUTS}")


def _read_loose_or_packed(source: Path, builder: CollectionBuilder) -> bool:
    """Read the files beside a folder's photos, or its shards. False if it has neither."""
    files = visible_files(source)
    photos = find_photos(source, files)
    sidecars = find_sidecars(photos, files)
    # A downloader leaves a Parquet file of URLs beside each tar shard.
    kinds = ([file for file in files if file.lower().endswith(own)] for own in (TAR_SUFFIXES, PARQUET_SUFFIXES))
    if (shards := next(filter(None, kinds), [])) and not has_texts(sidecars):
        _read_shards(source, _shard_parts(source, shards), builder)
    elif any(sidecars.values()):
        builder.begin("a file beside each photo", source)
        for kind, names in passed_over(set(files) - set(shards), photos).items():
            builder.skip(kind, *names)
        add_records(str(source), sidecar_records(source, sidecars, builder), builder)
    return bool(shards or any(sidecars.values()))


def _read_shards(home: Path, parts: dict[str, Part], builder: CollectionBuilder) -> None:
    is_tar = next(iter(parts)).lower().endswith(TAR_SUFFIXES)
    for shard in parts:
        builder.begin("WebDataset" if is_tar else "Parquet", home / shard)
    each = (
        tar_records(home, shard, part, builder) if is_tar else parquet_records(home, shard, part, builder)
        for shard, part in parts.items()
    )
    add_records(abridge([home / shard for shard in parts], 1), chain.from_iterable(each), builder)


def _shard_parts(source: Path, shards: list[str]) -> dict[str, Part]:
    """Each shard's split, train first. The shards of one data set differ only in their numbers and splits."""
    sets = {re.sub(r"\d[^/]*$|[\W_]+$", "", without_splits(shard.partition(".")[0])): shard for shard in shards}
    if len({re.sub(r"[\W\d_]+", "", name) for name in sets}) > 1:
        folders = sorted({shard.rpartition("/")[0] for shard in sets.values()})
        named = abridge(folders if all(folders) and len(folders) > 1 else [*sets.values()])
        raise TernError(f"{source} holds several data sets: {named}. Give the one you mean.")
    splits = {shard: next(filter(None, map(split_in_name, PurePosixPath(shard).parts[::-1])), None) for shard in shards}
    return {shard: Part(splits[shard]) for shard in sorted(shards, key=lambda own: (*SPLITS, None).index(splits[own]))}


def _near_the_top(source: Path, wanted: Callable[[Path], bool]) -> list[Path]:
    """The `wanted` files directly in `source`, or else one level down; but none that belongs to one photo."""

    def within(folder: Path) -> list[Path]:
        paths = sorted(folder.glob("[!.~]*"))
        names = [path.name for path in paths]
        beside = {name for own in find_sidecars(filter(is_photo_name, names), names).values() for name in own.values()}
        stems = {name for path in paths if is_photo_name(path.name) for name in (path.stem, path.name)}
        return [path for path in paths if path.name not in beside and path.stem not in stems and wanted(path)]

    return within(source) or [file for below in subfolders(source) for file in within(below)]


def _holds_captions(file: Path, chosen: FieldNames) -> bool:
    name = file.name.lower()
    if name.endswith(CAPS_SUFFIX) or name in ID_ARRAYS.values():
        return True
    if name.endswith(_JSON_SUFFIXES) and file.is_file():
        # COCO's instances are too large to parse only to find that they hold no captions.
        ends = peek(file)
        named = re.match(r"captions?[._]|metadata\.jsonl", name)
        return bool(named or (_CAPTION_KEY.search(ends) and _IMAGE_KEY.search(ends)))
    telling_name = name.endswith(".txt") and re.search("caption|token", name) and "lemma" not in name
    if (name.endswith(_TABLE_SUFFIXES) or telling_name) and file.is_file():
        ends = peek(file)
        return name in ("captions.csv", "metadata.csv") or is_token_text(ends) or is_caption_table(ends, chosen)
    return False


def _parts(source: Path, files: list[Path]) -> dict[Path, Part]:
    """Each file's split and photo folder, train first. Several files must share a suffix and differ in split."""
    if len(files) == 1:
        return {files[0]: Part()}
    if len({file.parent for file in files}) == 1:
        parts = {file: Part(split_in_name(file.name)) for file in files}
    else:
        parts = {file: Part(split_in_name(file.parent.name), f"{file.parent.name}/") for file in files}
    splits = {part.split for part in parts.values() if part.split}
    if len(splits) < len(files) or len({file.suffix for file in files}) > 1:
        names = abridge([file.relative_to(source) for file in files])
        raise TernError(f"{source} holds several caption files: {names}. Give the one you mean.")
    return dict(sorted(parts.items(), key=lambda item: SPLITS.index(str(item[1].split))))
