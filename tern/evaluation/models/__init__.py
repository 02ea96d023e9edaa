"""What can be evaluated: a run, an index, a file of embeddings, or a file of scores."""

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tern.data.collection import Collection
from tern.data.relation import text_key
from tern.data.scores import ChosenRows, Scores
from tern.errors import TernError, abridge
from tern.evaluation.queries import Queries

if TYPE_CHECKING:
    from tern.models.alignment import WordMatch


class Model:
    """A subclass sets `origin`, and writes `text_scores` and `image_scores`."""

    origin: dict[str, Any]  # its `path` and `sha256`, and whatever else is known of it

    def text_scores(self, collection: Collection) -> Scores:
        raise NotImplementedError

    def query_scores(self, collection: Collection, queries: Queries) -> Scores:
        """[judged queries, images]. A file can answer only those that are captions, by their text or else their id."""
        rows = {text_key(text): row for row, text in reversed(list(enumerate(collection.captions)))}
        by_id = {name: row for row, name in enumerate(collection.caption_ids)}
        found = [rows.get(text_key(text), by_id.get(text)) for text in queries.texts]
        if missing := [repr(text) for text, row in zip(queries.texts, found, strict=True) if row is None]:
            raise TernError(
                f"{self.origin['path']} scores only the evaluated captions, and these queries are none: "
                f"{abridge(missing, 3):.300}. For other texts, evaluate with checkpoint= or index=."
            )
        return ChosenRows(self.text_scores(collection), np.array(found))

    def image_scores(self, collection: Collection) -> np.ndarray:
        """[query images, images]"""
        raise NotImplementedError

    def as_it_came(self) -> "Model | None":
        """The pretrained model that it started as."""
        return None

    def word_matches(self, collection: Collection, text: str, image: int) -> list["WordMatch"]:
        return []


def file_origin(file: Path) -> dict[str, Any]:
    with file.open("rb") as stream:
        return {"path": str(file), "sha256": hashlib.file_digest(stream, "sha256").hexdigest()}
