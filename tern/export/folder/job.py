"""Runs an export to a folder: from photos, a table or shards on all ranks, or from what is encoded already."""

import hashlib
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path

import torch

from tern.data.export_folder import KEY_DIGITS, PartRecord
from tern.data.export_record import ExportRecord
from tern.data.field_roles import find_field
from tern.data.layout import Overrides
from tern.errors import TernError, abridge, counted
from tern.export.folder.blocks import ExportListing
from tern.export.folder.draft import DRAFT_FOLDER, FolderDraft, PartWriter, count_rows
from tern.export.folder.encoding import encode_parts
from tern.export.folder.listing import list_for_export
from tern.export.folder.plan import Plan, choose_span, plan_parts
from tern.export.folder.rewriting import rewrite_parts
from tern.export.record import record_of_model, widths_of
from tern.export.sources import ExportSource
from tern.index.items import Entries
from tern.models.formulas import floors_regions, pooling_of
from tern.models.saving import load_model, model_identity
from tern.runtime.distributed import from_each_rank, from_leader, is_leader, world_size

log = logging.getLogger(__name__)

_PART_BYTES = 256 << 20  # of the vectors that are encoded already
_REASONS_SHOWN = 3


@dataclass(frozen=True, kw_only=True)
class FolderOptions:
    """The options of `tern export --out DIR/`."""

    overrides: Overrides = field(default_factory=Overrides)
    split: str = "all"
    tokens: bool | None = None  # by default, where the model ranks by them
    captions: bool = True
    precision: str | None = None
    dimensions: int | None = None
    replace: bool = False
    trust_code: bool = False


def encode_to_folder(source: Path, run: Path, out: Path, options: FolderOptions, device: torch.device) -> None:
    """Encode a folder of photos, a table or shards. Call it on every rank."""
    model = load_model(run, device, trust_code=options.trust_code, dimensions=options.dimensions)
    model.check_reads_photos()
    scorer = model.scorer
    tokens = scorer.uses_tokens if options.tokens is None else options.tokens
    identity = model_identity(run, model)
    record = record_of_model(identity, pooling_of(scorer), floors_regions(scorer), widths_of(model), tokens)
    if len(set(from_each_rank(lambda: record.model_sha256))) > 1:
        raise TernError(f"The ranks have loaded different weights from {run}. Export a run that is not training.")

    with ExitStack() as stack:
        leader = _Leader(out, stack, options.replace)
        precision = from_leader(lambda: model.photo_feed(options.precision, leader.open().precision).precision)
        record = replace(record, precision=precision)
        from_leader(lambda: leader.draft.begin(record))
        from_each_rank(lambda: _check_is_shared(out))
        listing = list_for_export(source, options.overrides, options.split, out)
        plan = from_leader(lambda: leader.plan(listing, record, options, device))
        rewrite_parts(plan, out)
        encode_parts(plan, model, out)
        from_leader(lambda: leader.finish(plan.record, plan.keys))


def copy_to_folder(source: ExportSource, out: Path, *, tokens: bool | None, captions: bool, replace: bool) -> None:
    """Write what a store, an index or another export gives. Call it on every rank; rank 0 writes."""
    record = source.record(len(source.widths) > 1 if tokens is None else tokens)
    image_batches = map(source.with_portable_files, source.images)
    caption_batches = map(source.with_portable_files, source.captions if captions else ())
    write_folder(out, record, image_batches, caption_batches, replace=replace)


def write_folder(
    out: Path,
    record: ExportRecord,
    images: Iterable[Entries],
    captions: Iterable[Entries] = (),
    *,
    replace: bool = False,
) -> None:
    """Write batches that are encoded already, in constant memory."""
    with ExitStack() as stack:
        leader = _Leader(out, stack, replace)
        from_leader(lambda: leader.open().begin(record))
        keys = []
        for kind, batches in (("image", iter(images)), ("caption", iter(captions))):
            for first in batches:  # the other ranks only take their turns in encoding
                if is_leader():
                    keys.append(_write_part(out, record, kind, chain([first], batches)))
        from_leader(lambda: leader.finish_copy(record, keys))


