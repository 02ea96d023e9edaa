"""Summarises images as an upload passes them, so that a search need not ask a database to scan them."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tern.index.fields import MAX_LISTED_VALUES, FieldSummary, as_list, sort_key, summary_of
from tern.index.gallery import SAMPLE_SIZE
from tern.index.items import Item
from tern.index.segment_files import id_hashes


class CollectionSummary:
    """Gives the same field summaries and the same sample as a local index of these images, in constant memory."""

    def __init__(self, kinds: Mapping[str, str], photo_folder: Path | None = None) -> None:
        self.sample_ids: list[str] = []
        self.outside_folder: str | None = None  # as in `CollectionRecord`
        self._photo_folder = photo_folder
        self._sample_hashes = np.empty(0, np.uint64)
        self._kinds = kinds
        # Of each field: its extremes, and enough other values to list them or to know that they are too many.
        self._values: dict[str, set[Any]] = {name: set() for name in kinds}

    def add(self, items: Sequence[Item]) -> None:
        self._add_to_sample([item.id for item in items])
        self._add_to_outside_folder([item.file for item in items if item.file and not item.is_copied])
        for name, values in self._values.items():
            cells = [item.fields.get(name) for item in items]
            if list in set(map(type, cells)):
                cells = [value for cell in cells for value in as_list(cell)]
            values.update(cells)
            values.discard(None)
            if len(values) > MAX_LISTED_VALUES + 1:
                self._values[name] = {min(values), max(values), *(values.pop() for _ in range(MAX_LISTED_VALUES + 1))}

    def field_summaries(self) -> list[FieldSummary]:
        """Of each field that some image has."""
        return [
            summary_of(name, self._kinds[name], set(map(sort_key, values)))
            for name, values in self._values.items()
            if values
        ]

    def _add_to_outside_folder(self, files: list[str]) -> None:
        """A table may name its photos by absolute paths, or by ones such as ../photos/1.jpg."""
        if self._photo_folder is None:
            return
        for name in {file.rpartition("/")[0] for file in files if file.startswith("/") or "../" in file}:
            folder = os.path.normpath(self._photo_folder / f"{name}/")
            if not Path(folder).is_relative_to(self._photo_folder):
                self.outside_folder = os.path.commonpath([folder, self.outside_folder or folder])

    def _add_to_sample(self, new_ids: list[str]) -> None:
        ids = self.sample_ids + new_ids
        hashes = np.concatenate([self._sample_hashes, id_hashes(new_ids)])
        lowest = np.argsort(hashes)[:SAMPLE_SIZE]
        self.sample_ids = [ids[position] for position in lowest.tolist()]
        self._sample_hashes = hashes[lowest]
