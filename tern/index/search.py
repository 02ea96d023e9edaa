"""Searches one generation of an index: a shortlist from FAISS, then the model's own scores."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tern.data.ragged import Ragged
from tern.data.store import locate_folder
from tern.devices import default_device
from tern.errors import TernError, check_at_least
from tern.index.build import INDEX, shortlist_length
from tern.index.gallery import Gallery, Item
from tern.index.shortlist import Shortlist
from tern.index.sources import for_search
from tern.models.dual_encoder import DualEncoder
from tern.models.run import load_model
from tern.models.scoring import Encoding
from tern.retriever import Retriever

Query = str | Path | Image.Image


@dataclass(frozen=True)
class Hit:
    id: str
    score: float
    path: Path | None  # the photo, or a caption's photo; None where the index does not know it
    caption: str | None = None  # the text, where captions were searched
    graph: dict[str, Any] | None = None  # its terms and matched objects, where graphs were used


@dataclass(frozen=True)
class WordMatch:
    word: str
    box: tuple[float, ...]  # x1, y1, x2, y2 of the word's best region, as fractions of the photo
    cosine: float


class Searcher:
    """Keeps answering from its generation while the index is updated. Threads may share it."""

    def __init__(self, folder: Path, earlier: "Searcher | None" = None) -> None:
        self.folder = folder
        while not self._open(earlier):
            pass  # an update removed the generation while it was being opened, so there is a newer one

    def refreshed(self) -> "Searcher":
        """Itself, or a searcher of the newer generation."""
        return self if self._is_current() else Searcher(self.folder, self)

    def __len__(self) -> int:
        return len(self.galleries["images"])

    def encode(self, queries: Sequence[Query]) -> Encoding:
        """Texts, or photos; not a mixture."""
        texts = [query for query in queries if isinstance(query, str)]
        if texts and len(texts) < len(queries):
            raise TernError("A batch holds texts or photos, not both.")
        encoding = self.retriever.encode_texts(texts) if texts else self.retriever.encode_images(queries)
        return for_search(encoding, self.model)

    def search(self, queries: Sequence[Query], k: int, *, captions: bool = False) -> list[list[Hit]]:
        by_text = bool(queries) and isinstance(queries[0], str)
        if by_text and captions:
            raise TernError("Captions are searched by a photo, not by a text.")
        self._check_side(captions)
        return self.nearest(self.encode(queries), k, by_text=by_text, captions=captions)

    def similar(self, image_id: str, k: int, *, captions: bool = False) -> list[Hit]:
        """Search by an image that is in the index, without reading its photo. It is left out of its own results."""
        self._check_side(captions)
        check_at_least("k", k, 1)
        (hits,) = self.nearest(self._stored(image_id), k + 1, by_text=False, captions=captions)
        return [hit for hit in hits if captions or hit.id != image_id][:k]

    def nearest(self, queries: Encoding, k: int, *, by_text: bool, captions: bool = False) -> list[list[Hit]]:
        found = self.ranked(queries, k, by_text=by_text, captions=captions)
        return [self.hits(rows, scores, captions=captions) for rows, scores in found]

    def ranked(
        self, queries: Encoding, k: int, *, by_text: bool, captions: bool = False
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each query, the rows of its best `k` results and their scores."""
        check_at_least("k", k, 1)
        vectors = queries.vectors.numpy()
        if not np.isfinite(vectors).all():
            raise TernError("The query's vector is not finite. The model's weights may be damaged.")
        side = "captions" if captions else "images"
        score = self.model.score if by_text or captions else self.model.score_images
        # In step with k, so that the last results are as reliable as the tenth is.
        length = max(k, shortlist_length(self.model) * max(k, 10) // 10)
        for place, rows in enumerate(self.shortlists[side].nearest(vectors, length)):
            scores = np.zeros(0)
            if len(rows):
                pair = queries[place : place + 1], self.galleries[side].encoding(rows)
                scores = score(*(pair[::-1] if captions else pair)).flatten().numpy()
            best = np.lexsort((rows, -scores))[:k]
            yield rows[best], scores[best]

    def hits(self, rows: np.ndarray, scores: np.ndarray, *, captions: bool = False) -> list[Hit]:
        items = self.galleries["captions" if captions else "images"].items(rows)
        return [
            Hit(item.id, score, self._path(item), item.text) for item, score in zip(items, scores.tolist(), strict=True)
        ]

    def word_matches(self, text: str, image_ids: Sequence[str]) -> list[list[WordMatch]]:
        """For each image, the region that each word of the text matched. Empty for TERN, or without boxes."""
        gallery, pieces = self.galleries["images"], self.encode([text]).tokens
        if pieces is None or not gallery.has_boxes:
            return [[] for _ in image_ids]
        words, lengths = self.model.text_backbone.tokenizer.words(text, len(pieces.values))
        weights = Ragged(pieces.values.norm(dim=1, keepdim=True), lengths).sum()
        if not weights.all():  # heads that have not trained yet
            return [[] for _ in image_ids]
        vectors = (Ragged(pieces.values, lengths).sum() / weights).numpy()
        matches = []
        for image_id in image_ids:
            entries = gallery.entries(self.row(image_id))
            assert entries.encoding.tokens is not None and entries.boxes is not None
            cosines = vectors @ entries.encoding.tokens.values.numpy().T  # [words, regions]
            best = zip(words, entries.boxes[cosines.argmax(1)].tolist(), cosines.max(1).tolist(), strict=True)
            matches.append([WordMatch(word, tuple(box), cosine) for word, box, cosine in best])
        return matches

    def photo(self, image_id: str) -> Path | None:
        """The file of an indexed image; None for any other id, or where the index knows no file."""
        row = self.galleries["images"].find(image_id)
        return None if row is None else self._path(*self.galleries["images"].items(np.array([row])))

    def row(self, image_id: str) -> np.ndarray:
        """[1]"""
        if (row := self.galleries["images"].find(image_id)) is None:
            raise NotIndexed(f"There is no image {image_id!r} in the index.")
        return np.array([row])

    def _open(self, earlier: "Searcher | None") -> bool:
        with INDEX.opening(self.folder) as manifest:
            self.manifest: dict[str, Any] = manifest
            if manifest["generation"] is None:
                raise TernError(f"{self.folder} is not finished. Run `tern index` again; it continues.")
            if earlier is not None and earlier.manifest["model"] == manifest["model"]:
                self.model: DualEncoder = earlier.model
                self.retriever: Retriever = earlier.retriever
            else:
                self.model = load_model(self.folder / "model", default_device())
                self.retriever = Retriever(self.model)
            self.photo_folder = locate_folder(manifest["photo_folder"], self.folder)
            generation = self.folder / f"generation-{manifest['generation']}"
            sides: list[str] = [side for side in ("images", "captions") if side in manifest]
            try:
                self.galleries = {s: Gallery(generation / s, has_tokens=self.model.config.aligns) for s in sides}
                self.shortlists = {side: Shortlist(generation / side / "shortlist.faiss") for side in sides}
            except FileNotFoundError:
                if self._is_current():
                    raise
                return False
            if any(not len(self.galleries[s]) == len(self.shortlists[s]) == manifest[s]["count"] for s in sides):
                raise ValueError("its files disagree on how many rows there are")
            if manifest["graphs"] and self.galleries["images"].graphs is None and self._is_current():
                raise ValueError("its graphs are missing")
            return self._is_current()

    def _is_current(self) -> bool:
        with INDEX.opening(self.folder) as manifest:
            return manifest == self.manifest

    def _check_side(self, captions: bool) -> None:
        if captions and "captions" not in self.galleries:
            raise TernError(f"{self.folder} holds no captions. Index a store to search them.")

    def _stored(self, image_id: str) -> Encoding:
        return self.galleries["images"].encoding(self.row(image_id))

    def _path(self, item: Item) -> Path | None:
        return self.photo_folder / item.file if self.photo_folder and item.file else None


class NotIndexed(TernError):
    """An id that the index does not hold."""
