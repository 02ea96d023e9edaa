"""Searches an index as it was at one moment."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tern.backbones.image import Photos
from tern.errors import TernError
from tern.index.fields import FieldSummary
from tern.index.filters import Condition, check_field, conditions
from tern.index.format import INDEX, SIDES, read_manifest
from tern.index.gallery import Entries, Item
from tern.index.model_copy import load_own_model
from tern.index.queries import Hit, Query, Request
from tern.index.ranking import NOT_WEIGHT, Part, Ranked, Ranker, best_of_each_group
from tern.index.segments import Side
from tern.index.version_1 import image_finder
from tern.io.files import locate_path
from tern.models.alignment import match_words
from tern.models.dual_encoder import DualEncoder
from tern.models.encoding import Encoding
from tern.models.retriever import Retriever
from tern.rerank.builder import GraphBuilder
from tern.rerank.reranker import CANDIDATES, GraphQuery, Reranker
from tern.runtime.batching import batches_of
from tern.runtime.devices import default_device

_TYPICAL_ROWS = 256


class NotIndexed(TernError):
    """An id that the index does not hold."""


class Searcher:
    """Keeps answering as it did while the index is updated. Threads may share it."""

    def __init__(self, folder: Path, earlier: "Searcher | None" = None, *, trust_code: bool = False) -> None:
        self.folder, self.trust_code = folder, trust_code
        self._same = (earlier.identity, earlier.model) if earlier else None
        while not self._open(earlier):
            pass  # an update removed files while they were being opened, so there are newer ones

    def refreshed(self) -> "Searcher":
        """Itself, or a searcher of the index as it is now."""
        return self if self._is_current() else Searcher(self.folder, self, trust_code=self.trust_code)

    def __len__(self) -> int:
        return len(self.sides["images"])

    def __bool__(self) -> bool:
        return True

    @property
    def caption_count(self) -> int:
        return len(self.sides["captions"])

    @property
    def has_photos(self) -> bool:
        return self.photo_folder is not None or self.manifest["has_added"]

    @property
    def has_graphs(self) -> bool:
        return self.manifest["graphs"] is not None

    @property
    def matches_words(self) -> bool:
        segments = self.sides["images"].segments
        return self.model.text.keeps_words and any(segment.gallery.has_boxes for segment in segments)

    def search(self, queries: Sequence[Query], request: Request) -> list[list[Hit]]:
        """The hits of each query."""
        results = []
        for found in self.search_each([(query, request) for query in queries]):
            if isinstance(found, TernError):
                raise found
            results.append(found)
        return results

    @torch.no_grad()
    def search_each(self, asked: Sequence[tuple[Query, Request]]) -> list[list[Hit] | TernError]:
        """A query that is refused does not spoil the others. All texts are encoded together, and so are photos."""
        results: dict[int, list[Hit] | TernError] = {}
        for place, (query, request) in enumerate(asked):
            try:
                self._check(query, request)
            except TernError as error:
                results[place] = error
        sound = {place: pair for place, pair in enumerate(asked) if place not in results}
        for (place, (query, request)), (parts, graph) in zip(
            sound.items(), self._encoded(*sound.values()), strict=True
        ):
            try:
                results[place] = self.answer(parts, request, query, graph)
            except TernError as error:
                results[place] = error
        return [results[place] for place in range(len(asked))]

    @torch.no_grad()
    def encode(self, queries: Sequence[Query]) -> Encoding:
        """Each query is one text or one image."""
        encoded = [parts for parts, _ in self._encoded(*((query, Request()) for query in queries))]
        if any(len(parts) > 1 or parts[0].kind == "vector" for parts in encoded):
            raise TernError("Only a text or a photo can be encoded.")
        return Encoding.cat([replace(parts[0].encoding, boxes=None) for parts in encoded])

    def answer(
        self, parts: Sequence[Part], request: Request, query: Query | None = None, graph: GraphQuery | None = None
    ) -> list[Hit]:
        """The hits of a query that has been encoded as `parts`. `graph` is that of its photo."""
        if not all(part.encoding.vectors.isfinite().all() for part in parts):
            raise TernError("The query's vector is not finite. The model's weights may be damaged.")
        name, text = "captions" if request.captions else "images", query and query.text
        side, end = self.sides[name], request.offset + request.k
        if not len(side):
            return []
        own_row = int(self._row(query.like)[0]) if query and query.like is not None else None
        if request.rerank and text:
            graph = self._reranker.parse([text])[0]
        elif request.rerank and graph is None:
            graph = side.graphs(np.array([own_row]))
        best: Callable[[int, Sequence[Condition]], Ranked]
        best = Ranker(self.model, side, request.captions, parts, partial(self._typical, name)).best
        if request.rerank == "graph-only":
            best = self._by_graph(graph, request)
        # As many on every page, so that pages follow on from each other.
        reranked = 0 if not request.rerank else max(request.k, CANDIDATES) if parts else end
        wanted, left_out = conditions(request.where, self.manifest["fields"]), None if request.captions else own_row
        wanted += [request.among] if request.among else []
        rows, scores = best_of_each_group(best, side, request.group_by, max(end, reranked), wanted, left_out)
        why: dict[int, Callable[[], dict[str, Any]]] = {}
        if graph is not None and len(rows):
            why = self._rerank(graph, request, rows[:reranked], scores[:reranked])
        least = -np.inf if request.min_score is None else request.min_score
        rows, scores = (own[request.offset : end][scores[request.offset : end] >= least] for own in (rows, scores))
        each = zip(rows.tolist(), side.items(rows), scores.tolist(), strict=True)
        hits = [
            self._hit(item, score, why[row]() if row in why else None, request.captions) for row, item, score in each
        ]
        if request.words and text and hits:
            matches = match_words(self.model, text, parts[0].encoding, side.encoding(rows, with_boxes=True))
            return [replace(hit, words=own) for hit, own in zip(hits, matches, strict=True)]
        return hits

    def image(self, image_id: str) -> Hit:
        return self._hit(self.sides["images"].items(self._row(image_id))[0], 0.0)

    def photo(self, image_id: str) -> Path | None:
        """The file of an indexed image; None for any other id, or where the index knows no file."""
        with suppress(NotIndexed):
            return self.image(image_id).path
        return None

    def path(self, item: Item) -> Path | None:
        if item.is_copied or (item.is_added and self.photo_folder is None):
            return self.folder.resolve() / str(item.file)
        return self.photo_folder / item.file if self.photo_folder and item.file else None

    def fields(self) -> list[FieldSummary]:
        return self._fields

    def entries(self, side: str) -> Iterator[Entries]:
        """All images or all captions."""
        for entries in self.sides[side].entries(self.sides[side].live_rows):
            yield replace(entries, items=list(map(self._linked, entries.items))) if side == "captions" else entries

    def items(self, side: str, rows: np.ndarray) -> list[Item]:
        """Some images or captions, without their vectors."""
        items = self.sides[side].items(rows)
        return list(map(self._linked, items)) if side == "captions" else items

    @cached_property
    def graph_builder(self) -> GraphBuilder:
        return GraphBuilder(self.model.device, self.manifest["graphs"])

    def _encoded(self, *asked: tuple[Query, Request]) -> list[tuple[list[Part], GraphQuery | None]]:
        """Each query's parts, its text first; and its photo's graph where that is needed."""
        model, texts = self.model, list(dict.fromkeys(text for query, _ in asked for text in query.texts))
        of_texts = model.for_search(Retriever(model).encode_texts(texts)) if texts else None
        of_text = {text: of_texts[n : n + 1] for n, text in enumerate(texts) if of_texts}
        of_photo, graph_of = dict[int, Encoding](), dict[int, GraphQuery]()
        for places in batches_of([place for place, (query, _) in enumerate(asked) if query.photo is not None], 8):
            photos, own = Photos([asked[place][0].photo for place in places]), [asked[place] for place in places]  # type: ignore[misc]
            if any(request.rerank != "graph-only" for _, request in own):
                encoded = model.for_search(model.encode_photos(photos))
                of_photo |= {place: encoded[n : n + 1] for n, place in enumerate(places)}
            if any(request.rerank and query.text is None for query, request in own):
                graphs = self.graph_builder(photos)
                graph_of |= {place: graphs[np.array([n])] for n, place in enumerate(places) if own[n][1].rerank}
        results = []
        for place, (query, request) in enumerate(asked):
            parts = [Part("text", of_text[query.text])] if query.text is not None else []
            parts += [Part("image", of_photo[place])] if place in of_photo else []
            parts += (
                [Part("image", self.sides["images"].encoding(self._row(query.like)))] if query.like is not None else []
            )
            if query.vector is not None:
                parts.append(Part("vector", Encoding(torch.from_numpy(self._unit(query.vector))[None])))
            parts += [Part("text", of_text[text], NOT_WEIGHT / len(query.without)) for text in query.without]
            results.append(([] if request.rerank == "graph-only" else parts, graph_of.get(place)))
        return results

    def _check(self, query: Query, request: Request) -> None:
        request.check_suits(query)
        conditions(request.where, self.manifest["fields"])
        if request.group_by is not None:
            check_field(request.group_by, self.manifest["fields"])
        if request.captions and not self.caption_count:
            raise TernError("The index holds no captions. Index a store, or a table with captions, to search them.")
        if request.rerank and not self.has_graphs:
            raise TernError("The index holds no graphs. Run `tern index` again with --graphs.")
        if query.like is not None:
            self._row(query.like)
        if query.vector is not None:
            self._unit(query.vector)
        if query.photo is not None and request.rerank != "graph-only":
            self.model.check_reads_photos()

    def _unit(self, vector: np.ndarray) -> np.ndarray:
        if vector.shape != (self.model.width,) or vector.dtype.kind not in "fiu":
            raise TernError(
                f"A vector for this index is {self.model.width} numbers; got {vector.dtype} of shape {vector.shape}."
            )
        if not 0 < (length := np.linalg.norm(vector.astype(np.float64))) < np.inf:
            raise TernError("The query's vector is all zero, NaN or infinite.")
        return (vector / length).astype(np.float32)

    def _by_graph(self, graph: Any, request: Request) -> Callable[[int, Sequence[Condition]], Ranked]:
        side, scores = self.sides["images"], self._reranker.score_all(graph, request.graph_settings)

        def best(count: int, wanted: Sequence[Condition]) -> Ranked:
            rows = side.rows_of(side.matching(wanted))
            order = np.argsort(-(own := scores[np.searchsorted(side.live_rows, rows)]), kind="stable")[:count]
            return rows[order], own[order]

        return best

    def _rerank(
        self, graph: GraphQuery, request: Request, rows: np.ndarray, scores: np.ndarray
    ) -> dict[int, Callable[[], dict[str, Any]]]:
        """Reorder `rows` and `scores` in place. Returns what explains each row."""
        is_alone, before = request.rerank == "graph-only", scores.copy()
        settings = request.graph_settings.model_copy(update={"weight": 1.0} if is_alone else {})
        places = np.searchsorted(self.sides["images"].live_rows, rows)
        reranked = self._reranker.rerank(graph, places, before * (not is_alone), settings)

        def explain(place: int) -> dict[str, Any]:
            moved = {} if is_alone else {"rank_before": place + 1, "model_score": float(before[place])}
            return reranked.explain(place) | moved

        why = {row: partial(explain, place) for place, row in enumerate(rows.tolist())}
        rows[:], scores[:] = rows[reranked.order], reranked.scores[reranked.order]
        return why  # type: ignore[return-value]

    def _hit(self, item: Item, score: float, graph: dict[str, Any] | None = None, is_caption: bool = False) -> Hit:
        item = self._linked(item) if is_caption else item
        return Hit(item.id, score, self.path(item), item.text, graph, dict(item.fields), item.image)

    def _linked(self, caption: Item) -> Item:
        return caption._replace(image=self._image_of(caption)) if self.manifest["version"] == 1 else caption

    def _row(self, image_id: str) -> np.ndarray:
        """The row of an indexed image, as an array of one."""
        if not isinstance(image_id, str) or not (found := self.sides["images"].find([image_id])):
            raise NotIndexed(f"There is no image {image_id!r} in the index.")
        return np.array([found[image_id]])

    @cached_property
    def _fields(self) -> list[FieldSummary]:
        return [own for pair in self.manifest["fields"].items() if (own := self.sides["images"].summary(*pair))]

    @cached_property
    def _image_of(self) -> Callable[[Item], str | None]:
        return image_finder(self.sides["images"])

    @cached_property
    def _typical(self) -> Callable[[str], Encoding]:
        sides = self.sides
        return cache(lambda name: sides[name].encoding(sides[name].typical_rows(_TYPICAL_ROWS)))

    @cached_property
    def _reranker(self) -> Reranker:
        """It knows an image by its place among the live rows."""
        side = self.sides["images"]
        is_as_built = len(side.segments) == 1 and not len(side.deleted[0])
        graphs = side.segments[0].gallery.graphs if is_as_built else side.graphs(side.live_rows)
        assert graphs is not None
        return Reranker(graphs)

    def _open(self, earlier: "Searcher | None") -> bool:
        """Returns False if an update has changed the index meanwhile."""
        self.manifest = manifest = read_manifest(self.folder)
        if manifest["generation"] is None:
            raise TernError(f"{self.folder} is not finished. Run `tern index` again; it continues.")
        self.identity: dict[str, str] = manifest["model"]
        self.version: str = manifest["state"]
        if not self._same or self._same[0] != self.identity:
            self._same = self.identity, load_own_model(self.folder, default_device(), self.trust_code)
        self.model: DualEncoder = self._same[1]
        try:
            with INDEX.opening(self.folder, RuntimeError):  # how FAISS reports a torn file
                self.photo_folder = locate_path(manifest["photo_folder"], self.folder)
                has_tokens = self.model.scorer.uses_tokens
                self.sides: dict[str, Side] = {
                    name: Side.open(self.folder, name, manifest, has_tokens, earlier.sides[name] if earlier else None)
                    for name in SIDES
                }
                if self.has_graphs and any(own.gallery.graphs is None for own in self.sides["images"].segments):
                    raise ValueError("its graphs are missing")
        except TernError:
            if self._is_current():
                raise
        return self._is_current()

    def _is_current(self) -> bool:
        return bool(read_manifest(self.folder)["state"] == self.version)
