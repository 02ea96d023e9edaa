"""The layout of SCAN and VSE∞: one caption per line in *_caps.txt, with optional lists of ids or photos beside it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

from tern.data.json_text import read_json_object
from tern.data.layout.containers import Container, Detected
from tern.data.layout.records import Record, Skipped, checked_caption, checked_file, checked_id, line_span
from tern.data.layout.roles import NO_ROLES
from tern.data.layout.splits import split_in_name
from tern.errors import TernError
from tern.io.text import lines_of, read_lines, read_text, read_text_file

CAPTIONS_PER_IMAGE = 5
CAPS_SUFFIX = "_caps.txt"


@dataclass(frozen=True)
class ScanCaptions(Container):
    """One *_caps.txt. The lists beside it have one line per caption, or one per five captions."""

    path: Path
    encoding: str
    split: str | None
    id_list: Path | None  # *_ids.txt. Without it, the ids count up: test-0, test-1
    photo_list: Path | None  # *_filename.txt
    photo_mapping: Path | None  # VSE∞'s id_mapping.json
    # The indices of the lines that are captions, counting blank lines as empty captions. None if blanks are ignored.
    caption_lines: range | None

    name = "SCAN's one caption per line"
    roles = NO_ROLES

    @property
    def paths(self) -> list[Path]:
        return [self.path]

    def records(self) -> Iterator[Record | Skipped]:
        return self.records_in(lines_of(read_text(self.path, self.encoding)), _entries(self.id_list or self.photo_list))

    def records_in(self, lines: list[str], listed: list[str] | None) -> Iterator[Record | Skipped]:
        """Yield the records. `listed` holds the entries of `id_list`, or else those of `photo_list`."""
        indexes = self.caption_indexes(lines)
        image_ids = self.image_ids(len(indexes), listed)
        photos = self._photos(image_ids)

        def run_key(row: int) -> tuple[str, int | None]:
            """An image's lines make one record, to save memory. An empty line gets its own, to be reported."""
            return image_ids[row], None if lines[indexes[row]] else row

        for (image_id, _), rows in groupby(range(len(indexes)), run_key):
            run = [indexes[row] for row in rows]
            where = line_span(self.path, run[0] + 1, run[-1] + 1)
            yield Record(
                where,
                checked_id(where, image_id),
                file=checked_file(where, photos.get(image_id)),
                split=self.split,
                captions=tuple(checked_caption(where, lines[index]) for index in run),
            )

    def caption_indexes(self, lines: list[str]) -> Sequence[int]:
        return _filled(lines) if self.caption_lines is None else self.caption_lines

    def image_ids(self, caption_count: int, listed: list[str] | None) -> list[str]:
        """The id of each caption's image."""
        names = listed or [str(number) for number in range(caption_count // CAPTIONS_PER_IMAGE)]
        if not self.id_list:
            prefix = self.path.name.removesuffix(CAPS_SUFFIX)
            numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
            names = [f"{prefix}-{numbers[name]}" for name in names]
        return [names[row * len(names) // caption_count] for row in range(caption_count)]

    def _photos(self, image_ids: list[str]) -> dict[str, Any]:
        """The photos' names by image id."""
        if self.photo_list is None:
            return read_json_object(self.photo_mapping) if self.photo_mapping else {}
        ids = dict.fromkeys(image_ids)
        photos = dict.fromkeys(_entries(self.photo_list) or ())
        if len(ids) != len(photos):
            raise TernError(
                f"{self.photo_list} names {len(photos):,} photos, but {self.path.name} has {len(ids):,} images."
            )
        return dict(zip(ids, photos, strict=True))


def _entries(listing: Path | None) -> list[str] | None:
    return [line for line in read_lines(listing) if line] if listing else None


def _filled(lines: list[str]) -> list[int]:
    return [index for index, line in enumerate(lines) if line]


# Detection


def detect_scan(file: Path, code_page: str | None) -> Detected:
    container, lines, listed = _inspect(file, code_page)
    return Detected(container, list(container.records_in(lines, listed)))


def caption_image_ids(file: Path) -> list[str]:
    """The image id of each caption in a *_caps.txt, which identifies the rows of the features beside it."""
    container, lines, listed = _inspect(file)
    return container.image_ids(len(container.caption_indexes(lines)), listed)


def without_test_subset(files: Sequence[Path]) -> list[Path]:
    """Leave out test_* where testall_* lies beside it: COCO's `test` is the first fifth of `testall`."""
    subsets = {file.with_name(file.name.replace("testall_", "test_")) for file in files if "testall_" in file.name}
    return [file for file in files if file not in subsets]


def _inspect(file: Path, code_page: str | None = None) -> tuple[ScanCaptions, list[str], list[str] | None]:
    """The container, with the two arguments of its `records_in`."""
    prefix = file.name.removesuffix(CAPS_SUFFIX)
    ids = file.with_name(f"{prefix}_ids.txt")
    id_list = _first_present(ids)
    photo_list = _first_present(file.with_name(f"{prefix}_filename.txt"), file.with_name(f"{prefix}_filenames.txt"))
    mapping = _first_present(file.parent / "id_mapping.json", file.absolute().parent.parent / "id_mapping.json")
    listed = _entries(id_list or photo_list)
    _, encoding, text = read_text_file(file, code_page)
    lines = lines_of(text)
    caption_lines = _caption_lines(file, lines, id_list or photo_list or ids, listed)
    container = ScanCaptions(file, encoding, split_in_name(file.name), id_list, photo_list, mapping, caption_lines)
    return container, lines, listed


def _first_present(*files: Path) -> Path | None:
    return next(filter(Path.exists, files), None)


def _caption_lines(file: Path, lines: list[str], listing: Path, listed: list[str] | None) -> range | None:
    """Decide whether blank lines are empty captions or only spacing; see `ScanCaptions.caption_lines`.

    They are empty captions, which keep their places, if the total then fits the images. They are spacing if it fits
    only without them, or if they follow every image or every caption.
    """
    filled = _filled(lines)
    if not filled:
        return None
    first, end = filled[0], filled[-1] + 1
    # Blank lines at either end may be captions or not.
    spans = [range(first, end), range(len(lines)), range(end), range(first, len(lines))]
    fitting_span = next((span for span in spans if _fits(len(span), listed)), None)
    # For each run of blank lines between captions, the number of captions above it.
    gaps = [count for count, (above, below) in enumerate(pairwise(filled), 1) if below - above > 1]
    has_regular_gaps = not gaps or any(gaps == list(range(n, len(filled), n)) for n in (1, CAPTIONS_PER_IMAGE))
    if fitting_span is not None:
        return None if has_regular_gaps and _fits(len(filled), listed) else fitting_span

    image_count = len(set(listed)) if listed else len(filled) / CAPTIONS_PER_IMAGE
    goes_by_fives = listed is None or len(listed) < len(filled)
    # One group per image suggests that the gaps separate images. With two images, a single gap may be a stray blank.
    if goes_by_fives and not has_regular_gaps and len(gaps) + 1 == image_count > 2:
        raise TernError(
            f"{file} has blank lines between groups of captions that are not all five long. "
            f"Give each caption's image id in {listing.name}."
        )
    if _fits(len(filled), listed):
        return None
    if listed is None:
        raise TernError(
            f"{file} has {end - first:,} captions, which is not five for each image. "
            f"Give each line's image id in {listing.name}."
        )
    raise TernError(
        f"{file} has {end - first:,} captions but {listing.name} has {len(listed):,} ids. "
        "Give an id for each caption, or one for every five."
    )


def _fits(caption_count: int, listed: list[str] | None) -> bool:
    if listed is None:
        return caption_count % CAPTIONS_PER_IMAGE == 0
    if caption_count == len(listed):
        return True
    return caption_count == len(listed) * CAPTIONS_PER_IMAGE and len(set(listed)) == len(listed)
