"""Makes a collection in PostgreSQL or Qdrant hold a source's images. See docs/databases.md.

Each image is stored with a digest of itself. So the collection alone says what is left to do, after a kill or a change.
"""

import logging
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

import numpy as np

from tern.errors import TernError, abridge, counted
from tern.export.collection_summary import CollectionSummary
from tern.export.parquet import check_finite
from tern.export.sources import ExportSource
from tern.export.stored_digests import StoredDigests, image_digests
from tern.index.databases.record import CollectionRecord
from tern.index.databases.writer import CollectionWriter
from tern.index.format import INDEX, MODEL_FOLDER
from tern.index.items import Entries, Item
from tern.index.manifest import ModelRecord
from tern.index.source_checks import is_large_removal

log = logging.getLogger(__name__)


@dataclass
class UploadCounts:
    """How many images an upload wrote, found as they should be, and removed."""

    uploaded: int = 0
    unchanged: int = 0
    removed: int = 0


def upload_source(
    source: ExportSource, writer: CollectionWriter, *, allow_removal: bool = False, replace_source: bool = False
) -> UploadCounts:
    """Write the images that are new or changed, and then remove those that the source no longer has."""
    earlier = writer.read_record()
    first_batch = next(source.images, None)
    if first_batch is None:
        raise TernError(f"There is no image to upload in {source.name}.")
    record = _record_of(source, first_batch)
    stored = StoredDigests(writer.digests() if earlier else ())
    if earlier is not None:
        _check_is_ours(earlier, record, writer.name, replace_source)
        record = _following(earlier, record)
    if len(stored) and not allow_removal:
        _check_removal(stored, writer, source)

    writer.prepare(_during_upload(earlier, record))
    counts = UploadCounts()
    summary = CollectionSummary(record.fields, source.photo_folder)
    for entries in chain([first_batch], source.images):
        entries = Entries([_as_stored(item, source) for item in entries.items], entries.encoding)
        _write_changed(entries, record, stored, writer, counts)
        summary.add(entries.items)

    for ids in _absent_ids(stored, writer):
        writer.remove(ids)
        counts.removed += len(ids)
    record = replace(
        record,
        state=uuid.uuid4().hex,
        count=counts.uploaded + counts.unchanged,
        summaries=summary.field_summaries(),
        sample_ids=summary.sample_ids,
        outside_folder=summary.outside_folder,
    )
    writer.finish(record)

    changes = f"{counts.uploaded:,} uploaded, {counts.unchanged:,} unchanged, {counts.removed:,} removed"
    log.info("The collection %s holds %s: %s.", writer.name, counted(record.count, "image"), changes)
    if source.caption_count:
        log.info("Left out %s: a collection holds the images alone.", counted(source.caption_count, "caption"))
    return counts


def _record_of(source: ExportSource, batch: Entries) -> CollectionRecord:
    width, *region_width = source.widths
    location = source.location
    model = ModelRecord(**source.identity)
    model_folder = Path(model.path)  # or a name on the hub
    return CollectionRecord(
        source=location.as_uri(),
        model=replace(model, path=str(model_folder.resolve())) if model_folder.exists() else model,
        model_copy=str(location / MODEL_FOLDER) if INDEX.holds(location) else None,
        pooling=source.pooling,
        width=width,
        region_width=region_width[0] if region_width else None,
        has_boxes=batch.encoding.boxes is not None,
        fields=dict(source.field_kinds),
        list_fields=sorted(source.list_fields),
        id_field=source.id_field,
        group_field=source.group_field,
        photo_folder=str(source.photo_folder) if source.photo_folder else None,
    )


def _check_is_ours(earlier: CollectionRecord, record: CollectionRecord, name: str, replace_source: bool) -> None:
    if earlier.model.sha256 != record.model.sha256:
        raise TernError(f"The collection {name} holds another model's vectors. Choose another `collection`.")
    if (earlier.width, earlier.region_width) != (record.width, record.region_width):
        raise TernError(
            f"The collection {name} holds {_describe_vectors(earlier)}, and the source has "
            f"{_describe_vectors(record)}. Choose another `collection`."
        )
    if earlier.source != record.source and not replace_source:
        raise TernError(
            f"The collection {name} belongs to {earlier.source}. Choose another `collection`, "
            "or give `replace=True` if that source has moved here or this one takes its place."
        )


