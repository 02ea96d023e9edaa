"""Changes a collection in Qdrant for an upload. Every request can be repeated, and is after a transient failure."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from qdrant_client import models
from qdrant_client.common.client_exceptions import QdrantException

from tern.errors import abridge
from tern.index.databases.errors import DatabaseError
from tern.index.databases.qdrant.connection import QdrantConnection, RequestTooLarge
from tern.index.databases.qdrant.filter_keys import ALIAS_KEY, EXACT_TEXT_INDEX, ROOT, payload_indexes
from tern.index.databases.qdrant.metadata import metadata_of, record_of, vector_settings
from tern.index.databases.qdrant.points import ID_KEYS, is_ours, payload_of, point_ids, points_of
from tern.index.databases.record import CollectionRecord
from tern.index.databases.writer import DIGEST_BYTES, CollectionWriter
from tern.index.items import Entries
from tern.runtime.batching import batches_of

log = logging.getLogger(__name__)

BATCH_BYTES = 8 << 20  # a quarter of what Qdrant takes by default
_PAUSES = (1, 2, 4, 8, 16)  # in seconds, before each further try
_TIMEOUT = 120  # seconds


class QdrantWriter(CollectionWriter):
    """See `CollectionWriter`."""

    def __init__(self, url: str, name: str) -> None:
        self._connection = QdrantConnection(url, name, _TIMEOUT, _PAUSES)
        self._client = self._connection.client
        self._send = self._connection.send
        self._kinds: dict[str, str] = {}  # of the fields
        self._was_absent = False  # when the upload began
        self.name = name

    def read_record(self) -> CollectionRecord | None:
        self._was_absent = not self._send(partial(self._client.collection_exists, self.name))
        if self._was_absent:
            return None
        return record_of(self._connection.read_info().config, self.name)

    def digests(self) -> Iterator[Sequence[tuple[str, bytes]]]:
        for page in self._connection.pages(ID_KEYS):
            payloads = [payload_of(point) for point in page if is_ours(point)]
            if payloads:  # tern 0.2's digests are longer, and match none of today's
                yield [(payload["id"], bytes.fromhex(payload["digest"])[:DIGEST_BYTES]) for payload in payloads]

    def prepare(self, record: CollectionRecord) -> None:
        self._send(partial(self._create_if_absent, record))
        info = self._connection.read_info()
        if not info.config.metadata:
            raise DatabaseError(
                f"This Qdrant cannot record whose a collection is. Delete {self.name}, and upgrade it to 1.16 or later."
            )
        if self._was_absent and record_of(info.config, self.name) != record:  # Qdrant has no lock for an upload
            raise DatabaseError(f"Another upload has just made the collection {self.name}. Run this again after it.")
        self._kinds = record.fields
        # Before any point, since Qdrant adds links for a key to its graph only while it builds that.
        self._create_indexes(record, info)
        self._save(record)

    def write(self, entries: Entries, digests: Sequence[bytes], replaced_ids: Sequence[str]) -> None:
        for batch in _batches(points_of(entries, digests, self._kinds), self._connection.points_per_write):
            self._upsert(batch)

    def remove(self, ids: Sequence[str]) -> None:
        for batch in batches_of(point_ids(ids), self._connection.points_per_write):
            self._change(partial(self._client.delete, self.name, batch))

    def finish(self, record: CollectionRecord) -> None:
        """Qdrant builds its graph meanwhile or later, and searches what is not yet in it exactly."""
        self._save(record)
        wanted = _indexes_of(record)
        for key in self._connection.read_info().payload_schema:
            if key.startswith(f"{ROOT}.") and key not in wanted:
                self._change(partial(self._client.delete_payload_index, self.name, key))

    def close(self) -> None:
        self._client.close()

    def _create_if_absent(self, record: CollectionRecord) -> None:
        if not self._client.collection_exists(self.name):  # a try whose answer was lost may have made it
            self._client.create_collection(self.name, vector_settings(record), metadata=metadata_of(record))

    def _create_indexes(self, record: CollectionRecord, info: models.CollectionInfo) -> None:
        indexes = _indexes_of(record)
        missing = [key for key in indexes if key not in info.payload_schema]
        limit = self._connection.limits.max_payload_index_count
        room = len(missing) if limit is None else max(limit - len(info.payload_schema), 0)
        for key in missing[:room]:
            self._change(partial(self._client.create_payload_index, self.name, key, indexes[key]))
        if missing[room:]:
            log.warning(
                "Qdrant's strict mode allows %d payload indexes, so it may refuse filters and groups by %s. "
                "Raise its max_payload_index_count or skip some fields, and run this again.",
                limit,
                abridge(missing[room:], 5),
            )

    def _save(self, record: CollectionRecord) -> None:
        self._send(partial(self._client.update_collection, self.name, metadata=metadata_of(record)))

    def _upsert(self, points: Sequence[models.PointStruct]) -> None:
        """Halves a batch that is too large for the server."""
        try:
            self._change(partial(self._client.upsert, self.name, points))
        except RequestTooLarge:
            if len(points) == 1:
                raise
            for half in batches_of(points, math.ceil(len(points) / 2)):
                self._upsert(half)

    def _change(self, request: Callable[..., models.UpdateResult]) -> None:
        """Returns once the change has taken effect."""

        def request_and_wait() -> None:
            status = request(wait=True).status
            if status != models.UpdateStatus.COMPLETED:
                raise QdrantException(f"a change was not completed, but {status.value}")

        self._send(request_and_wait)


def _indexes_of(record: CollectionRecord) -> dict[str, models.PayloadFieldSchema]:
    return {ALIAS_KEY: EXACT_TEXT_INDEX} | payload_indexes(record.fields)


def _batches(points: Iterable[models.PointStruct], most_points: int) -> Iterator[list[models.PointStruct]]:
    """Batches within `most_points` and `BATCH_BYTES`."""
    batch: list[models.PointStruct] = []
    batch_bytes = 0
    for point in points:
        point_bytes = len(point.model_dump_json().encode())
        if batch and (batch_bytes + point_bytes > BATCH_BYTES or len(batch) == most_points):
            yield batch
            batch = []
            batch_bytes = 0
        batch.append(point)
        batch_bytes += point_bytes
    if batch:
        yield batch
