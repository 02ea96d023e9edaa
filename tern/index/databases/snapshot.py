"""Opens a collection in a database for searching, as `IndexSnapshot` opens a folder."""

import os
import weakref
from pathlib import Path

from tern.index.candidates import DEFAULT_CANDIDATES, Candidates
from tern.index.databases.connecting import open_collection
from tern.index.databases.errors import UNAVAILABLE, DatabaseError
from tern.index.databases.gallery import CollectionGallery
from tern.index.databases.model import load_collection_model
from tern.index.databases.record import CollectionRecord
from tern.index.fields import FieldSummary
from tern.index.gallery import Gallery
from tern.index.items import Item
from tern.index.location import CollectionAddress, only_local
from tern.index.manifest import Manifest
from tern.index.segment_gallery import SegmentGallery
from tern.index.segments import SegmentList
from tern.index.snapshot_base import Snapshot


class _Connection:
    """Shared by a collection's successive snapshots, and closed when the last of them is gone."""

    def __init__(self, address: CollectionAddress) -> None:
        self.database = open_collection(address.url, address.name)
        weakref.finalize(self, self.database.close)


class CollectionSnapshot(Snapshot):
    """A collection's record at one moment, with its model. The rows are read as they are when a search runs."""

    is_isolated = False

    def __init__(
        self, address: CollectionAddress, *, trust_code: bool = False, earlier: "CollectionSnapshot | None" = None
    ) -> None:
        self.location = address
        self.trust_code = trust_code
        self._connection: _Connection = earlier._connection if earlier else _Connection(address)
        self._is_readable = True
        record = self._connection.database.read_record()
        self._record: CollectionRecord = record
        if record.state is None:
            raise DatabaseError(f"The upload of {address} is not finished. Run `tern export` again; it continues.")
        if earlier is not None and earlier._has_model_of(record):
            self.model = earlier.model
        else:
            self.model = load_collection_model(address, record, trust_code)
        self.manifest = Manifest(
            model=record.model,
            state=record.state,
            fields=record.fields,
            id_field=record.id_field,
            group_field=record.group_field,
        )
        self.images = CollectionGallery(self._connection.database, record)
        self.captions = SegmentGallery("captions", SegmentList())  # a collection has none
        self.photo_folder = Path(record.photo_folder) if record.photo_folder else None
        self._folders_of_photos = [folder for folder in (record.photo_folder, record.outside_folder) if folder]

    def is_current(self) -> bool:
        try:
            record = self._connection.database.read_record()
        except Exception:
            self._is_readable = False
            raise
        # Another model's vectors, under the same name, would give this model's queries meaningless results.
        self._is_readable = record.state is not None and self._has_model_of(record)
        return record == self._record

    def why_unreadable(self) -> str | None:
        return None if self._is_readable else UNAVAILABLE

    def candidates(self, gallery: Gallery, name: str) -> Candidates:
        if name != DEFAULT_CANDIDATES:
            raise only_local("take its `candidates` from elsewhere")
        return self._connection.database

    @property
    def fields(self) -> list[FieldSummary]:
        return self._record.summaries

    @property
    def has_photos(self) -> bool:
        """False too where the photos are not on this machine."""
        return any(map(os.path.isdir, self._folders_of_photos))  # `Path.is_dir` may raise

    def path(self, item: Item) -> Path | None:
        """None for a file outside the record's folders, since others may be able to write to the database."""
        if self.photo_folder is None or not item.file or item.is_copied or "\0" in item.file:
            return None
        path = Path(os.path.normpath(self.photo_folder / item.file))
        return path if any(map(path.is_relative_to, self._folders_of_photos)) else None

    def _has_model_of(self, record: CollectionRecord) -> bool:
        return (record.model.sha256, record.width) == (self._record.model.sha256, self._record.width)