def _describe_vectors(record: CollectionRecord) -> str:
    return f"vectors of {record.width} dimensions {'with' if record.region_width else 'without'} regions"


def _following(earlier: CollectionRecord, record: CollectionRecord) -> CollectionRecord:
    """Count the fields whose type has changed. One that held lists stays a list, so that it changes at most once."""
    retypings = dict(earlier.retypings)
    list_fields = set(record.list_fields)
    for name in earlier.fields.keys() & record.fields.keys():
        has_same_kind = earlier.fields[name] == record.fields[name]
        if has_same_kind and name in earlier.list_fields:
            list_fields.add(name)
        elif not has_same_kind or name in list_fields:
            retypings[name] = retypings.get(name, 0) + 1
    return replace(record, retypings=retypings, list_fields=sorted(list_fields))


def _during_upload(earlier: CollectionRecord | None, record: CollectionRecord) -> CollectionRecord:
    """Searches go on meanwhile, and images that are not yet rewritten still have the fields that the source dropped."""
    if earlier is None:
        return record
    dropped_lists = [name for name in earlier.list_fields if name not in record.fields]
    return replace(
        record,
        fields=earlier.fields | record.fields,
        list_fields=sorted([*record.list_fields, *dropped_lists]),
        state=earlier.state,
        count=earlier.count,
        sample_ids=earlier.sample_ids,
        outside_folder=earlier.outside_folder,
        summaries=[summary for summary in earlier.summaries if record.fields.get(summary.name) == summary.kind],
    )


def _as_stored(item: Item, source: ExportSource) -> Item:
    """Only what a search uses, so that a photo which was merely touched is not uploaded again."""
    if not (item.stamp or item.is_added or item.overridden):
        return item
    stamp = None if item.sha256 else item.stamp  # for features without a photo, this is all that identifies them
    is_copied = item.is_copied or (item.is_added and source.photo_folder is None)
    return Item(item.id, item.file, stamp, fields=item.fields, sha256=item.sha256, is_copied=is_copied)


def _write_changed(
    entries: Entries, record: CollectionRecord, stored: StoredDigests, writer: CollectionWriter, counts: UploadCounts
) -> None:
    check_finite(entries)
    ids = [item.id for item in entries.items]
    digests = image_digests(entries, record.retypings)
    stored_digests = stored.mark(ids)
    rows = [row for row, digest in enumerate(digests) if digest != stored_digests[row]]
    counts.uploaded += len(rows)
    counts.unchanged += len(ids) - len(rows)
    if not rows:
        return
    if len(rows) < len(ids):
        entries = Entries([entries.items[row] for row in rows], entries.encoding[np.array(rows)])
    replaced_ids = [ids[row] for row in rows if stored_digests[row] is not None]
    writer.write(entries, [digests[row] for row in rows], replaced_ids)


def _check_removal(stored: StoredDigests, writer: CollectionWriter, source: ExportSource) -> None:
    for ids in source.image_ids():
        stored.mark(ids)
    removed = stored.unmarked_count
    if is_large_removal(removed, len(stored)):
        examples = list(islice(chain.from_iterable(_absent_ids(stored, writer)), 3))
        raise TernError(
            f"This upload would remove {removed:,} of the {len(stored):,} images in the collection {writer.name}: "
            f"{abridge(examples, 3, removed)}. Nothing was changed. "
            f"If {source.location} is whole, give `allow_removal=True`."
        )


def _absent_ids(stored: StoredDigests, writer: CollectionWriter) -> Iterator[list[str]]:
    """Batches of the stored ids that the source lacks. Only their hashes were kept, so they are read again."""
    if not stored.unmarked_count:
        return
    for batch in writer.digests():
        ids = stored.unmarked([image_id for image_id, _ in batch])
        if ids:
            yield ids