def _write_part(out: Path, record: ExportRecord, kind: str, batches: Iterator[Entries]) -> str:
    """Take batches until a part is full. Returns its key, which is a hash of its file."""
    with ExitStack() as stack:
        writer = PartWriter(out, record, stack)
        size = 0
        for entries in batches:
            writer.add(kind, entries)
            tokens = entries.encoding.tokens if record.has_tokens else None
            size += entries.encoding.vectors.nbytes + (tokens.values.nbytes if tokens else 0)
            if size >= _PART_BYTES:
                break
        writer.close()
        with (writer.folder / kind).open("rb") as stream:
            key = hashlib.file_digest(stream, "sha256").hexdigest()[:KEY_DIGITS]
        writer.commit(key)
    return key


def _check_is_shared(out: Path) -> None:
    if not (out / DRAFT_FOLDER).is_dir():
        raise TernError(f"Not every rank sees {out}. Choose a folder on a file system that all nodes share.")


class _Leader:
    """Rank 0's steps."""

    draft: FolderDraft

    def __init__(self, out: Path, stack: ExitStack, replace: bool) -> None:
        self._out = out
        self._stack = stack
        self._replace = replace

    def open(self) -> FolderDraft:
        self.draft = FolderDraft(self._out, self._stack, replace=self._replace)
        return self.draft

    def plan(self, listing: ExportListing, record: ExportRecord, options: FolderOptions, device: torch.device) -> Plan:
        overrides = options.overrides
        fields = [column.field for column in listing.columns]
        record = replace(
            record,
            columns=listing.columns,
            photo_folder=listing.photo_folder,
            group_field=overrides.group_field and find_field(fields, overrides.group_field, "to group by"),
        )
        plan = plan_parts(
            listing,
            record,
            self.draft,
            span=choose_span(listing.size, world_size(), device.type == "cuda"),
            with_captions=options.captions,
            id_field=overrides.id_field,
        )
        remaining = sum(part.size for part in plan.to_encode)
        if remaining < listing.size:
            log.info("%s of %s are encoded already.", f"{listing.size - remaining:,}", counted(listing.size, "photo"))
        if plan.to_rewrite:
            log.info("Renewing the fields of %s.", counted(sum(part.size for part, *_ in plan.to_rewrite), "photo"))
        if remaining:
            log.info("Encoding %s in %s.", counted(remaining, "photo"), record.precision)
        return plan

    def finish_copy(self, record: ExportRecord, keys: Sequence[str]) -> None:
        try:
            self.draft.check_keeps_all(keys)
        except TernError:
            self.draft.discard_new_parts(keys)
            raise
        self.finish(record, keys)

    def finish(self, record: ExportRecord, keys: Sequence[str]) -> None:
        parts = self.draft.parts(keys)
        counts = count_rows(parts)
        reasons = abridge(list(islice(self._reasons(parts), _REASONS_SHOWN)), _REASONS_SHOWN, counts["skipped"])
        if not counts["images"]:
            raise TernError(f"None of the photos could be read: {reasons}.")
        self.draft.publish(record, parts)
        if counts["skipped"]:
            listed = self._out / "_skipped"
            log.warning("Skipped %s, which %s lists: %s.", counted(counts["skipped"], "photo"), listed, reasons)
        log.info(
            "%s holds %s and %s, in %s.",
            self._out,
            counted(counts["images"], "image"),
            counted(counts["captions"], "caption"),
            counted(len(parts), "part"),
        )
        if record.lacks_tokens:
            log.warning("Its single vectors only shortlist, so tern can neither index nor upload them.")

    def _reasons(self, parts: Sequence[PartRecord]) -> Iterator[str]:
        """Why each photo was skipped."""
        for part in parts:
            if "skipped" in part.rows:
                lines = self.draft.file(part, "skipped").read_text(encoding="utf-8").splitlines()
                yield from (json.loads(line)["reason"] for line in lines)
