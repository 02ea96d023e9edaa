"""A collection's record, as Qdrant's metadata and vector settings."""

import json
from dataclasses import replace
from typing import Any

from qdrant_client import models

from tern.index.databases.errors import DatabaseError
from tern.index.databases.record import CollectionRecord
from tern.index.manifest import ModelRecord

VECTOR = "vector"
REGIONS = "regions"
RECORD_KEY = "tern_record"  # a collection of tern 0.2 lacks it


def vector_settings(record: CollectionRecord) -> dict[str, models.VectorParams]:
    # Dot, since Cosine would normalise a query's words, whose lengths may be their weights.
    settings = {VECTOR: models.VectorParams(size=record.width, distance=models.Distance.DOT)}
    if record.region_width:
        # Regions only score a shortlist, so they need no graph, and are read from disk when they are asked for.
        settings[REGIONS] = models.VectorParams(
            size=record.region_width,
            distance=models.Distance.DOT,
            multivector_config=models.MultiVectorConfig(comparator=models.MultiVectorComparator.MAX_SIM),
            hnsw_config=models.HnswConfigDiff(m=0),
            memory=models.Memory.COLD,
        )
    return settings


def metadata_of(record: CollectionRecord) -> dict[str, str]:
    """The record is one text, so that an update replaces it whole. The other keys are for users' own programs."""
    return {
        "tern_index": record.source,
        "tern_model": record.model.sha256,
        "tern_pooling": record.pooling,
        RECORD_KEY: json.dumps(record.as_json()),
    }


def record_of(config: models.CollectionConfig, name: str) -> CollectionRecord:
    """Refuses a collection that tern did not make."""
    metadata = config.metadata or {}
    if "tern_index" not in metadata:
        raise DatabaseError(f"The collection {name} exists, and tern did not make it. Choose another `collection`.")
    try:
        if RECORD_KEY not in metadata:
            return _record_of_tern_0_2(metadata, config.params.vectors)
        values = json.loads(metadata[RECORD_KEY])
    except (KeyError, TypeError, ValueError) as error:
        raise DatabaseError(
            f"The metadata of the collection {name} is damaged ({error}). Delete it, and upload it again."
        ) from error
    # A user may have set `tern_index`, after moving the source.
    return replace(CollectionRecord.from_json(values, name), source=metadata["tern_index"])


def _record_of_tern_0_2(metadata: dict[str, Any], vectors: Any) -> CollectionRecord:
    """Enough for an upload to know the collection as its own. It counts as unfinished until that has rewritten it."""
    return CollectionRecord(
        source=metadata["tern_index"],
        model=ModelRecord(path="", sha256=metadata["tern_model"]),
        pooling=metadata["tern_pooling"],
        width=vectors[VECTOR].size,
        region_width=vectors[REGIONS].size if REGIONS in vectors else None,
    )
