"""Writes JSON quickly enough that an upload, which does so for each image, keeps up with the database."""

import json
from typing import Any

from pydantic_core import SchemaSerializer, core_schema

_SERIALIZER = SchemaSerializer(core_schema.any_schema())  # made once, which halves the time of a short value


def to_json(value: Any) -> bytes:
    r"""In UTF-8. A file's name that is not UTF-8 gives a text with a lone surrogate, which only an escape can write.

    >>> to_json({"size": [1, 2.0]}), to_json("caf\udce9")
    (b'{"size":[1,2.0]}', b'"caf\\udce9"')
    """
    try:
        return _SERIALIZER.to_json(value)
    except ValueError:
        return json.dumps(value).encode()
