"""The interface through which an evaluation gets scores, whether from a network, an index or a file."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tern.data.collection import Collection
from tern.data.export_folder import MANIFEST_FILE
from tern.data.relation import text_key
from tern.data.scores import ChosenRows, Scores
from tern.errors import TernError, abridge
from tern.evaluation.queries import Queries
from tern.models.history import Point

if TYPE_CHECKING:  # these import torch, which is not needed to evaluate a file of scores
    from tern.models.alignment import WordMatch
    from tern.models.encoding import Encoding


class EvaluatedModel:
    """A subclass sets `origin`, and implements `text_scores` and `image_scores`."""

    origin: dict[str, Any]  # for metrics.json: its `path` and `sha256`, and whatever else is known of it
    history: Sequence[Point] = ()  # of its training, for the report's curves
    is_clip_like = False  # see `DualEncoder`
    score_scale = 1.0  # about how many cosines a score adds up

    def text_scores(self, collection: Collection) -> Scores:
        """[captions, images]"""
        raise NotImplementedError

    def image_scores(self, collection: Collection) -> np.ndarray:
        """[query images, images]"""
        raise NotImplementedError

    def query_scores(self, collection: Collection, queries: Queries) -> Scores:
        """[judged queries, images]

        A file cannot encode new texts, so by default each query must match a caption, by text or else by id.
        """
        row_by_text: dict[str, int] = {}
        for row, caption in enumerate(collection.captions):
            row_by_text.setdefault(text_key(caption), row)
        row_by_id = {caption_id: row for row, caption_id in enumerate(collection.caption_ids)}
        rows = [row_by_text.get(text_key(text), row_by_id.get(text)) for text in queries.texts]
        missing = [repr(text) for text, row in zip(queries.texts, rows, strict=True) if row is None]
        if missing:
            raise TernError(
                f"{self.origin['path']} scores only the evaluated captions, and these queries are none: "
                f"{abridge(missing, 3):.300}. For other texts, evaluate with checkpoint= or index=."
            )
        return ChosenRows(self.text_scores(collection), np.array(rows))

    def zero_shot_baseline(self) -> "EvaluatedModel | None":
        """The pretrained model that this one was fine-tuned from, if there is one."""
        return None

    def word_matches(self, collection: Collection, text: str, image: int) -> list["WordMatch"]:
        """The region of the image that each word matches best, for a model that aligns words with regions."""
        return []

    def encode_texts(self, texts: Sequence[str]) -> "Encoding":
        """For a reranker that uses the model's encoders."""
        raise self._lacks_encoders()

    def encode_images(self, collection: Collection) -> "Encoding":
        """For a reranker that uses the model's encoders."""
        raise self._lacks_encoders()

    def _lacks_encoders(self) -> TernError:
        return TernError(
            f"This reranker uses the model's encoders, and {self.origin['path']} has none. Give `checkpoint=RUN`."
        )


def file_origin(file: Path) -> dict[str, Any]:
    """A file's path and SHA-256. That of an export's folder is its manifest's, which has a hash of each part."""
    with (file / MANIFEST_FILE if file.is_dir() else file).open("rb") as stream:
        return {"path": str(file), "sha256": hashlib.file_digest(stream, "sha256").hexdigest()}
