"""Tells the JSON layouts apart: Karpathy's, COCO's, and records in a list or a line each."""

from pathlib import Path

from tern.data.captions.builder import CollectionBuilder
from tern.data.captions.coco import read_coco
from tern.data.captions.json_text import json_values
from tern.data.captions.karpathy import read_karpathy
from tern.data.captions.records import FIELD_ADVICE, Part, add_record, find_columns
from tern.errors import TernError, abridge


def read_json(file: Path, part: Part, builder: CollectionBuilder) -> None:
    for line, value in json_values(file):
        if isinstance(value, list):
            for number, record in enumerate(value, start=1):
                _read_record(f"{file}, record {number}", record, part, builder)
        elif isinstance(value, dict) and "images" in value and "annotations" in value:
            read_coco(file, value, part.split, builder)
        elif isinstance(value, dict) and "images" in value:
            read_karpathy(file, value, builder)
        else:
            _read_record(f"{file}, line {line}", value, part, builder)


def _read_record(where: str, record: object, part: Part, builder: CollectionBuilder) -> None:
    if not isinstance(record, dict):
        raise TernError(f'{where}: expected an object such as {{"image": "a.jpg", "caption": "A dog."}}.')
    columns = find_columns(where, list(record))
    if columns is None:
        raise TernError(f"{where}: found only the fields {abridge(list(record)):.200}. {FIELD_ADVICE}")
    add_record(where, list(record.values()), columns, part, builder)
