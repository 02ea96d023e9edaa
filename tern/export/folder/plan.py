"""Cuts a listing into parts, names each by a hash of what it will hold, and leaves out those that are written."""

import hashlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tern.data.export_folder import KEY_DIGITS, PartRecord
from tern.data.export_record import ExportRecord
from tern.errors import TernError, counted
from tern.export.folder.blocks import BLOCK_SIZE, ExportListing
from tern.export.folder.draft import FolderDraft
from tern.export.folder.repeated_ids import COPY, COPY_OF_ROW, RENAMED, RepeatedIds

log = logging.getLogger(__name__)

_PARTS_PER_RANK = 16  # at least, so that the ranks end at about the same time
_SMALLEST_SPAN = 64
_LARGEST_SPAN_ON_CPU = 2048  # about ten minutes' work, which is the most that a kill can lose


class Part(NamedTuple):
    """The rows from `start` to `stop` of one block of the listing."""

    key: str
    vectors_key: str  # as in `PartRecord`
    block: int
    start: int
    stop: int
    span: int  # the length of its block's parts, but for the last
    originals: dict[int, str]  # by row of the block: the id of the photo that it copies, where that is not its own

    @property
    def size(self) -> int:
        return self.stop - self.start


class Rewrite(NamedTuple):
    """A part whose vectors an earlier one holds."""

    part: Part
    earlier: PartRecord
    files: Mapping[str, Path]  # the earlier one's, by kind


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What every rank needs in order to encode."""

    listing: ExportListing
    record: ExportRecord
    keys: Sequence[str]  # of all parts, in order
    to_encode: Sequence[Part]
    to_rewrite: Sequence[Rewrite]
    repeated_ids: RepeatedIds | None  # for shards
    with_captions: bool


def choose_span(photos: int, ranks: int, on_gpu: bool) -> int:
    """How many photos a part has.

    >>> choose_span(100, 1, False), choose_span(100_000, 8, True), choose_span(10**9, 64, True)
    (64, 512, 16384)
    """
    even_share = max(photos // (ranks * _PARTS_PER_RANK), _SMALLEST_SPAN)
    return min(2 ** (even_share.bit_length() - 1), BLOCK_SIZE if on_gpu else _LARGEST_SPAN_ON_CPU)


def plan_parts(
    listing: ExportListing,
    record: ExportRecord,
    draft: FolderDraft,
    *,
    span: int,
    with_captions: bool,
    id_field: str | None,
) -> Plan:
    """Refuses a plan that would drop vectors.

    A block is cut in the way that keeps most of its written parts, so that those fit on any number of ranks.
    """
    repeated_ids = None
    if listing.is_packed:
        repeated_ids = RepeatedIds(listing.blocks, draft.folder / "repeated-ids")
        repeated_ids.find()
        _report_repeated(repeated_ids, id_field)
    conventions = [
        (name, kind.convention, kind.separator, kind.is_chosen) for name, kind in listing.field_types.items()
    ]
    vector_settings = ascii([record.model_sha256, record.dimensions, record.widths, record.precision, with_captions])
    field_settings = ascii([record.columns, conventions])

    written = draft.written
    by_vectors = {part.vectors_key: part for part in written.values()}
    earlier_spans = sorted({part.span for part in written.values() if part.span} - {span})
    keys: list[str] = []
    to_encode: list[Part] = []
    to_rewrite: list[Rewrite] = []
    kept_vectors: set[str | None] = set()
    for block in range(len(listing.blocks)):
        cutter = _BlockCutter(listing, block, repeated_ids, vector_settings, field_settings)
        cuts = [list(cutter.parts(length)) for length in (span, *earlier_spans)]
        # Two cuts may end in the same part, so one written part does not tell how the block was cut.
        parts = max(cuts, key=lambda cut: sum(part.size for part in cut if part.vectors_key in by_vectors))
        for part in parts:
            keys.append(part.key)
            kept_vectors.add(part.vectors_key)
            earlier = by_vectors.get(part.vectors_key)
            if earlier is None:
                to_encode.append(part)
            elif part.key not in written:
                to_rewrite.append(Rewrite(part, earlier, {kind: draft.file(earlier, kind) for kind in earlier.rows}))
    draft.check_keeps_all([key for key, part in written.items() if part.vectors_key in kept_vectors])
    return Plan(
        listing=listing,
        record=record,
        keys=keys,
        to_encode=to_encode,
        to_rewrite=to_rewrite,
        repeated_ids=repeated_ids,
        with_captions=with_captions,
    )


class _BlockCutter:
    def __init__(
        self,
        listing: ExportListing,
        block: int,
        repeated_ids: RepeatedIds | None,
        vector_settings: str,
        field_settings: str,
    ) -> None:
        """The settings stand for all that decides a part's files, but its rows."""
        self._block = block
        self._vector_settings = vector_settings
        self._field_settings = field_settings
        self._hashes = listing.blocks[block].hashes()
        self._verdicts = np.zeros(len(self._hashes), np.uint8)
        self._originals: dict[int, str] = {}
        if repeated_ids:
            verdicts = repeated_ids.verdicts(block)
            self._verdicts = np.minimum(verdicts, COPY_OF_ROW).astype(np.uint8)
            for row in np.flatnonzero(verdicts >= COPY_OF_ROW).tolist():
                self._originals[row] = str(repeated_ids.photo(int(verdicts[row]) - COPY_OF_ROW).file)

    def parts(self, span: int) -> Iterator[Part]:
        for start in range(0, len(self._hashes), span):
            stop = min(start + span, len(self._hashes))
            originals = {row: image_id for row, image_id in self._originals.items() if start <= row < stop}
            hashes = self._hashes[start:stop]
            digest = hashlib.sha256(f"{self._vector_settings} {list(originals.values())!a}".encode())
            digest.update(hashes["row_without_fields"].tobytes() + self._verdicts[start:stop].tobytes())
            vectors_key = digest.hexdigest()[:KEY_DIGITS]
            digest.update(self._field_settings.encode() + hashes["row"].tobytes())
            yield Part(digest.hexdigest()[:KEY_DIGITS], vectors_key, self._block, start, stop, span, originals)


def _report_repeated(repeated_ids: RepeatedIds, id_field: str | None) -> None:
    """Ids that the user chose are not replaced, so a repeated one is refused."""
    renamed_count = copy_count = 0
    example = None
    for block, start in enumerate(repeated_ids.starts[:-1]):
        verdicts = repeated_ids.verdicts(block)
        renamed = np.flatnonzero(verdicts == RENAMED)
        renamed_count += len(renamed)
        copy_count += int(np.sum(verdicts >= COPY))
        if len(renamed) and example is None:
            example = repeated_ids.photo(start + int(renamed[0]))
    if example and id_field:
        raise TernError(
            f"The id {example.id} is that of {example.file} and of another photo before it. Give each photo its own "
            f"{id_field}, or leave out `id_field`."
        )
    if example:
        log.warning(
            "%s with the id of another photo in an earlier shard got their places as ids, such as %s for %s.",
            counted(renamed_count, "photo"),
            example.file,
            example.id,
        )
    if copy_count:
        log.info("Of %s that an earlier shard has too, only the captions are kept.", counted(copy_count, "photo"))
