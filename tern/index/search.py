"""Answers queries from an index: encode, take candidates, rescore, group, rerank, and return the requested page."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch

from tern.errors import TernError
from tern.index.blending import BlendedRanker, KeywordRanker
from tern.index.candidates import DEFAULT_CANDIDATES, Candidates
from tern.index.conditions import Condition
from tern.index.fields import check_field
from tern.index.filters import parse_where
from tern.index.gallery import Gallery
from tern.index.grouping import TopItems, best_of_each_group
from tern.index.items import Item
from tern.index.keywords.candidates import KeywordCandidates
from tern.index.location import IndexLocation
from tern.index.opening import open_snapshot, require_local, reranking_of
from tern.index.queries import Hit, Match, Query, SearchOptions
from tern.index.query_encoding import EncodedQuery, QueryPart, SearchEncoder
from tern.index.ranking import ModelRanker, ScoredItem
from tern.index.reranking import Reasons
from tern.index.snapshot_base import Snapshot
from tern.models.alignment import match_words
from tern.models.encoding import Encoding
from tern.rerank.base import RERANK_DEPTH, Reranker
from tern.rerank.reranking import check_has_arrays
from tern.runtime.config_groups import named_config
from tern.runtime.tf32 import without_tf32

Ranker = ModelRanker | KeywordRanker | BlendedRanker


class Searcher:
    """Searches one snapshot of a local index, or of a collection in a database. Threads may share it."""

    def __init__(
        self,
        location: IndexLocation,
        *,
        candidates: str = DEFAULT_CANDIDATES,
        trust_code: bool = False,
        earlier: Snapshot | None = None,
    ) -> None:
        """`candidates` names a file in conf/candidates/. What has not changed since an `earlier` snapshot is reused."""
        self._candidates_name = candidates
        named_config("candidates", candidates)  # refuses an unknown name before the model is loaded
        self.snapshot = open_snapshot(location, trust_code=trust_code, earlier=earlier)
        self.model = self.snapshot.model
        self.image_candidates = self.snapshot.candidates(self.snapshot.images, candidates)
        self._encoder = SearchEncoder(self.snapshot)
        self._reranking = reranking_of(self.snapshot)

    def refreshed(self) -> "Searcher":
        """A new searcher if the index has changed, else this one."""
        snapshot = self.snapshot
        if snapshot.is_current():
            return self
        return Searcher(
            snapshot.location, candidates=self._candidates_name, trust_code=snapshot.trust_code, earlier=snapshot
        )

    def __len__(self) -> int:
        return len(self.snapshot.images)

    def search(self, queries: Sequence[Query], options: SearchOptions) -> list[list[Hit]]:
        """The hits of each query, best first."""
        results = []
        for result in self.search_each([(query, options) for query in queries]):
            if isinstance(result, TernError):
                raise result
            results.append(result)
        return results

    @torch.no_grad()
    @without_tf32()
    def search_each(self, searches: Sequence[tuple[Query, SearchOptions]]) -> list[list[Hit] | TernError]:
        """Answer unrelated searches with one pass of the model. An invalid search gets an error as its result."""
        searches = [(self._with_stored_id(query), options) for query, options in searches]
        results: dict[int, list[Hit] | TernError] = {}
        for position, (query, options) in enumerate(searches):
            try:
                self._check(query, options)
            except TernError as error:
                results[position] = error
        accepted = [position for position in range(len(searches)) if position not in results]
        encoded_queries = self._encoder.encode([searches[position] for position in accepted])
        for position, encoded in zip(accepted, encoded_queries, strict=True):
            try:
                results[position] = self.answer(*searches[position], encoded)
            except TernError as error:
                results[position] = error
        return [results[position] for position in range(len(searches))]

    @torch.no_grad()
    @without_tf32()
    def encode(self, queries: Sequence[Query]) -> Encoding:
        """The encodings of queries that are each one text or one image."""
        encodings = []
        for encoded in self._encoder.encode([(self._with_stored_id(query), SearchOptions()) for query in queries]):
            if len(encoded.parts) > 1 or encoded.parts[0].kind == "vector":
                raise TernError("Only a text or a photo can be encoded.")
            encodings.append(replace(encoded.parts[0].encoding, boxes=None))
        return Encoding.cat(encodings)

    def answer(self, query: Query, options: SearchOptions, encoded: EncodedQuery) -> list[Hit]:
        """The hits of a query that has been encoded."""
        if not all(part.encoding.vectors.isfinite().all() for part in encoded.parts):
            raise TernError("The query's vector is not finite. The model's weights may be damaged.")
        gallery = self._gallery(options).for_one_search()
        if not len(gallery):
            return []
        page_end = options.offset + options.k
        reasons: Reasons = {}
        ranker = self._ranker(gallery, query, options, encoded.parts)
        if options.reranker is None:
            results = self._best(ranker.top, page_end, query, options)
            # A blend in a large gallery may find a better image after a worse one.
            page = sorted(results[options.offset :], key=lambda result: -result.score)
        else:
            results, reasons = self._best_reranked(gallery, ranker.top, page_end, query, options, encoded)
            page = results[options.offset : page_end]

        min_score = -math.inf if options.min_score is None else options.min_score
        hits = []
        for (item, score), matched in zip(page, ranker.matched([item.id for item, _ in page]), strict=True):
            if score >= min_score:
                hit = self.hit(item, score, matched)
                hits.append(hit.with_reasons(reasons[item.id](), options.rerank) if item.id in reasons else hit)
        if options.words and query.text and hits:
            regions = gallery.encoding([hit.id for hit in hits], with_boxes=True)
            matches = match_words(self.model, query.text, encoded.parts[0].encoding, regions)
            hits = [replace(hit, words=words) for hit, words in zip(hits, matches, strict=True)]
        return hits

    def hit(self, item: Item, score: float = 0.0, matched: Match | None = None) -> Hit:
        path = self.snapshot.path(item)
        return Hit(item.id, score, path, caption=item.text, fields=dict(item.fields), image=item.image, matched=matched)

    def _with_stored_id(self, query: Query) -> Query:
        if query.like is None:
            return query
        (image_id,) = self.snapshot.images.stored_ids([query.like])
        return replace(query, like=image_id)

    def _check(self, query: Query, options: SearchOptions) -> None:
        manifest = self.snapshot.manifest
        options.check_suits(query)
        if options.captions:
            require_local(self.snapshot, "search captions")
        if options.match == "words":
            require_local(self.snapshot, "search by keywords")
        parse_where(options.where, manifest.fields)
        if options.group_by is not None:
            check_field(options.group_by, manifest.fields)
        if options.match == "words" and not self._text_fields(options):
            raise TernError("There is no text field to search by words. Name one with `tern index --text-field`.")
        if options.captions and not len(self.snapshot.captions):
            raise TernError("The index holds no captions. Index a store, or a table with captions, to search them.")
        if options.reranker is not None:
            self._check_can_rerank(options.reranker, options.rerank, is_text=query.text is not None)
        self._encoder.check(query, options)

    def _check_can_rerank(self, reranker: Reranker, name: str | None, *, is_text: bool) -> None:
        has_regions = self.snapshot.has_regions
        if is_text and reranker.uses_regions and has_regions:
            return
        lacks_regions = reranker.needs_regions and not has_regions
        if lacks_regions or reranker.extractor is not None:
            require_local(self.snapshot, f"hold what the reranker {name} reads of each photo")
        if lacks_regions:
            raise TernError("The index holds no regions to match phrases with. Make it again with `regions=True`.")
        check_has_arrays(reranker, self.snapshot.manifest.reranker_origins, "The index")

    def _ranker(self, gallery: Gallery, query: Query, options: SearchOptions, parts: Sequence[QueryPart]) -> Ranker:
        candidates = self._caption_candidates if options.captions else self.image_candidates
        by_model = ModelRanker(self.model, gallery, candidates, parts, query.text)
        text_fields = self._text_fields(options)
        if options.match == "photos" or query.text is None or not text_fields:
            return by_model
        keywords = KeywordCandidates(require_local(self.snapshot, "search by keywords").images, text_fields)
        by_words = KeywordRanker(gallery, keywords, query.text)
        return by_words if options.match == "words" else BlendedRanker(by_model, by_words)

    def _text_fields(self, options: SearchOptions) -> list[str]:
        allowed = options.text_fields
        return [name for name in self.snapshot.manifest.text_fields if allowed is None or name in allowed]

    def _best(self, top: TopItems, count: int, query: Query, options: SearchOptions) -> list[ScoredItem]:
        """The first `count` of a ranking, after the filter and the grouping."""
        kinds = self.snapshot.manifest.fields
        conditions: list[Condition] = [
            self._gallery(options).ignoring_case(condition) for condition in parse_where(options.where, kinds)
        ]
        if options.among is not None:
            conditions.append(options.among)
        if query.like is not None and not options.captions:
            top = _leaving_out(query.like, top)
        if options.group_by is None:
            return top(count, conditions)
        return best_of_each_group(top, count, conditions, options.group_by, kinds[options.group_by])

    def _best_reranked(
        self, gallery: Gallery, top: TopItems, count: int, query: Query, options: SearchOptions, encoded: EncodedQuery
    ) -> tuple[list[ScoredItem], Reasons]:
        reranker = options.reranker
        assert reranker is not None
        rerank_query = self._reranking.query_for(reranker, query, encoded.photo_arrays)
        if reranker.ranks_alone:
            top = self._reranking.ranking_without_model(reranker, rerank_query)
            depth = count
        else:
            depth = max(options.k, RERANK_DEPTH)  # independent of the offset, so that pages do not overlap
        results = self._best(top, max(count, depth), query, options)
        if not results:
            return [], {}
        reordered, reasons = self._reranking.reorder(reranker, rerank_query, results[:depth], gallery)
        return reordered + results[depth:], reasons

    def _gallery(self, options: SearchOptions) -> Gallery:
        return self.snapshot.captions if options.captions else self.snapshot.images

    @cached_property
    def _caption_candidates(self) -> Candidates:
        return self.snapshot.candidates(self.snapshot.captions, self._candidates_name)


def _leaving_out(image_id: str, top: TopItems) -> TopItems:
    """The same ranking without one image. Fetching one extra result is quicker than a filter."""

    def top_of_others(count: int, conditions: Sequence[Condition]) -> list[ScoredItem]:
        return [result for result in top(count + 1, conditions) if result.item.id != image_id][:count]

    return top_of_others
