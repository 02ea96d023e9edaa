"""Searches one generation of an index: a shortlist from FAISS, the model's own scores, then graphs if asked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from tern.backbones.image import Photos
from tern.data.ragged import Ragged
from tern.data.store import locate_folder
from tern.errors import TernError, check_at_least, check_choice
from tern.index.build import shortlist_length
from tern.index.format import INDEX
from tern.index.gallery import Gallery, Item
from tern.index.shortlist import Shortlist
from tern.io.photos import open_photo
from tern.models.dual_encoder import DualEncoder
from tern.models.encoding import Encoding
from tern.models.retriever import Retriever
from tern.models.saving import load_model
from tern.rerank.builder import GraphBuilder
from tern.rerank.reranker import CANDIDATES, GraphQuery, Reranker
from tern.rerank.settings import GraphSettings
from tern.runtime.batching import batches_of
from tern.runtime.devices import default_device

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


@dataclass(frozen=True, kw_only=True)
class Request:
    """All that a search asks for besides its query. `Index.search` explains each field."""

    k: int = 10
    captions: bool = False
    rerank: str | None = None
    graph: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        check_at_least("k", self.k, 1)
        if self.rerank is None:
            if self.graph:
                raise TernError("Graph settings have no effect without reranking. Ask for `graph` reranking too.")
            return
        check_choice("rerank", self.rerank, ("graph", "graph-only"))
        if self.captions:
            raise TernError("Graphs rerank images, not captions. Leave out one of the two.")
        if self.graph_settings.weight is not None and self.rerank == "graph-only":
            raise TernError("The weight blends a graph with the model's score, so graph-only has no use for it.")

    @cached_property
    def graph_settings(self) -> GraphSettings:
        return GraphSettings.of(dict(self.graph or {}), "graph")


class Searcher:
    """Keeps answering from its generation while the index is updated. Threads may share it."""

    def __init__(self, folder: Path, earlier: "Searcher | None" = None, *, trust_code: bool = False) -> None:
        self.folder, self.trust_code = folder, trust_code
        while not self._open(earlier):
            pass  # an update removed the generation while it was being opened, so there is a newer one

    def refreshed(self) -> "Searcher":
        """Itself, or a searcher of the newer generation."""
        return self if self._is_current() else Searcher(self.folder, self, trust_code=self.trust_code)

    def __len__(self) -> int:
        return len(self.galleries["images"])

    @torch.no_grad()
    def search(self, queries: Sequence[Query], request: Request) -> list[list[Hit]]:
        """The hits of each query. The queries are all texts or all photos."""
        self._check(request)
        if texts := [query for query in queries if isinstance(query, str)]:
            if len(texts) < len(queries):
                raise TernError("A batch holds texts or photos, not both.")
            if request.captions:
                raise TernError("Captions are searched by a photo, not by a text.")
            if request.rerank == "graph-only":
                raise TernError("Graphs alone rank by a photo, not by a text. Rerank instead.")
            request.graph_settings.check_for_texts()
            encoding, parsed = self.encode_texts(texts), self._reranker.parse(texts) if request.rerank else ()
            return self.answer(encoding, parsed, request, by_text=True)
        model, results = self.model, []
        for photos in (Photos(list(map(open_photo, batch))) for batch in batches_of(list(queries), 8)):
            encoded = None if request.rerank == "graph-only" else model.for_search(model.encode_photos(photos))
            rows = np.arange(len(photos.images))[:, None]
            graphs = list(map(self._graph_builder(photos).__getitem__, rows)) if request.rerank else []
            results += self.answer(encoded, graphs, request, by_text=False)
        return results

    def similar(self, image_id: str, request: Request) -> list[Hit]:
        """Search by an image that is in the index, without reading its photo. It is left out of its own results."""
        self._check(request)
        row = self.row(image_id)
        encoding = None if request.rerank == "graph-only" else self.galleries["images"].encoding(row)
        graphs = [self._reranker.graphs[row]] if request.rerank else []
        (hits,) = self.answer(encoding, graphs, replace(request, k=request.k + 1), by_text=False)
        return [hit for hit in hits if request.captions or hit.id != image_id][: request.k]

    def encode_texts(self, texts: Sequence[str]) -> Encoding:
        return self.model.for_search(Retriever(self.model).encode_texts(texts))

    def answer(
        self, queries: Encoding | None, graphs: Sequence[GraphQuery], request: Request, *, by_text: bool
    ) -> list[list[Hit]]:
        """The hits of queries that are given as encodings, as graphs, or for reranking as both."""
        settings, k = request.graph_settings, request.k
        if queries is None:
            settings = settings.model_copy(update={"weight": 1.0})
            best = (np.argsort(-self._reranker.score_all(graph, settings), kind="stable")[:k] for graph in graphs)
            found = [(rows, np.zeros(len(rows))) for rows in best]
        else:
            found = self._nearest(queries, max(k, CANDIDATES) if graphs else k, by_text, request.captions)
        results = []
        for place, (rows, scores) in enumerate(found):
            explanations: list[dict[str, Any] | None] = [None] * len(rows)
            if graphs and len(rows):
                reranked = self._reranker.rerank(graphs[place], rows, scores, settings)
                order = reranked.order[:k]
                rows, scores, explanations = rows[order], reranked.scores[order], list(map(reranked.explain, order))
            items = self.galleries["captions" if request.captions else "images"].items(rows)
            each = zip(items, scores.tolist(), explanations, strict=True)
            results.append([Hit(item.id, score, self._path(item), item.text, why) for item, score, why in each])
        return results

    @property
    def matches_words(self) -> bool:
        return self.galleries["images"].has_boxes and self.model.text.keeps_words

    def word_matches(self, text: str, image_ids: Sequence[str]) -> list[list[WordMatch]]:
        """For each image, the region that each word of the text matched best. Empty for a model without them."""
        gallery, pieces = self.galleries["images"], self.encode_texts([text]).tokens
        if pieces is None or not self.matches_words:
            return [[] for _ in image_ids]
        words, lengths = self.model.text.backbone.tokenizer.words(text, len(pieces.values))
        # A tokenizer may drop all of a text, and a run that kept its pretrained start gives words no weight.
        if not words or not (weights := Ragged(pieces.values.norm(dim=1, keepdim=True), lengths).sum()).all():
            return [[] for _ in image_ids]
        vectors, matches = Ragged(pieces.values, lengths).sum() / weights, []
        for image_id in image_ids:
            image = gallery.entries(self.row(image_id)).encoding
            assert image.tokens is not None and image.boxes is not None
            cosines, regions = (vectors @ image.tokens.values.T).max(1)
            best = zip(words, image.boxes.values[regions].tolist(), cosines.tolist(), strict=True)
            matches.append([WordMatch(word, tuple(box), cosine) for word, box, cosine in best])
        return matches

    def photo(self, image_id: str) -> Path | None:
        """The file of an indexed image; None for any other id, or where the index knows no file."""
        row = self.galleries["images"].find(image_id)
        return None if row is None else self._path(*self.galleries["images"].items(np.array([row])))

    def row(self, image_id: str) -> np.ndarray:
        """The row of an indexed image, as an array of one."""
        if (row := self.galleries["images"].find(image_id)) is None:
            raise NotIndexed(f"There is no image {image_id!r} in the index.")
        return np.array([row])

    @torch.no_grad()
    def _nearest(self, queries: Encoding, k: int, by_text: bool, captions: bool) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each query, the rows of its best `k` results by the model, and their scores."""
        vectors, found = queries.vectors.numpy(), []
        if not np.isfinite(vectors).all():
            raise TernError("The query's vector is not finite. The model's weights may be damaged.")
        side, scorer, device = "captions" if captions else "images", self.model.scorer, self.model.device
        score = scorer.score if by_text or captions else scorer.score_images
        # In step with k, so that the last results are as reliable as the tenth is.
        length = max(k, shortlist_length(self.model) * max(k, 10) // 10)
        for place, rows in enumerate(self.shortlists[side].nearest(vectors, length)):
            scores = np.zeros(0)
            if len(rows):
                pair = queries[place : place + 1].to(device), self.galleries[side].encoding(rows).to(device)
                scores = score(*(pair[::-1] if captions else pair)).flatten().cpu().numpy()
            best = np.lexsort((rows, -scores))[:k]
            found.append((rows[best], scores[best]))
        return found

    @cached_property
    def _reranker(self) -> Reranker:
        graphs = self.galleries["images"].graphs
        assert graphs is not None
        return Reranker(graphs)

    @cached_property
    def _graph_builder(self) -> GraphBuilder:
        return GraphBuilder(self.model.device, self.manifest["graphs"])

    def _open(self, earlier: "Searcher | None") -> bool:
        """Open the current generation. Returns False if an update replaced it meanwhile."""
        with INDEX.opening(self.folder) as manifest:
            self.manifest: dict[str, Any] = manifest
            if manifest["generation"] is None:
                raise TernError(f"{self.folder} is not finished. Run `tern index` again; it continues.")
            same = earlier if earlier is not None and earlier.manifest["model"] == manifest["model"] else None
        self.model: DualEncoder = (
            same.model if same else load_model(self.folder / "model", default_device(), trust_code=self.trust_code)
        )
        with INDEX.opening(self.folder, RuntimeError):  # how FAISS reports a torn file
            self.photo_folder = locate_folder(manifest["photo_folder"], self.folder)
            generation = self.folder / f"generation-{manifest['generation']}"
            sides: list[str] = [side for side in ("images", "captions") if side in manifest]
            try:
                self.galleries = {s: Gallery(generation / s, has_tokens=self.model.scorer.uses_tokens) for s in sides}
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

    def _check(self, request: Request) -> None:
        if request.captions and "captions" not in self.galleries:
            raise TernError(f"{self.folder} holds no captions. Index a store to search them.")
        if request.rerank and self.galleries["images"].graphs is None:
            raise TernError(f"{self.folder} holds no graphs. Run `tern index` again with --graphs.")

    def _path(self, item: Item) -> Path | None:
        return self.photo_folder / item.file if self.photo_folder and item.file else None


class NotIndexed(TernError):
    """An id that the index does not hold."""
