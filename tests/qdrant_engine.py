"""One Qdrant collection on Qdrant's own engine, `qdrant-edge-py`. It takes and gives the JSON of the HTTP API.

The engine stores, indexes, filters and ranks. Strict mode and metadata belong to Qdrant's server, and are imitated.
"""

import numpy as np
import qdrant_edge as edge
from qdrant_client import models

_HNSW = {"m": 16, "ef_construct": 100, "full_scan_threshold": 10_000}  # a server's defaults
_LIMITED = {"max_query_limit": "limit", "upsert_max_batchsize": "upsert limit", "search_max_hnsw_ef": "hnsw_ef"}


class Refusal(Exception):
    def __init__(self, status, message):
        self.status, self.message = status, message


class EdgeCollection:
    def __init__(self, folder, request, strict):
        models.CreateCollection(**request)  # refuses a key that the API lacks
        self.folder, self.vectors, self.metadata = folder, request["vectors"], request.get("metadata")
        self.strict = strict  # the settings of strict mode
        self.indexes = {}  # each payload index's type, by its key
        folder.mkdir(parents=True)
        vectors = {name: _vector_params(params) for name, params in self.vectors.items()}
        optimizers = edge.EdgeOptimizersConfig(indexing_threshold=1)  # in KB; only `shard.optimize()` builds a graph
        self.shard = edge.EdgeShard.create(
            str(folder), edge.EdgeConfig(vectors, optimizers=optimizers, wal_enabled=False)
        )

    def close(self):
        self.shard.flush()
        self.shard.close()

    def open(self):
        self.shard = edge.EdgeShard.load(str(self.folder))

    def info(self, _):
        info = self.shard.info()
        config = {
            "params": {"vectors": self.vectors},
            "hnsw_config": _HNSW,
            "optimizer_config": {"default_segment_number": 0, "flush_interval_sec": 5},
            "strict_mode_config": {"enabled": True, **self.strict},
            "metadata": self.metadata,
        }
        return {
            "status": "green",
            "optimizer_status": "ok",
            "points_count": info.points_count,
            "indexed_vectors_count": info.indexed_vectors_count,
            "segments_count": info.segments_count,
            "config": config,
            "payload_schema": {key: {"data_type": kind, "points": 0} for key, kind in self.indexes.items()},
        }

    def update(self, request):
        merged = (self.metadata or {}) | request["metadata"]
        self.metadata = {key: value for key, value in merged.items() if value is not None}
        return True

    def create_index(self, request):
        key, schema = request["field_name"], request["field_schema"]
        limit = self.strict.get("max_payload_index_count")
        if limit is not None and len(self.indexes) >= limit:
            raise Refusal(400, f"Bad request: Collection already has the maximum number of payload indices ({limit}).")
        if isinstance(schema, dict):
            kind, index = schema["type"], edge.KeywordIndexParams(enable_hnsw=schema["enable_hnsw"])
        else:
            kind, index = schema, getattr(edge.PayloadSchemaType, schema.title())
        result = self._change(edge.UpdateOperation.create_field_index(key, index))
        self.indexes[key] = kind
        return result

    def delete_index(self, request):
        self.indexes.pop(request["field_name"], None)
        return self._change(edge.UpdateOperation.delete_field_index(request["field_name"]))

    def upsert(self, request):
        self._check_limit("upsert_max_batchsize", len(request["points"]))
        limit = self.strict.get("max_points_count")
        if limit is not None and self.shard.info().points_count >= limit:
            raise Refusal(400, f"Bad request: Max points count limit of {limit} reached!")
        return self._change(edge.UpdateOperation.upsert_points([edge.Point(**point) for point in request["points"]]))

    def delete(self, request):
        return self._change(edge.UpdateOperation.delete_points(request["points"]))

    def retrieve(self, request):
        self._check_limit("max_query_limit", len(request["ids"]))
        return [_point(point) for point in self.shard.retrieve(request["ids"], **_parts(request))]

    def scroll(self, request):
        self._check_limit("max_query_limit", request["limit"])
        selection = {"limit": request["limit"], "filter": self._filter(request.get("filter"))}
        points, offset = self.shard.scroll(edge.ScrollRequest(request.get("offset"), **selection, **_parts(request)))
        return {"points": [_point(point) for point in points], "next_page_offset": offset}

    def query(self, request):
        asked = edge.QueryRequest(offset=request.get("offset"), **self._stage(request), **_parts(request))
        points = self.shard.query(asked)
        return {"points": [_point(point) | {"score": point.score, "version": point.version} for point in points]}

    def _stage(self, request):
        """The arguments that a query and a prefetch share."""
        params = dict(request.get("params", {}))
        self._check_limit("max_query_limit", request["limit"])
        self._check_limit("search_max_hnsw_ef", params.get("hnsw_ef", 0))
        if "acorn" in params:
            params["acorn"] = edge.AcornSearchParams(**params["acorn"])
        return {
            "limit": request["limit"],
            "query": _scoring(request["query"], request.get("using")),
            "prefetches": [edge.Prefetch(**self._stage(stage)) for stage in _as_list(request.get("prefetch"))],
            "filter": self._filter(request.get("filter")),
            "params": edge.SearchParams(**params),
        }

    def _filter(self, clauses):
        if clauses is None:
            return None
        return edge.Filter(**{name: list(map(self._condition, _as_list(parts))) for name, parts in clauses.items()})

    def _condition(self, condition):
        if "has_id" in condition:
            return edge.HasIdCondition(set(condition["has_id"]))
        if "key" not in condition:
            return self._filter(condition)
        key = condition["key"]
        if "range" in condition:
            is_date = any(isinstance(bound, str) for bound in condition["range"].values())
            self._check_index(key, "datetime" if is_date else "float")
            return edge.FieldCondition(
                key, range=(edge.RangeDateTime if is_date else edge.RangeFloat)(**condition["range"])
            )
        match = condition["match"]
        if isinstance(match.get("value"), bool):
            self._check_index(key, "bool")
            return edge.FieldCondition(key, match=edge.MatchValue(np.bool_(match["value"])))  # it reads True as 1
        self._check_index(key, "keyword")
        return edge.FieldCondition(key, match=edge.MatchAny(**match) if "any" in match else edge.MatchValue(**match))

    def _check_index(self, key, kind):
        if self.strict.get("unindexed_filtering_retrieve") is False and self.indexes.get(key) != kind:
            raise Refusal(
                400, f'Bad request: Index required but not found for "{key}" of one of the following types: [{kind}].'
            )

    def _check_limit(self, setting, value):
        if value > self.strict.get(setting, value):
            raise Refusal(
                400, f'Bad request: Limit exceeded {value} > {self.strict[setting]} for "{_LIMITED[setting]}".'
            )

    def _change(self, operation):
        self.shard.update(operation)
        return {"operation_id": 0, "status": "completed"}


def _vector_params(params):
    is_multivector = "multivector_config" in params
    return edge.EdgeVectorParams(
        params["size"],
        getattr(edge.Distance, params["distance"]),
        on_disk=params.get("on_disk"),
        memory=getattr(edge.Memory, params["memory"].title()) if "memory" in params else None,
        multivector_config=edge.MultiVectorConfig(edge.MultiVectorComparator.MaxSim) if is_multivector else None,
        hnsw_config=edge.HnswIndexConfig(**_HNSW | params.get("hnsw_config", {})),
    )


def _scoring(query, using):
    if isinstance(query, list):
        return edge.Query.Nearest(query, using)
    if "nearest" in query:
        return edge.Query.Nearest(query["nearest"], using)
    if "sample" in query:
        return edge.Sample.Random
    return edge.Formula(edge.Expression.Sum([edge.Expression.Variable(term) for term in query["formula"]["sum"]]))


def _parts(request):
    return {"with_payload": request.get("with_payload", False), "with_vector": request.get("with_vector", False)}


def _point(point):
    return {"id": point.id, "payload": point.payload, "vector": point.vector}


def _as_list(value):
    return [value] if isinstance(value, dict) else value or []
