"""Converts between images and Qdrant's points."""

import json
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from qdrant_client import models

from tern.data.ragged import Ragged
from tern.errors import TernError
from tern.index.aliases import public_id
from tern.index.databases.qdrant.filter_keys import ROOT, filter_values, is_utf8
from tern.index.databases.qdrant.metadata import REGIONS, VECTOR
from tern.index.items import Entries, Item
from tern.models.encoding import Encoding

Point = models.Record | models.ScoredPoint

ID_KEYS = ["id", "digest"]  # of the payload: what `is_ours` needs
_OPTIONAL_KEYS = ("stamp", "sha256", "is_copied")
ITEM_KEYS = [*ID_KEYS, "file", "fields", *_OPTIONAL_KEYS]
BOXES = "boxes"
_MOST_NUMBERS = 2**20 - 1  # in one of Qdrant's multivectors
_DECIMALS = 8  # far finer than an index's 16 and 8 bits, in half the JSON


def point_ids(image_ids: Iterable[str]) -> list[models.ExtendedPointId]:
    """Qdrant takes only numbers and UUIDs. An id that no point can have is left out."""
    return [_point_id(image_id) for image_id in image_ids if is_utf8(image_id)]


def is_ours(point: Point) -> bool:
    """False for a point that a user has added, which an upload leaves alone and a search passes over."""
    payload = point.payload or {}
    return "digest" in payload and str(point.id) == _point_id(str(payload.get("id")))


def payload_of(point: Point) -> dict[str, Any]:
    return point.payload or {}


def points_of(entries: Entries, digests: Sequence[bytes], kinds: Mapping[str, str]) -> Iterator[models.PointStruct]:
    """`kinds` has the kind of each field."""
    for row, item in enumerate(entries.items):
        payload = _item_payload(item, kinds) | {"digest": digests[row].hex()}
        encoding = entries.encoding[row : row + 1]
        vectors = {VECTOR: _as_list(encoding.vectors[0])}
        if encoding.tokens is not None:
            _check_size(item, encoding.tokens.values)
            vectors[REGIONS] = _as_list(encoding.tokens.values)
        if encoding.boxes is not None:
            payload[BOXES] = _as_list(encoding.boxes.values)
        yield models.PointStruct(id=_point_id(item.id), vector=vectors, payload=payload)


def item_of(point: Point) -> Item:
    payload = payload_of(point)
    return Item(**{key: value for key, value in payload.items() if key in Item._fields})


def entries_of(points: Sequence[Any]) -> Entries:
    """Regions and boxes are included if all the points were read with them."""
    vectors = torch.from_numpy(np.array([point.vector[VECTOR] for point in points], np.float32))
    regions = _ragged([point.vector.get(REGIONS) for point in points])
    boxes = _ragged([point.payload.get(BOXES) for point in points])
    return Entries([item_of(point) for point in points], Encoding(vectors, regions, boxes))


def _point_id(image_id: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_URL, image_id))


def _item_payload(item: Item, kinds: Mapping[str, str]) -> dict[str, Any]:
    payload: dict[str, Any] = {"id": item.id, "file": item.file, "fields": dict(item.fields)}
    if not is_utf8(json.dumps(payload, ensure_ascii=False)):
        raise TernError(f"The name or a field of {item.id!a} is not UTF-8, as Qdrant needs. Rename it.")
    payload |= {key: getattr(item, key) for key in _OPTIONAL_KEYS if getattr(item, key)}
    payload[ROOT] = filter_values(item.fields, kinds)
    alias = public_id(item.id)
    if alias != item.id:
        payload[ROOT]["alias"] = alias
    return payload


def _check_size(item: Item, regions: torch.Tensor) -> None:
    if regions.numel() > _MOST_NUMBERS:
        raise TernError(
            f"The regions of {item.id} hold {regions.numel():,} numbers, and Qdrant takes {_MOST_NUMBERS:,}. "
            "Index fewer regions, or use a narrower model."
        )


def _as_list(tensor: torch.Tensor) -> Any:
    return tensor.numpy().astype(float).round(_DECIMALS).tolist()


def _ragged(rows_of_points: Sequence[Any]) -> Ragged | None:
    if None in rows_of_points:
        return None
    values = np.concatenate([np.array(rows, np.float32) for rows in rows_of_points])
    return Ragged(torch.from_numpy(values), np.array([len(rows) for rows in rows_of_points]))
