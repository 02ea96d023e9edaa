"""Lists shards, each on one rank and a block at a time, and then gives each field one type across all of them."""

import hashlib
import json
import logging
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from tern.data.catalogue import records_with_images
from tern.data.columns import FieldValues, Notation, flat_texts
from tern.data.digests import sha256_of
from tern.data.field_columns import choose_columns
from tern.data.kinds.choices import check_are_fields
from tern.data.kinds.detection import detect_types
from tern.data.kinds.field_type import describe_fields
from tern.data.kinds.reading import typed_values
from tern.data.kinds.witnesses import Witnesses
from tern.data.layout import Layout, Record
from tern.data.listed_images import EMPTY_CAPTIONS, ListedImage, SkippedNames, list_images, nothing_left
from tern.data.summary import format_summary
from tern.errors import abridge
from tern.export.folder.blocks import Block, ExportListing, PhotoRow, raw_as_json, raw_row, write_blocks
from tern.index.items import SHA256_DIGITS
from tern.io.files import replacing_file
from tern.io.packed import PackedReader
from tern.io.photo_files import strict_stamp_of
from tern.runtime.distributed import from_leader
from tern.runtime.work_queue import shared_work
from tern.version import __version__

log = logging.getLogger(__name__)

_SUMMARY = "summary.json"  # written last, so it marks a shard's listing as complete
_RECORDS_AT_ONCE = 16_384
_NAMES_SHOWN = 5  # of what is skipped for one reason


def list_shards(layout: Layout, split: str, draft: Path) -> ExportListing:
    """Call it on every rank. A shard that an earlier attempt has listed is read again only if it has been touched."""
    shards = layout.each_file()
    names = from_leader(lambda: [_listing_name(shard, split) for shard in shards])
    unlisted = from_leader(lambda: [n for n, name in enumerate(names) if not (draft / name / _SUMMARY).exists()])
    with shared_work(unlisted, "Listing shards", len(shards), len(shards) - len(unlisted)) as (numbers, advance):
        for number in numbers:
            _list_shard(shards[number], split, draft / names[number])
            advance(1)
    return from_leader(lambda: _join(layout, [draft / name for name in names], split))


def _listing_name(shard: Layout, split: str) -> str:
    (container,) = shard.containers
    (file,) = container.paths
    roles = container.roles
    inputs = [__version__, file.resolve(), strict_stamp_of(file.stat()), shard.photos.folder, shard.overrides, split]
    inputs += [roles.describe(), sorted(roles.used)]
    return hashlib.sha256(ascii(inputs).encode()).hexdigest()[:24]


def _chosen_kinds(layout: Layout) -> dict[str, str]:
    overrides = layout.overrides
    group = {overrides.group_field: "text"} if overrides.group_field else {}
    return group | dict(overrides.fields)


