"""Turns a batch of images into rows of the table, and rows back into images."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tern.data.ragged import Ragged
from tern.errors import TernError
from tern.index.aliases import public_id
from tern.index.databases.postgres.columns import UNSTORABLE, FieldColumns, storable_text, text_key, wall_clock
from tern.index.fields import as_list
from tern.index.items import Entries, Item
from tern.index.quantization import dequantize, quantize
from tern.io.quick_json import to_json
from tern.models.encoding import Encoding

# The columns that every row has, in the order of `to_rows`, with the types in which COPY is given them. Binary COPY
# names no types, so bytes in pgvector's own layout make a halfvec, and UTF-8 makes json.
COPY_TYPES = {
    "id": "text",
    "file": "text",
    "vector": "bytea",
    "tern_regions": "bytea",
    "tern_boxes": "bytea",
    "tern_item": "bytea",
    "tern_alias": "text",
    "tern_digest": "bytea",
}
ITEM_COLUMNS = ("id", "file", "tern_item")  # what `to_item` takes

_HEADER_WORDS = 2  # a halfvec is big-endian words of 16 bits: its width, an unused one, and its numbers
_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "text": storable_text,
    "number": float,
    "date": wall_clock,
    "boolean": bool,
}


def to_rows(entries: Entries, digests: Sequence[bytes], fields: Sequence[FieldColumns]) -> list[tuple[Any, ...]]:
    """Each row has the values of `COPY_TYPES`, and then those of each field's `types`."""
    items = entries.items
    encoding = entries.encoding
    _check_names(items)
    nulls = [None] * len(items)
    columns: list[Sequence[Any]] = [
        [item.id for item in items],
        [item.file for item in items],
        _pack_vectors(encoding.vectors),
        nulls if encoding.tokens is None else _pack_regions(encoding.tokens),
        nulls if encoding.boxes is None else encoding.boxes.map(torch.Tensor.half).to_bytes(),
        [_item_json(item) for item in items],
        [alias if (alias := public_id(item.id)) != item.id else None for item in items],
        digests,
    ]
    for field in fields:
        values = [item.fields.get(field.field) for item in items]
        columns.append(_converted(values, _CONVERSIONS[field.kind], field.is_list))
        if field.key_name:
            columns.append(_converted(values, text_key, field.is_list))
    return list(zip(*columns, strict=True))


def to_item(image_id: str, file: str | None, details: dict[str, Any]) -> Item:
    return Item(image_id, file, **details)


def to_encoding(
    vectors: Sequence[bytes], regions: Sequence[bytes], boxes: Sequence[bytes], region_width: int | None
) -> Encoding:
    """From the values of three columns, of which the last two are empty if they were not read."""
    halves = np.frombuffer(b"".join(vectors), ">f2").reshape(len(vectors), -1)[:, _HEADER_WORDS:]
    single_vectors = torch.from_numpy(halves.astype(np.float16)).float()
    if not regions or region_width is None:
        return Encoding(single_vectors)
    layout = _region_layout(region_width)
    packed = np.frombuffer(b"".join(regions), layout)
    counts = np.array([len(of_image) // layout.itemsize for of_image in regions])
    tokens = Ragged(dequantize(packed["codes"].copy(), packed["length"].copy()), counts)
    if not boxes:
        return Encoding(single_vectors, tokens)
    corners = np.frombuffer(b"".join(boxes), "<f2").reshape(-1, 4).astype(np.float16)
    return Encoding(single_vectors, tokens, tokens.with_values(torch.from_numpy(corners)))


def _check_names(items: Sequence[Item]) -> None:
    for item in items:
        names = f"{item.id}{item.file}"
        if not names.isprintable() and UNSTORABLE.search(names):  # the first test is the quicker
            raise TernError(f"The name of {item.id!a} is not UTF-8 without NUL, as PostgreSQL needs. Rename it.")


def _pack_vectors(vectors: torch.Tensor) -> list[bytes]:
    """[items, width] as halfvecs, which round them as a local index does."""
    count, width = vectors.shape
    packed = np.zeros((count, _HEADER_WORDS + width), ">u2")
    packed[:, 0] = width
    packed[:, _HEADER_WORDS:] = vectors.half().numpy().view(np.uint16)
    return packed.view(f"V{packed.strides[0]}").ravel().tolist()


def _region_layout(width: int) -> np.dtype:
    return np.dtype([("length", "<f2"), ("codes", "i1", (width,))])


def _pack_regions(regions: Ragged) -> list[bytes]:
    """Quantized as in a local index, so that both give the same scores."""
    packed = np.empty(len(regions.values), _region_layout(regions.values.shape[1]))
    packed["codes"], packed["length"] = quantize(regions.values)
    return [of_image.tobytes() for of_image in np.split(packed, regions.starts[1:])]


def _item_json(item: Item) -> bytes:
    """The fields exactly as they were given, which typed columns cannot tell: 5 or 5.0, a day or its midnight."""
    details = {"fields": item.fields, "sha256": item.sha256}
    if item.stamp or item.is_copied:  # rare, and left out otherwise to keep rows short
        return to_json(details | {"stamp": item.stamp, "is_copied": item.is_copied})
    return to_json(details)


def _converted(values: Sequence[Any], convert: Callable[[Any], Any], is_list: bool) -> list[Any]:
    if is_list:
        return [[convert(element) for element in as_list(value)] or None for value in values]
    converted = {value: convert(value) for value in set(values) if value is not None}  # many fields have few values
    return list(map(converted.get, values))
