"""Carries what was added, updated and deleted by id through an update from the source."""

import logging
from pathlib import Path

from tern.errors import TernError, abridge, counted
from tern.index.absent_edits import AbsentEdits, Override, read_absent_edits
from tern.index.added_photos import encode_added
from tern.index.draft import IndexDraft
from tern.index.items import Item, photo_of
from tern.index.kinds import with_kinds
from tern.index.listing import Listing
from tern.index.overrides import FieldChanges, log_overrides, open_overrides
from tern.index.source_checks import is_unreachable
from tern.index.sources.base import IndexSource
from tern.io.files import locate_path

log = logging.getLogger(__name__)


class KeptEdits:
    """It holds none until `keep` is called."""

    def __init__(
        self, out: Path, draft: IndexDraft, source: IndexSource, listing: Listing, kinds: dict[str, str]
    ) -> None:
        """`kinds` are those of the fields after the update. It gains any that only a returning image has."""
        self._out = out
        self._manifest = draft.manifest
        self._images = draft.images
        self._new_kinds = draft.new_kinds
        self._source = source
        self._listing = listing
        self._kinds = kinds
        self.added_ids: set[str] = set()  # the retained images that came from `Index.add`
        self.deleted_ids: set[str] = set()  # by `Index.delete`
        self.overrides: dict[str, FieldChanges] = {}  # by `Index.update`
        self._earlier_overrides: dict[str, Override] = {}  # the same as they were stored, also of absent images

    def keep(self, edited: list[Item], is_same_source: bool) -> None:
        """Take over the edits, and say where they depart from the source. `edited` are the added and updated images."""
        chosen = self._listing.chosen_kinds
        absent = read_absent_edits(self._out, self._manifest)
        edited_ids = {image.id for image in edited} | absent.deleted | absent.overrides.keys()
        offered = self._source.images_among(edited_ids)
        offered_ids = {image.id for image in offered}
        self._keep_overrides([image for image in edited if not image.is_added], offered, absent)

        added = with_kinds([image for image in edited if image.is_added], self._new_kinds, chosen)
        self.added_ids = {image.id for image in added}
        if added:
            self._keep_added(added, is_same_source)
            log.info("Kept %s added by id.", counted(len(added), "photo"))
        if replaced := sorted(self.added_ids & offered_ids):
            log.info("The source's rows of %s are overridden by photos added by id.", abridge(replaced))

        self.deleted_ids = absent.deleted
        left_out = sorted((self.deleted_ids & offered_ids) - self.added_ids)
        if left_out:
            log.info("Left out %s deleted by id: %s.", counted(len(left_out), "photo"), abridge(left_out))

    def _keep_overrides(self, edited: list[Item], offered: list[Item], absent: AbsentEdits) -> None:
        offered_ids = {image.id for image in offered}
        indexed = self._images.find(absent.overrides)
        waiting = {
            image_id: override
            for image_id, override in absent.overrides.items()
            if image_id not in indexed and image_id not in absent.deleted
        }
        self._earlier_overrides = waiting | {image.id: Override.of(image, self._manifest.fields) for image in edited}

        edited = [image for image in edited if image.id in offered_ids or is_unreachable(image.id, self._listing)]
        edited = with_kinds(edited, self._new_kinds, self._listing.chosen_kinds)
        for image_id in sorted(waiting.keys() & offered_ids):
            edited += self._in_present_kinds(image_id, waiting[image_id])
        # A very large source has its fields in its items alone.
        source_fields = {image.id: image.fields for image in offered if image.fields}
        source_fields |= {
            image.id: self._source.fields[image.id] for image in edited if image.id in self._source.fields
        }
        self.overrides = open_overrides(edited, source_fields)
        log_overrides(self.overrides)

    def _in_present_kinds(self, image_id: str, override: Override) -> list[Item]:
        """The changed fields of an image that has returned, or nothing if they no longer fit their kinds."""
        new_kinds = {}
        for name, kind in override.kinds.items():
            present_kind = self._kinds.setdefault(name, self._manifest.fields.get(name, kind))
            if present_kind != kind:
                new_kinds[name] = present_kind
        try:
            return with_kinds([override.as_item(image_id)], new_kinds, self._listing.chosen_kinds)
        except TernError:  # refusing would leave no remedy, since an absent image cannot be updated
            log.warning("%s is back without %s, which no longer fits the fields' kinds.", image_id, override.changes)
            return []

    def absent_edits(self) -> AbsentEdits:
        """What the index is to remember of images that it no longer holds. Call this once all are encoded."""
        offered = self._source.images_among(self._earlier_overrides.keys())
        taken_ids = {image.id for image in offered} - self._source.unread.keys()
        overrides = {image_id: kept for image_id, kept in self._earlier_overrides.items() if image_id not in taken_ids}
        if newly_absent := sorted(self._images.unretained(overrides)):
            log.info("The fields that were changed by id are kept for the return of %s.", abridge(newly_absent))
        return AbsentEdits(self.deleted_ids, overrides)

    def _keep_added(self, added: list[Item], is_same_source: bool) -> None:
        source = self._source
        photo_folder = locate_path(self._manifest.photo_folder, self._out)
        if not is_same_source and photo_folder is not None:  # a file is relative to the earlier source's folder
            added = [
                image if image.is_copied else image._replace(file=(photo_folder / str(image.file)).as_posix())
                for image in added
            ]
        if source.reranker_origins == self._manifest.reranker_origins:
            self._images.keep_encodings(added)
            return
        log.info("The rerankers' data is made again for the added photos.")
        photos = [photo_of(image, self._out, source.collection.photo_folder) for image in added]
        for entries in encode_added(added, photos, source.model, source.precision, source.reranker_origins):
            self._images.add(entries)
