"""`embeddings=FILE`: any model's single vectors, scored by cosine, or its words and regions, scored by a pooling."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, get_args

import numpy as np

from tern.data.collection import Collection
from tern.data.embeddings import ROWS_AT_ONCE, TOKEN_OF, open_embeddings
from tern.data.scores import Scores
from tern.errors import TernError, abridge
from tern.evaluation.models import Model, file_origin
from tern.evaluation.settings import Pooling
from tern.runtime.batching import batches_of

if TYPE_CHECKING:
    from tern.evaluation.models.tokens import Side

log = logging.getLogger(__name__)

_POOLINGS = get_args(Pooling)


class Embeddings(Model):
    """`split` is what the file was made for, of which a protocol may take fewer captions."""

    def __init__(self, path: Path, split: Collection, pooling: str | None, dimensions: int | None = None) -> None:
        self.file, self.split, self.dimensions = open_embeddings(path), split, dimensions
        has_tokens = self.file.holds_tokens("image")
        self.pooling = pooling or (self.file.setting("pooling") if has_tokens else "cls")
        if self.pooling is None and self.file.holds("image"):
            log.warning("%s is scored by its single vectors. For its words and regions, give pooling=MrSw.", path)
            self.pooling = "cls"
        if self.pooling not in _POOLINGS:
            said = f"is scored by {self.pooling}, which only its run can do" if self.pooling else "names no pooling"
            raise TernError(f"{path} {said}. Give pooling= one of {', '.join(_POOLINGS)}.")
        self.floors_regions = self.pooling != "cls" and bool(self.file.setting("floor_regions"))
        self.origin = file_origin(path) | {"pooling": self.pooling} | ({"dimensions": dimensions} if dimensions else {})

    def text_scores(self, collection: Collection) -> Scores:
        if self.pooling == "cls":
            images, captions = self._vectors("image", collection), self._vectors("caption", collection)
            self._check_widths(images, captions)
            return _Cosines(captions, images)
        from tern.evaluation.models.tokens import TokenScores  # imports torch, which single vectors do without

        regions, words = self._side("image", collection), self._side("caption", collection)
        self._check_widths(regions.tokens, words.tokens)
        return TokenScores(words, regions, self.pooling, self.floors_regions)

    def image_scores(self, collection: Collection) -> np.ndarray:
        if self.pooling == "cls":
            return _Cosines(images := self._vectors("image", collection), images).held().values
        from tern.evaluation.models.tokens import score_images

        return score_images(self._side("image", collection), self.pooling)

    def _vectors(self, kind: str, collection: Collection) -> np.ndarray:
        """[items, width], of unit length."""
        count, width = self.file.shape(kind)
        ids, rows = self._rows(kind, count, collection)
        vectors, places, start = np.empty((len(rows), width), np.float32), np.full(count, -1), 0
        places[rows] = np.arange(len(rows))
        for _, block in self.file.unit_blocks(kind, ids):
            own, start = places[start : start + len(block)], start + len(block)
            vectors[own[own >= 0]] = block[own >= 0]
        return self._prefix(vectors)

    def _prefix(self, rows: np.ndarray) -> np.ndarray:
        """[rows, width] -> [rows, dimensions], each as long as it was."""
        if self.dimensions is None:
            return rows
        if self.dimensions > rows.shape[1]:
            raise TernError(f"dimensions is {self.dimensions}, but {self.file.path} has only {rows.shape[1]}.")
        before, after = (np.linalg.norm(part, axis=1, keepdims=True) for part in (rows, rows[:, : self.dimensions]))
        return rows[:, : self.dimensions] * (before / after.clip(min=1e-12))

    def _side(self, kind: str, collection: Collection) -> "Side":
        from tern.evaluation.models.tokens import Side

        path, noun = self.file.path, TOKEN_OF[kind]
        if not self.file.holds_tokens(kind):
            raise TernError(f"pooling={self.pooling} needs `{noun}s` and `{noun}_counts`, which {path} lacks.")
        values, counts = self.file.tokens(kind)
        ids, rows = self._rows(kind, len(counts), collection)
        values, start = np.require(values, np.float32, ["C", "W"]), 0
        is_weighted = (self.pooling, kind) == ("fused", "caption")  # a word's length is its weight
        for block in batches_of(values, ROWS_AT_ONCE):
            lengths = np.linalg.norm(block, axis=1, keepdims=True)
            if (broken := np.flatnonzero(~np.isfinite(lengths) | ((lengths == 0) & (not is_weighted)))).size:
                owner = ids[np.searchsorted(np.cumsum(counts), start + broken[0], "right")]
                raise TernError(f"In {path}, a {noun} of {kind} {owner} is all zero, NaN or infinite.")
            if not is_weighted:  # one that has unit length keeps its last bits, and so the model's own ties
                block /= np.where(np.abs(lengths - 1) < 1e-5, 1, lengths)
            start += len(block)
        return Side(
            self._prefix(values), counts, rows, self._vectors(kind, collection) if self.pooling == "fused" else None
        )

    def _rows(self, kind: str, count: int, collection: Collection) -> tuple[list[str], np.ndarray]:
        """The id of each of the file's `count` rows, and the collection's rows: by the file's ids, or else in order."""
        wanted, in_split = (getattr(own, f"{kind}_ids") for own in (collection, self.split))
        if (ids := self.file.ids(kind)) is None and count not in (len(wanted), len(in_split)):
            raise TernError(
                f"{self.file.path} has {count:,} {kind}s, but the split has {len(wanted):,}. "
                f"Choose the right split, or add `{kind}_ids` to the file."
            )
        if len(ids := ids or (wanted if count == len(wanted) else in_split)) != count:
            raise TernError(f"{self.file.path} has {count:,} {kind}s but {len(ids):,} `{kind}_ids`.")
        rows = {item: row for row, item in enumerate(ids)}
        if missing := [item for item in wanted if item not in rows]:
            raise TernError(
                f"`{kind}_ids` in {self.file.path} lacks {len(missing):,} of the split's: {abridge(missing)}."
            )
        return ids, np.array([rows[item] for item in wanted])

    def _check_widths(self, images: np.ndarray, captions: np.ndarray) -> None:
        if images.shape[1] != captions.shape[1]:
            raise TernError(
                f"In {self.file.path}, images have width {images.shape[1]} but captions {captions.shape[1]}."
            )


class _Cosines(Scores):
    def __init__(self, queries: np.ndarray, images: np.ndarray) -> None:
        # Summed in fp64, so that equal vectors get equal scores wherever they fall in a matrix product.
        self.queries, self.images, self.shape = queries, images.astype(np.float64), (len(queries), len(images))

    def cells(self, rows: np.ndarray, columns: np.ndarray | None = None) -> np.ndarray:
        images = self.images if columns is None else self.images[columns]
        return (self.queries[rows].astype(np.float64) @ images.T).astype(np.float32)
