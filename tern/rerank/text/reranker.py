"""The one reranker for texts, which both `phrases` and `graph` name."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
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
from tern.rerank.text.phrase_matching import PhraseMatches, choose_phrases
from tern.rerank.text.pointing import generic_vector
from tern.rerank.text.statements import Statements, statements_of
from tern.rerank.text.vocabulary import CLASS_WORDS

_PENALTY = 0.02  # in cosines, for an image in which all of a text's statements fail


@dataclass(frozen=True)
class EncodedText:
    """One query, as it is matched with the candidates."""

    phrases: list[Phrase]  # none if the gallery has no regions
    encoding: Encoding | None  # of the phrases, or of the whole text if it has none. None without regions
    statements: Statements


class TextReranker(Reranker):
    """bonus = the mean of the phrases' margins - penalty * the fraction of statements that fail

    A phrase's margin is its highest cosine with a region of the image, less a baseline: see `PhraseMatches`.
    A statement is about an object that the detector knows, its number, or where one object is relative to another.
    The bonus depends on the text and the image alone, so two texts' bonuses for one image can be compared.
    """

    extractor = GraphExtractor
    needs_parser = True
    uses_regions = True
    needs_regions = True
    default_text_weight = 0.8  # chosen for SigLIP 2 base, on Flickr8k's val split
    tunes_text_weight = False  # recalls hardly change with it, so they cannot choose it

    def check_query(self, *, is_text: bool) -> None:
        if not is_text:
            raise TernError("Phrases come from a text. To rerank the results of a photo, give `rerank=graph`.")

    def texts_to_encode(self, text: str) -> list[str]:
        (parsed,) = _parse((text,), None)
        return [phrase.text for phrase in choose_phrases(parsed.phrases)]

    def encode_queries(self, queries: Sequence[RerankQuery], context: RerankContext) -> Sequence[EncodedText]:
        texts = tuple(str(query.text) for query in queries)
        parsed_texts = _parse(texts, context.spacy_model)
        chosen: list[list[Phrase]] = [[] for _ in texts]
        encodings: Sequence[Encoding | None] = [None] * len(texts)
        if context.has_regions:
            chosen = [choose_phrases(parsed.phrases) for parsed in parsed_texts]
            # A text without phrases stands in for them, so that its bonus is comparable with another text's.
            parts = [[phrase.text for phrase in phrases] or [text] for text, phrases in zip(texts, chosen, strict=True)]
            encodings = _encode_each(parts, context)
        classes = set() if context.arrays is None else {*gallery_of(context).class_names, *CLASS_WORDS.values()}
        return [
            EncodedText(phrases, encoding, statements_of(parsed.tuples, phrases, classes, parsed.uncounted))
            for parsed, phrases, encoding in zip(parsed_texts, chosen, encodings, strict=True)
        ]

    def score(self, query: EncodedText, rows: np.ndarray, model_scores: np.ndarray, context: RerankContext) -> Bonuses:
        matches = None if query.encoding is None else PhraseMatches(query.encoding, context.encode_images(rows))

        def boxes_of(position: int) -> np.ndarray:
            assert matches is not None
            return matches.boxes(position, generic_vector(context) if context.has_windows else None)

        graphs = None if context.arrays is None else Graphs(context.arrays[rows])
        padded = None if graphs is None else gallery_of(context).pad(graphs)
        # Pointing takes time, so only a relation between phrases asks for every candidate's boxes.
        if any(relation.phrases for relation in query.statements.relations):
            boxes = np.stack([boxes_of(position) for position in range(len(rows))])
        else:
            boxes = np.empty((len(rows), 0, 4))
        checks = check_statements(query.statements, padded, boxes)

        def reasons(position: int) -> dict[str, Any]:
            phrases = []
            if matches is not None and query.phrases:
                phrases = _explain_phrases(query.phrases, matches, boxes_of(position), position)
            return {"phrases": phrases, **_explain_statements(query.statements, checks, graphs, position)}

        margins = 0 if matches is None else matches.margins.mean(1)
        return Bonuses(margins - _PENALTY * context.score_scale * checks.failed, reasons)


@lru_cache(maxsize=256)  # a search asks twice, and again for each page
def _parse(texts: tuple[str, ...], spacy_model: str | None) -> list[ParsedText]:
    return parse_texts(texts, load_parser(spacy_model))


def _encode_each(text_lists: list[list[str]], context: RerankContext) -> list[Encoding]:
    """The encoding of each list. Each distinct text is encoded once."""
    distinct = list(dict.fromkeys(text for texts in text_lists for text in texts))
    encoding = context.encode_texts(distinct)
    row_of = {text: row for row, text in enumerate(distinct)}
    return [encoding[np.array([row_of[text] for text in texts])] for texts in text_lists]


def _explain_phrases(
    phrases: list[Phrase], matches: PhraseMatches, boxes: np.ndarray, position: int
) -> list[dict[str, Any]]:
    return [
        {
            "phrase": phrase.text,
            "box": None if np.isnan(boxes[column]).any() else boxes[column].round(4).tolist(),
            "cosine": float(matches.cosines[position, column]),
            "margin": float(matches.margins[position, column]),
        }
        for column, phrase in enumerate(phrases)
    ]


def _explain_statements(statements: Statements, checks: Checks, graphs: Graphs | None, position: int) -> dict[str, Any]:
    """A class that the text names matches all objects of that class."""
    counts = statements.counts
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
        for relation, holds in zip(statements.relations, checks.verdicts(position), strict=True)
    ]
    return {
        "score": float(checks.scores[position]),
        "local": float(checks.local[position]),
        "edge": float(checks.edge[position]),
        "query_objects": query_objects,
        "objects": objects,
        "matches": describe_pairs(query_objects, pairs),
        "relations": relations,
    }
