"""What can be evaluated: a run, a file of embeddings, or a file of scores."""

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tern.data.collection import Collection
from tern.data.scores import Scores

if TYPE_CHECKING:
    from tern.models.alignment import WordMatch


class Model:
    """A subclass sets `origin`, and writes `text_scores` and `image_scores`."""

    origin: dict[str, Any]  # its `path` and `sha256`, and whatever else is known of it

    def text_scores(self, collection: Collection) -> Scores:
        raise NotImplementedError

    def image_scores(self, collection: Collection) -> np.ndarray:
        """[query images, images]"""
        raise NotImplementedError

    def as_it_came(self) -> "Model | None":
        """The pretrained model that it started as."""
        return None

    def word_matches(self, collection: Collection, caption: int, image: int) -> list["WordMatch"]:
        return []


def file_origin(file: Path) -> dict[str, Any]:
    with file.open("rb") as stream:
        return {"path": str(file), "sha256": hashlib.file_digest(stream, "sha256").hexdigest()}
