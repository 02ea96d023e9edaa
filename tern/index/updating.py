"""Brings an index in line with its source, encoding only what is new, and retaining the rest.

The index keeps what was added, updated and deleted by id, and indexed photos that cannot be read now.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from tern.data.precision import is_finer
from tern.errors import TernError, abridge
from tern.index.absent_edits import with_absent_edits
from tern.index.draft import IndexDraft
from tern.index.gallery_update import caption_for_same_encoding
from tern.index.items import Entries, Item, PackedItems
from tern.index.kept_edits import KeptEdits
from tern.index.kinds import chosen_value_kinds
from tern.index.listing import Listing
from tern.index.manifest import Manifest, ModelRecord, read_manifest_if_any
from tern.index.overrides import with_overrides
from tern.index.source_checks import check_removal, is_same_source, is_unreachable
from tern.index.sources.base import IndexSource
from tern.index.sources.photos import warn_of_skipped
from tern.index.update_lock import UpdateLock
from tern.io.files import record_path
from tern.runtime.distributed import from_leader, is_leader

log = logging.getLogger(__name__)


def update_from_source(
    source: IndexSource, listing: Listing, out: Path, identity: ModelRecord, lock: UpdateLock | None = None
) -> Manifest:
    """Every rank encodes its shard. Rank 0, which must hold the write lock, plans the update and writes it.

    Given its `lock`, it lets changes by id in while it encodes. If there were any, it plans again, as after an
    interruption, and finds its encodings in the draft.
    """
    with ExitStack() as stack:
        update = _IndexUpdate(source, listing, out, stack, lock)
        from_leader(lambda: update.open(identity))
        for entries in source.images(from_leader(update.plan_images)):
            if is_leader():
                update.images.add(update.with_overrides(entries))
        for entries in source.captions(from_leader(update.plan_captions)):
            if is_leader():
                update.captions.add(update.with_overrides(entries))
        if from_leader(update.regain_index):
            return from_leader(update.finish)
    return update_from_source(source, listing, out, identity)


class _IndexUpdate:
    """Rank 0's part of an update. Its steps are `open`, `plan_images`, `plan_captions`, `regain_index` and `finish`."""

    def __init__(
        self, source: IndexSource, listing: Listing, out: Path, stack: ExitStack, lock: UpdateLock | None
    ) -> None:
        self._source = source
        self._listing = listing
        self._options = listing.options
        self._out = out
        self._stack = stack
        self._lock = lock

    def open(self, identity: ModelRecord) -> None:
        """Open the index or create an empty one, and open the draft for its new rows."""
        source = self._source
        earlier = read_manifest_if_any(self._out)
        # A field that only added photos have may be given a kind too.
        chosen = chosen_value_kinds(self._listing.chosen_kinds, list(earlier.fields) if earlier else [])
        self._kinds = chosen | dict(source.field_kinds)
        self._draft = IndexDraft(
            self._out,
            source.model,
            identity,
            self._options,
            self._stack,
            precision=source.precision,
            reranker_origins=source.reranker_origins,
            kinds=self._kinds,
        )
        self._manifest = self._draft.manifest
        self.images = self._draft.images
        self.captions = self._draft.captions
        self._edits = KeptEdits(self._out, self._draft, source, self._listing, self._kinds)
        self._text_fields = self._options.text_fields_among(source.field_kinds, self._manifest)

    def plan_images(self) -> Sequence[int]:
        """Returns the positions of the images to encode."""
        source = self._source
        self._missing_ids = self.images.ids_missing_from(source.image_items)
        edited = self._check_source()
        if not self._options.discards_edits:
            self._edits.keep(edited, self._is_same_source)

        # Photos of a one-off lower precision are encoded again only on request.
        lowest = self._manifest.precision if self._options.precision else self._manifest.usual_precision
        self._reencodes = self.images.indexed_count > 0 and is_finer(source.precision, lowest)
        if self._reencodes:
            log.info("The index has photos in %s, so all is encoded again in %s.", lowest, source.precision)
        positions = self.images.plan(
            source.image_items,
            is_unchanged=self._is_unchanged,
            item_for_same_encoding=self._item_for_same_encoding,
            skipped_images=self._edits.added_ids | self._edits.deleted_ids,
            reencode=self._reencodes,
            as_stored=partial(with_overrides, overrides=self._edits.overrides),
        )
        if self.images.copied_count:
            log.info("Renewed the fields or the place of %d photos.", self.images.copied_count)
        unchanged_count = len(source.image_items) - self.images.skipped_count - len(positions)
        if unchanged_count:
            log.info("Kept %d unchanged photos; %d are new or changed.", unchanged_count, len(positions))
        self._admit_writers_while_encoding(positions)
        return positions

    def with_overrides(self, entries: Entries) -> Entries:
        return replace(entries, items=[with_overrides(item, self._edits.overrides) for item in entries.items])

    def plan_captions(self) -> Sequence[int]:
        """Returns the positions of the captions to encode, now that it is known which photos could be read."""
        warn_of_skipped(self._source.unread)
        self._listing.warn_of_unreachable()
        missing_images = set(self._source.unread)
        if self._is_same_source and not self._options.discards_edits:
            missing_images -= self._retain_unreadable_images()
        positions = self.captions.plan(
            self._source.caption_items,
            is_unchanged=Item.__eq__,
            item_for_same_encoding=caption_for_same_encoding,
            skipped_images=missing_images | self._edits.added_ids | self._edits.deleted_ids,
            as_stored=partial(with_overrides, overrides=self._edits.overrides),
        )
        self._admit_writers_while_encoding(positions)
        return positions

    def regain_index(self) -> bool:
        """Take the write lock back. Returns False if the index has changed, so that the plan is out of date."""
        if self._lock is None:
            return True
        self._draft.save()
        self._lock.exclude_writers()
        is_current = self._draft.is_current()
        if not is_current:
            log.info("The index has been changed meanwhile, so it is compared with the source once more.")
        return is_current

    def finish(self) -> Manifest:
        source = self._source
        manifest = replace(self._options.with_faiss_choices(self._manifest), text_fields=self._text_fields)
        removed_ids = self.images.unretained(self._missing_ids) - self._edits.added_ids
        if removed_ids:
            log.info(
                "Removed %d images that the source no longer has: %s.", len(removed_ids), abridge(sorted(removed_ids))
            )
        unread_files = [item.file for item in source.images_among(source.unread.keys()) if item.file]
        other_kinds = {name: kind for name, kind in manifest.fields.items() if name not in self._kinds}
        manifest = replace(
            self._with_precision(manifest),
            source=self._listing.record(self._out, unread_files),
            photo_folder=record_path(source.collection.photo_folder, self._out),
            reranker_origins=source.reranker_origins,
            fields={**source.field_kinds, **self._kinds, **other_kinds},
            chosen_kinds=self._listing.chosen_kinds,
            conventions=self._listing.conventions,
            caption_fields=self._listing.catalogue.caption_fields if self._listing.catalogue else [],
            group_field=source.collection.group_field,
            id_field=source.collection.id_field,
            has_added=bool(self._edits.added_ids),
            has_overrides=bool(self._edits.overrides),
        )
        return self._draft.commit(with_absent_edits(self._out, manifest, self._edits.absent_edits()))

    def _admit_writers_while_encoding(self, positions: Sequence[int]) -> None:
        is_in_use = self._manifest.generation is not None
        if self._lock is not None and positions and is_in_use:
            self._lock.admit_writers()

    def _check_source(self) -> list[Item]:
        """Refuse another source, or one that has lost much. Returns the images that were added or updated by id."""
        edited = []

        def images_from_source() -> Iterator[Item]:
            for image in self.images.indexed_items():
                if image.is_added or image.overridden:
                    edited.append(image)
                if not image.is_added:
                    yield image

        from_source = PackedItems(images_from_source())
        earlier_source = self._manifest.source
        self._is_same_source = is_same_source(self._out, earlier_source, from_source, self._listing, self._source)
        if self._is_same_source:
            added_ids = {image.id for image in edited if image.is_added}
            gone = [image_id for image_id in self._missing_ids if image_id not in added_ids]
            gone = [image_id for image_id in gone if not is_unreachable(image_id, self._listing)]
            check_removal(self._out, gone, len(from_source), self._listing)
        return edited

    def _is_unchanged(self, indexed: Item, offered: Item) -> bool:
        if indexed.overridden != offered.overridden:
            return False
        if offered.overridden and with_overrides(indexed, self._edits.overrides) != indexed:
            return False
        return self._source.is_unchanged(indexed, offered)

    def _item_for_same_encoding(self, indexed: Item, offered: Item) -> Item | None:
        item = self._source.item_for_same_encoding(indexed, offered)
        return None if item is None else with_overrides(item, self._edits.overrides)

    def _with_precision(self, manifest: Manifest) -> Manifest:
        """A lower precision that is asked of one update does not become the index's own."""
        used = self._source.precision
        if not self.images.indexed_count:
            return replace(manifest, precision=used, default_precision=None)
        is_one_off = self._options.precision is not None and is_finer(manifest.usual_precision, used)
        usual = manifest.usual_precision if is_one_off else used
        has_lower = not self._reencodes and is_finer(used, manifest.precision)
        lowest = manifest.precision if has_lower else used
        return replace(manifest, precision=lowest, default_precision=None if usual == lowest else usual)

    def _retain_unreadable_images(self) -> set[str]:
        """Keep indexed photos that cannot be read now, but update their fields from the table. Returns their ids."""
        unreachable_ids = [image_id for image_id in self._missing_ids if is_unreachable(image_id, self._listing)]
        unreadable = self.images.find([*self._source.unread, *unreachable_ids])
        unreadable_ids = unreadable.keys() - self._edits.added_ids
        at_risk = sorted(self.images.unretained(unreadable_ids))
        if not at_risk:
            return unreadable_ids
        new_rerankers = self._source.reranker_origins.keys() - self._manifest.reranker_origins.keys()
        if new_rerankers:
            raise TernError(
                f"The reranker {min(new_rerankers)} needs data for every photo, and {abridge(at_risk, 3)} cannot be "
                "read. Mend such photos or take them out of the source, or do without that reranker."
            )
        log.warning("Kept %d photos as they were indexed, since they cannot be read now.", len(unreadable_ids))
        images = [unreadable[image_id] for image_id in at_risk]
        if self._listing.kind == "table":
            images = [image._replace(fields=self._source.fields.get(image.id, {}), overridden=()) for image in images]
        self.images.keep_encodings([with_overrides(image, self._edits.overrides) for image in images])
        return unreadable_ids