def _list_shard(shard: Layout, split: str, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    witnesses = Witnesses(_chosen_kinds(shard))
    skipped: SkippedNames = {}
    blocks = write_blocks(folder, _photos_in(shard, split, witnesses, skipped))
    skipped.pop(EMPTY_CAPTIONS, None)
    summary = {
        "blocks": [block.size for block in blocks],
        "witnesses": [(row.where, _as_json(row), row.notation.name) for row in witnesses.rows],
        "skipped": {reason: (len(names), names[:_NAMES_SHOWN]) for reason, names in skipped.items()},
    }
    with replacing_file(folder / _SUMMARY) as file:
        file.write_text(json.dumps(summary), encoding="utf-8")


def _photos_in(shard: Layout, split: str, witnesses: Witnesses, skipped: SkippedNames) -> Iterator[PhotoRow]:
    """Each is hashed, by which its copies in other shards are recognised, and any later change of it."""
    assert shard.photos.folder is not None
    records = records_with_images(shard, skipped)
    with closing(PackedReader()) as reader:
        for some_records in _batches(records, shard.photos.folder):
            packed = [record for record in some_records if record.is_packed]
            for record in some_records:
                if not record.is_packed:
                    skipped.setdefault("rows without a photo", []).append(record.where)
            for image in list_images(packed, shard, skipped):
                if split not in ("all", image.split):
                    continue
                content = reader.read(shard.photos.folder / str(image.file))
                fields = _merged_fields(image)
                witnesses.add(fields)
                digest = hashlib.sha256(content).hexdigest()[:SHA256_DIGITS]
                yield PhotoRow(image.id, image.file, digest, _as_json(fields), image.captions)


def _batches(records: Iterator[Record], folder: Path) -> Iterator[list[Record]]:
    """None ends within a run of copies of one photo, since those are merged only within a batch."""

    def digest(record: Record) -> str | None:
        return sha256_of(folder / str(record.file)) if record.is_packed else None

    batch: list[Record] = []
    last_digest = None  # of a full batch's last photo
    for record in records:
        if len(batch) >= _RECORDS_AT_ONCE and (last_digest is None or digest(record) != last_digest):
            yield batch
            batch = []
        batch.append(record)
        if len(batch) == _RECORDS_AT_ONCE:
            last_digest = digest(record)
    if batch:
        yield batch


def _merged_fields(image: ListedImage) -> FieldValues:
    """The image's fields, flat and as they are written. One in which its rows differ becomes a list."""
    texts: dict[str, list[str]] = {}
    lists: set[str] = set()
    for row in image.image_fields:
        texts_of_row = defaultdict(list)
        for name, text, is_in_list in flat_texts(row):
            if text:
                texts_of_row[name].append(text)
            if is_in_list:
                lists.add(name)
        for name, new in texts_of_row.items():
            if texts.setdefault(name, new) != new:
                texts[name] = list(dict.fromkeys(texts[name] + new))
    if image.split:
        texts["split"] = [image.split]
    values = {name: cell if name in lists or len(cell) > 1 else cell[0] for name, cell in texts.items()}
    first = image.image_fields[0] if image.image_fields else FieldValues(str(image.file), {}, Notation.TYPED)
    return FieldValues(first.where, values, first.notation)


def _as_json(row: FieldValues) -> dict[str, Any]:
    return {name: raw_as_json(value) for name, value in row.values.items()}


def _join(layout: Layout, folders: Sequence[Path], split: str) -> ExportListing:
    """The listing of all shards, from the `folders` of their own."""
    assert layout.photos.folder is not None
    chosen = _chosen_kinds(layout)
    witnesses = Witnesses(chosen)
    blocks = []
    skipped_counts = Counter[str]()
    skipped_names: SkippedNames = {}
    for folder in folders:
        summary = json.loads((folder / _SUMMARY).read_text(encoding="utf-8"))
        blocks += [Block(folder / str(number), size) for number, size in enumerate(summary["blocks"])]
        for where, values, notation in summary["witnesses"]:
            witnesses.add(raw_row(where, values, Notation[notation]))
        for reason, (count, names) in summary["skipped"].items():
            skipped_counts[reason] += count
            skipped_names[reason] = (skipped_names.get(reason, []) + names)[:_NAMES_SHOWN]
    if not blocks and split == "all":
        raise nothing_left(layout.source, "image", skipped_names)

    types = detect_types(witnesses.rows, chosen, {})
    check_are_fields(layout.overrides.fields, {**layout.field_types, **types})
    log.info("%s", format_summary([*layout.summary(), *describe_fields(types)]))
    for reason, count in skipped_counts.items():
        names = [name.rstrip(".") for name in skipped_names[reason]]
        log.warning("Skipped %s (%s): %s.", reason, f"{count:,}", abridge(names, _NAMES_SHOWN, count))
    kinds = {name: field_type.kind for name, field_type in types.items()}
    return ExportListing(
        blocks=blocks,
        photo_folder=layout.photos.folder.resolve(),
        columns=choose_columns((typed_values(row, types) for row in witnesses.rows), kinds),
        is_packed=True,
        field_types=types,
    )
