"""Finds which layout a file or folder is in, and hands it to that reader."""

import logging
import re
from pathlib import Path

from tern.data.captions.builder import CollectionBuilder
from tern.data.captions.flickr import is_token_text, read_tokens
from tern.data.captions.id_arrays import ID_ARRAYS, read_id_arrays
from tern.data.captions.json_files import read_json
from tern.data.captions.records import FIELD_ADVICE, Part, is_photo_name
from tern.data.captions.scan import CAPS_SUFFIX, read_scan, without_test_subset
from tern.data.captions.sidecars import find_sidecars, read_sidecars
from tern.data.captions.splits import split_in_name
from tern.data.captions.tables import find_header, read_table
from tern.data.collection import SPLITS
from tern.errors import TernError, abridge
from tern.io.text import peek, read_text, refuse_workbook

log = logging.getLogger(__name__)

LAYOUTS = """These layouts are understood:
  - Karpathy's dataset_*.json
  - COCO's captions JSON, alone or with the TERAN authors' coco_*_ids.npy
  - Flickr8k's folder, or a token file
  - SCAN's and VSE∞'s *_caps.txt, with or without *_ids.txt
  - CSV, TSV or JSON Lines with an image and a caption field, such as Hugging Face's metadata.jsonl
  - photos with a .txt beside each"""

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".token")
_CAPTION_KEY = re.compile(r'"(caption|text|sentence|comment|raw)s?_?\d*"\s*:', re.IGNORECASE)
_IMAGE_KEY = re.compile(r'"(image|img|file|photo|path)\w{0,10}"\s*:', re.IGNORECASE)


def read_source(source: Path, builder: CollectionBuilder) -> Path:
    """Read `source` into `builder`, and return the folder that its photos' paths are relative to."""
    if not source.is_dir():
        _read_file(source, Part(), builder)
        return source.parent
    files = _caption_files(source) or [file for below in subfolders(source) for file in _caption_files(below)]
    if not files:
        sidecars = find_sidecars(source)
        if not any(sidecars.values()):
            for file in sorted(source.glob("[!.~]*")):
                refuse_workbook(file)
            raise TernError(f"Found no captions in {source}. {LAYOUTS}")
        read_sidecars(sidecars, builder)
        return source
    if arrays := [file for file in files if file.name in ID_ARRAYS.values()]:
        log.info("Reading COCO's captions as the id arrays in %s split them.", arrays[0].parent)
        read_id_arrays(arrays[0].parent, builder)
        return arrays[0].parent
    parts = _parts(source, without_test_subset(files))
    log.info("Reading captions from %s.", abridge(list(parts)))
    for file, part in parts.items():
        _read_file(file, part, builder)
    return source if any(part.folder for part in parts.values()) else files[0].parent


def subfolders(folder: Path) -> list[Path]:
    """The visible folders directly in `folder`."""
    return sorted(path for path in folder.glob("[!._]*/") if path.is_dir())


def _read_file(file: Path, part: Part, builder: CollectionBuilder) -> None:
    opening = peek(file)
    if file.name.endswith(CAPS_SUFFIX):
        read_scan(file, builder)
    elif file.suffix.lower() in _JSON_SUFFIXES or re.match(r'\s*(\[\s*)?\{\s*"', opening):
        read_json(file, part, builder)
    elif is_token_text(opening):
        read_tokens(file, builder)
    elif header := find_header(file, text := read_text(file)):
        read_table(file, text, header, part, builder)
    else:
        first_line = text.lstrip()[:80].split("\n")[0]
        raise TernError(
            f"{file} is in no known layout: it begins {first_line!r}. Is it a table? {FIELD_ADVICE} {LAYOUTS}"
        )


def _caption_files(folder: Path) -> list[Path]:
    """The files directly in `folder` that hold captions for many images."""
    paths = sorted(folder.glob("[!.~]*"))
    photo_names = {name for path in paths if is_photo_name(path.name) for name in (path.stem, path.name)}
    return [path for path in paths if path.stem not in photo_names and _holds_captions(path)]


def _holds_captions(file: Path) -> bool:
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
        return name in ("captions.csv", "metadata.csv") or is_token_text(ends) or bool(find_header(file, ends))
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
