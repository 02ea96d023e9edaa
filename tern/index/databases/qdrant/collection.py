"""Reads a collection in Qdrant for a search. No request is repeated, so a server that is down fails it at once."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

import numpy as np
from qdrant_client import models

from tern.index.candidates import CandidateQuery
from tern.index.conditions import Condition
from tern.index.databases.base import DatabaseCollection
from tern.index.databases.errors import DatabaseError
from tern.index.databases.qdrant.connection import QdrantConnection
from tern.index.databases.qdrant.filter_keys import ALIAS_KEY, keyword
from tern.index.databases.qdrant.filters import qdrant_filter
from tern.index.databases.qdrant.metadata import RECORD_KEY, REGIONS, VECTOR, record_of
from tern.index.databases.qdrant.points import (
    BOXES,
    ID_KEYS,
    ITEM_KEYS,
    entries_of,
    is_ours,
    item_of,
    payload_of,
    point_ids,
)
from tern.index.databases.record import CollectionRecord
from tern.index.items import Entries, Item
from tern.runtime.batching import batches_of

_TIMEOUT = 10  # seconds
# The least beam of a search of the graph. Qdrant's own is 100; texts lie apart from the images, so they get a margin.
_HNSW_EF = 512
# The poolings that rank as Qdrant's MaxSim does, plus this multiple of the single vectors' cosine.
_WEIGHT_OF_COSINE = {"MrSw": 0, "MrAVGw": 0, "fused": 1}


class QdrantCollection(DatabaseCollection):
    """See `DatabaseCollection`. It keeps to the limits of strict mode that `read_record` last found."""

    def __init__(self, url: str, name: str) -> None:
        self._connection = QdrantConnection(url, name, _TIMEOUT)
        self._client = self._connection.client
        self._send = self._connection.send
        self.url = url  # the connection has refused one with a password
        self.name = name
        self._pooling: str | None = None  # as `read_record` last found it

    def read_record(self) -> CollectionRecord:
        config = self._connection.read_info().config
        record = record_of(config, self.name)
        if RECORD_KEY not in (config.metadata or {}):
            raise DatabaseError(
                f"The collection {self.name} is from tern 0.2, and lacks what a search needs. "
                "Run its upload again, with `tern export INDEX --to qdrant`."
            )
        self._pooling = record.pooling
        return record

    def best_ids(self, query: CandidateQuery, count: int, conditions: Sequence[Condition]) -> Sequence[str]:
        """Qdrant ranks the shortlist itself where it can, since regions are slow to send as JSON."""
        cosines = self._nearest(query.vector, count, conditions)
        if query.words is None or query.top is None or self._pooling not in _WEIGHT_OF_COSINE:
            return list(cosines)
        weight = _WEIGHT_OF_COSINE[self._pooling]
        scores = {
            image_id: max_sim + weight * cosines[image_id]
            for image_id, max_sim in self._max_sims(query.words, list(cosines))
        }
        return sorted(scores, key=lambda image_id: (-scores[image_id], image_id))[: query.top]

    def entries(self, ids: Sequence[str], *, with_tokens: bool) -> Entries | None:
        retrieve = partial(
            self._client.retrieve,
            self.name,
            with_payload=[*ITEM_KEYS, BOXES] if with_tokens else ITEM_KEYS,
            with_vectors=True if with_tokens else [VECTOR],
        )
        points: list[models.Record] = []
        for batch in batches_of(point_ids(dict.fromkeys(ids)), self._connection.points_per_read):
            points += filter(is_ours, self._send(partial(retrieve, batch)))
        return entries_of(points) if points else None

    def items(self) -> Iterator[Item]:
        return map(item_of, self._scroll(None, ITEM_KEYS))

    def id_of_alias(self, alias: str) -> str | None:
        has_alias = models.FieldCondition(key=ALIAS_KEY, match=models.MatchValue(value=keyword(alias)))
        points = self._scroll(models.Filter(must=[has_alias]), ID_KEYS)
        return next((payload_of(point)["id"] for point in points), None)

    def close(self) -> None:
        self._client.close()

    def _nearest(self, vector: np.ndarray, count: int, conditions: Sequence[Condition]) -> dict[str, float]:
        """The `count` highest inner products with single vectors, by id."""
        request = partial(
            self._client.query_points,
            self.name,
            vector.tolist(),
            using=VECTOR,
            query_filter=qdrant_filter(conditions),
            search_params=self._search_params(count),
            with_payload=ID_KEYS,
        )
        scores: dict[str, float] = {}
        offset = 0
        # It takes several pages where strict mode limits their size, or where users' own points take up places.
        while len(scores) < count:
            limit = max(count, offset)
            limit = min(limit, self._connection.limits.max_query_limit or limit)
            points = self._send(partial(request, limit=limit, offset=offset)).points
            scores |= {payload_of(point)["id"]: point.score for point in points if is_ours(point)}
            if len(points) < limit:
                break
            offset += limit
        return dict(islice(scores.items(), count))

    def _max_sims(self, words: np.ndarray, ids: list[str]) -> Iterator[tuple[str, float]]:
        """Each image's sum, over the words, of their best inner product with a region."""
        request = partial(self._client.query_points, self.name, words.tolist(), using=REGIONS, with_payload=ID_KEYS)
        for batch in batches_of(point_ids(ids), self._connection.points_per_read):
            among = models.Filter(must=[models.HasIdCondition(has_id=batch)])
            answer = self._send(partial(request, query_filter=among, limit=len(batch)))
            yield from ((payload_of(point)["id"], point.score) for point in answer.points)

    def _search_params(self, count: int) -> models.SearchParams:
        beam = max(_HNSW_EF, 2 * count)
        return models.SearchParams(
            hnsw_ef=min(beam, self._connection.limits.search_max_hnsw_ef or beam),
            acorn=models.AcornSearchParams(enable=True),  # for filters on several keys, which no key's links serve
        )

    def _scroll(self, selection: models.Filter | None, keys: list[str]) -> Iterator[models.Record]:
        for page in self._connection.pages(keys, selection):
            yield from filter(is_ours, page)
