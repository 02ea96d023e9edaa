"""The indexed copies of an image's fields in a point's payload, by which Qdrant filters as a local index does.

`fields` itself would not do: Qdrant minds letter case, converts time zones, and cannot name a key that holds a quote.
The copies also leave the indexes on `fields` to the user, since a key can have only one.
"""

import hashlib
import re
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

from qdrant_client import models

from tern.index.fields import as_list, fold_case

ROOT = "tern"  # the key of the payload under which they all lie
ALIAS_KEY = f"{ROOT}.alias"
_DIGEST_LENGTH = 64  # of a SHA-256, in hexadecimal digits


def keyword(text: str) -> str:
    """A long text stands as its hash, since Qdrant keeps every distinct keyword in memory."""
    if len(text) < _DIGEST_LENGTH and is_utf8(text):
        return text
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def folded_keyword(text: str) -> str:
    return keyword(fold_case(text))


def is_utf8(text: str) -> bool:
    """False for the name of a file in another encoding, which JSON cannot carry to Qdrant."""
    return re.search("[\ud800-\udfff]", text) is None


def _wall_clock(date: str) -> str:
    return datetime.fromisoformat(date).replace(tzinfo=None).isoformat()


# The forms in which a field of each kind is copied. Groups compare exact text, also that of a date.
_FORMS = {"text": ("folded", "text"), "date": ("date", "text"), "number": ("number",), "boolean": ("boolean",)}
_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "folded": folded_keyword,
    "text": keyword,
    "date": _wall_clock,
    "number": float,
    "boolean": bool,
}
# Exact text is only ever excluded, so it needs no links of its own in the graph.
EXACT_TEXT_INDEX = models.KeywordIndexParams(type=models.KeywordIndexType.KEYWORD, enable_hnsw=False)
_INDEXES: dict[str, models.PayloadFieldSchema] = {
    "folded": models.PayloadSchemaType.KEYWORD,
    "date": models.PayloadSchemaType.DATETIME,
    "number": models.PayloadSchemaType.FLOAT,
    "boolean": models.PayloadSchemaType.BOOL,
    "text": EXACT_TEXT_INDEX,
}


def filter_key(form: str, field: str) -> str:
    """
    >>> filter_key("number", "unit_price"), filter_key("folded", 'size.w "é"')
    ('tern.number.unit_price', 'tern.folded.size-2Ew-20-22-C3-A9-22')
    """
    return f"{ROOT}.{form}.{_escaped(field)}"


def filter_values(fields: Mapping[str, Any], kinds: Mapping[str, str]) -> dict[str, Any]:
    """What lies under `ROOT` for an image with these fields."""
    values: dict[str, dict[str, list[Any]]] = {}
    for field, value in fields.items():
        for form in _FORMS[kinds[field]]:
            values.setdefault(form, {})[_escaped(field)] = list(map(_CONVERSIONS[form], as_list(value)))
    return values


def payload_indexes(kinds: Mapping[str, str]) -> dict[str, models.PayloadFieldSchema]:
    """The index of each key for fields of these kinds. Those for filters come first, and then those for groups."""
    return {
        filter_key(form, field): index
        for form, index in _INDEXES.items()
        for field, kind in kinds.items()
        if form in _FORMS[kind]
    }


def _escaped(field: str) -> str:
    return re.sub(rb"\W", lambda match: b"-%02X" % match[0][0], field.encode(errors="surrogatepass")).decode()
