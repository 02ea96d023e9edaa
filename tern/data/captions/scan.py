"""SCAN's and VSE∞'s layout: a caption a line in *_caps.txt, and perhaps the images' ids in *_ids.txt."""

from collections.abc import Sequence
from pathlib import Path

from tern.data.captions.builder import CollectionBuilder
from tern.data.captions.json_text import read_json_object
from tern.data.captions.splits import split_in_name
from tern.errors import TernError
from tern.io.text import read_lines

CAPTIONS_PER_IMAGE = 5
CAPS_SUFFIX = "_caps.txt"


def read_scan(file: Path, builder: CollectionBuilder) -> None:
    split, photos = split_in_name(file.name), _photo_names(file.parent)
    for number, image_id, caption in captioned_lines(file):
        where = f"{file}, line {number}"
        builder.add_image(where, image_id, split=split, file=photos.get(image_id))
        builder.add_caption(where, image_id, caption)


def without_test_subset(files: Sequence[Path]) -> list[Path]:
    """Leave out test_* where testall_* lies beside it: COCO's `test` is the first fifth of `testall`."""
    subsets = {file.with_name(file.name.replace("testall_", "test_")) for file in files if "testall_" in file.name}
    return [file for file in files if file not in subsets]


def captioned_lines(file: Path) -> list[tuple[int, str, str]]:
    """Each caption's line number, image id and text. Without an ids file, ids count up: test-0, test-1."""
    prefix = file.name.removesuffix(CAPS_SUFFIX)
    ids_file = file.with_name(f"{prefix}_ids.txt")
    ids = [line for line in read_lines(ids_file) if line] if ids_file.exists() else None
    lines = _caption_lines(file, ids_file, ids)
    if ids is None:
        ids = [f"{prefix}-{number}" for number in range(len(lines) // CAPTIONS_PER_IMAGE)]
    return [(number, ids[row * len(ids) // len(lines)], text) for row, (number, text) in enumerate(lines)]


def _caption_lines(file: Path, ids_file: Path, ids: list[str] | None) -> list[tuple[int, str]]:
    """Each caption's line number and text. Blank lines count as captions only if the total then fits the images."""

    def fits(count: int) -> bool:
        if ids is None:
            return count % CAPTIONS_PER_IMAGE == 0
        return count == len(ids) or (count == len(ids) * CAPTIONS_PER_IMAGE and len(set(ids)) == len(ids))

    lines = list(enumerate(read_lines(file), start=1))
    filled = [(number, text) for number, text in lines if text]
    if not filled:
        return []
    span = lines[filled[0][0] - 1 : filled[-1][0]]
    if len(span) > len(filled) and fits(len(span)) and fits(len(filled)):
        blank = next(number for number, text in span if not text)
        raise TernError(
            f"{file}, line {blank}: blank lines could be spacing or empty captions. "
            f"Remove them, or give each line's image id in {ids_file.name}."
        )
    for reading in (filled, span, lines):
        if fits(len(reading)):
            return reading
    if ids is None:
        raise TernError(
            f"{file} has {len(span):,} captions, which is not five for each image. "
            f"Give each line's image id in {ids_file.name}."
        )
    raise TernError(
        f"{file} has {len(span):,} captions but {ids_file.name} has {len(ids):,} ids. "
        "Give an id for each caption, or one for every five."
    )


def _photo_names(folder: Path) -> dict[str, object]:
    """Image id → photo name, from VSE∞'s id_mapping.json beside or above the captions; empty without one."""
    for mapping in (folder / "id_mapping.json", folder.absolute().parent / "id_mapping.json"):
        if mapping.exists():
            return read_json_object(mapping)
    return {}
