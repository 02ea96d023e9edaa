"""The one reranker for texts, which both `phrases` and `graph` name."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from tern.errors import TernError
from tern.language.phrases import ParsedText, Phrase, parse_texts
from tern.language.spacy_model import load_parser
from tern.models.encoding import Encoding
from tern.rerank.base import Bonuses, RerankContext, Reranker, RerankQuery
from tern.rerank.graph.explanation import describe_objects, describe_pairs
from tern.rerank.graph.extractor import GraphExtractor
from tern.rerank.graph.gallery import gallery_of
from tern.rerank.graph.nodes import Graphs
from tern.rerank.text.checking import Checks, check_statements
from tern.rerank.text.phrase_matching import PhraseMatches, choose_phrases, match_phrases
from tern.rerank.text.statements import Statements, statements_of
from tern.rerank.text.vocabulary import CLASS_WORDS

_PENALTY = 0.02  # in cosines, for an image in which all of a text's statements fail


@dataclass(frozen=True)
class EncodedText:
    """One query, as it is matched with the candidates."""

    phrases: list[Phrase]  # none if the gallery has no regions
    encoding: Encoding | None  # of the phrases, if there are any
    statements: Statements


class TextReranker(Reranker):
    """bonus = the mean of each phrase's best cosine with a region - penalty * the fraction of statements that fail

    A statement is about an object that the detector knows, its number, or where one object is relative to another.
    The bonus depends on the text and the image alone, so two texts' bonuses for one image can be compared.
    """

    extractor = GraphExtractor
    needs_parser = True
    uses_regions = True
    needs_regions = True
    tunes_text_weight = False  # recalls hardly change with it, so they cannot choose it

    def check_query(self, *, is_text: bool) -> None:
        if not is_text:
            raise TernError("Phrases come from a text. To rerank the results of a photo, give `rerank=graph`.")

    def texts_to_encode(self, text: str) -> list[str]:
        (parsed,) = _parse((text,), None)
        return [phrase.text for phrase in choose_phrases(parsed.phrases)]

    def encode_queries(self, queries: Sequence[RerankQuery], context: RerankContext) -> Sequence[EncodedText]:
        parsed_texts = _parse(tuple(str(query.text) for query in queries), context.spacy_model)
        chosen = [choose_phrases(parsed.phrases) if context.has_regions else [] for parsed in parsed_texts]
        classes = set() if context.arrays is None else {*gallery_of(context).class_names, *CLASS_WORDS.values()}
        return [
            EncodedText(phrases, encoding, statements_of(parsed.tuples, phrases, classes))
            for parsed, phrases, encoding in zip(parsed_texts, chosen, _encode_each(chosen, context), strict=True)
        ]

    def score(self, query: EncodedText, rows: np.ndarray, model_scores: np.ndarray, context: RerankContext) -> Bonuses:
        if query.encoding is not None:
            matches = match_phrases(query.encoding, context.encode_images(rows))
            bonuses = matches.cosines.mean(1)
        else:
            matches = PhraseMatches.none(len(rows))
            # The model's own score keeps the order, and unlike 0 it is comparable with another text's phrases.
            bonuses = model_scores / context.score_scale if context.has_regions else np.zeros(len(rows))
        graphs = None if context.arrays is None else Graphs(context.arrays[rows])
        padded = None if graphs is None else gallery_of(context).pad(graphs)
        checks = check_statements(query.statements, padded, matches.boxes)
        penalties = _PENALTY * context.score_scale * checks.failed
        return Bonuses(bonuses - penalties, partial(_explain, query, matches, checks, graphs))


@lru_cache(maxsize=256)  # a search asks twice, and again for each page
def _parse(texts: tuple[str, ...], spacy_model: str | None) -> list[ParsedText]:
    return parse_texts(texts, load_parser(spacy_model))


def _encode_each(phrase_lists: list[list[Phrase]], context: RerankContext) -> list[Encoding | None]:
    """The encoding of each list, or None for an empty one. Each distinct phrase is encoded once."""
    distinct = list(dict.fromkeys(phrase.text for phrases in phrase_lists for phrase in phrases))
    if not distinct:
        return [None] * len(phrase_lists)
    encoding = context.encode_texts(distinct)
    row_of = {text: row for row, text in enumerate(distinct)}
    rows = [np.array([row_of[phrase.text] for phrase in phrases]) for phrases in phrase_lists]
    return [encoding[each] if len(each) else None for each in rows]


def _explain(
    query: EncodedText, matches: PhraseMatches, checks: Checks, graphs: Graphs | None, position: int
) -> dict[str, Any]:
    """The reasons of the candidate at `position`. A class that the text names matches all objects of that class."""
    phrases = [
        {"phrase": phrase.text, "box": None if np.isnan(box).any() else box.round(4).tolist(), "cosine": float(cosine)}
        for phrase, box, cosine in zip(query.phrases, matches.boxes[position], matches.cosines[position], strict=True)
    ]
    counts = query.statements.counts
    query_objects: list[dict[str, Any]] = [
        {"class": name} if count is None else {"class": name, "count": count} for name, count in counts.items()
    ]
    objects = [] if graphs is None else describe_objects(graphs[np.array([position])])
    pairs = [
        (asked, found)
        for asked, name in enumerate(counts)
        for found, detected in enumerate(objects)
        if detected["class"] == name
    ]
    relations = [
        {"subject": relation.subject, "placement": relation.placement, "target": relation.target, "holds": holds}
        for relation, holds in zip(query.statements.relations, checks.verdicts(position), strict=True)
    ]
    return {
        "phrases": phrases,
        "score": float(checks.scores[position]),
        "local": float(checks.local[position]),
        "edge": float(checks.edge[position]),
        "query_objects": query_objects,
        "objects": objects,
        "matches": describe_pairs(query_objects, pairs),
        "relations": relations,
    }
