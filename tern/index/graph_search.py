"""Searches that use the images' Attribute-Graphs: reranking the embedding's best, or by the graphs alone."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from tern.data.graphs import Graphs
from tern.errors import TernError, check_at_least
from tern.graphs.blend import IMAGE_WEIGHT, RERANKED, TEXT_WEIGHT, text_unit
from tern.graphs.builder import GraphBuilder
from tern.graphs.explanation import explain_photo, explain_text
from tern.graphs.gallery import GraphGallery
from tern.graphs.settings import GraphSettings
from tern.index.search import Hit, Query, Searcher
from tern.models.scoring import Encoding
from tern.retriever import open_photo

_models: WeakKeyDictionary[Searcher, "_Models"] = WeakKeyDictionary()


class GraphSearch:
    """The graphs of a searcher's generation. Threads may share it."""

    def __init__(self, searcher: Searcher, settings: GraphSettings, *, alone: bool = False) -> None:
        if searcher.galleries["images"].graphs is None:
            raise TernError(f"{searcher.folder} holds no graphs. Run `tern index` again with --graphs.")
        if alone and settings.weight is not None:
            raise TernError("The weight blends a graph with the model's score, so graph-only has no use for it.")
        self.searcher, self.settings, self.alone = searcher, settings, alone
        self.models = _models.get(searcher) or _models.setdefault(searcher, _Models(searcher))

    def search(self, queries: Sequence[Query], k: int) -> list[list[Hit]]:
        check_at_least("k", k, 1)
        if texts := [query for query in queries if isinstance(query, str)]:
            if self.alone:
                raise TernError("Graphs alone rank by a photo, not by a text. Rerank instead.")
            self.settings.check_for_texts()
            return self._by_texts(texts, self.searcher.encode(queries), k)
        results = []
        for photo in map(open_photo, queries):
            encoding = None if self.alone else self.searcher.encode([photo])
            results.append(self._by_graph(self.models.builder([photo]), encoding, k))
        return results

    def similar(self, image_id: str, k: int) -> list[Hit]:
        """Search by an indexed image, which is left out of its own results."""
        row = self.searcher.row(image_id)
        encoding = None if self.alone else self.searcher.galleries["images"].encoding(row)
        hits = self._by_graph(self.models.gallery.graphs[row], encoding, k + 1)
        return [hit for hit in hits if hit.id != image_id][:k]

    def _by_graph(self, query: Graphs, encoding: Encoding | None, k: int) -> list[Hit]:
        gallery, weight = self.models.gallery, self._weight(IMAGE_WEIGHT)
        if encoding is None:
            rows = np.argsort(-gallery.score_all(query, self.settings), kind="stable")[:k]
            scores, weight = np.zeros(len(rows)), 1.0
        else:
            ((rows, scores),) = self.searcher.ranked(encoding, max(k, RERANKED), by_text=False)
        if not len(rows):
            return []
        matches = gallery.match(query, rows, self.settings)
        return [
            replace(hit, graph=explain_photo(query, gallery.graphs[rows[[place]]], matches, place))
            for place, hit in self._best(rows, scores + weight * matches.scores, k)
        ]

    def _by_texts(self, texts: list[str], encoding: Encoding, k: int) -> list[list[Hit]]:
        gallery, results = self.models.gallery, list[list[Hit]]()
        candidates = self.searcher.ranked(encoding, max(k, RERANKED), by_text=True)
        for query, (rows, scores) in zip(gallery.parse(texts), candidates, strict=True):
            results.append([])
            if len(rows):
                matches = gallery.match_caption(query, rows)
                blended = scores + self._weight(TEXT_WEIGHT) * text_unit(scores[:RERANKED]) * matches.scores
                results[-1] += [
                    replace(hit, graph=explain_text(query, gallery.graphs[rows[[place]]], matches, place))
                    for place, hit in self._best(rows, blended, k)
                ]
        return results

    def _best(self, rows: np.ndarray, scores: np.ndarray, k: int) -> list[tuple[int, Hit]]:
        """The best `k` hits, each with its place among the rows."""
        places = np.argsort(-scores, kind="stable")[:k]
        return list(zip(places.tolist(), self.searcher.hits(rows[places], scores[places]), strict=True))

    def _weight(self, default: float) -> float:
        return default if self.settings.weight is None else self.settings.weight


class _Models:
    """What is slow to make, and lasts as long as its searcher."""

    def __init__(self, searcher: Searcher) -> None:
        self._graphs, origin = searcher.galleries["images"].graphs, searcher.manifest["graphs"]
        self.builder = GraphBuilder(searcher.model.device, origin["detector"], origin["describer"])

    @cached_property
    def gallery(self) -> GraphGallery:
        assert self._graphs is not None
        return GraphGallery(self._graphs)
