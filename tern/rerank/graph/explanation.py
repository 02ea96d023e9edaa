"""Says why a candidate's Attribute-Graph scored as it did: the `graph` of a hit, in JSON and in the HTTP API."""

from typing import Any

import numpy as np

from tern.rerank.graph.matching import PhotoMatches
from tern.rerank.graph.nodes import Graphs
from tern.rerank.graph.text_graphs import PartialGraph, TextMatches


def explain_photo_match(query: Graphs, candidates: Graphs, matches: PhotoMatches, position: int) -> dict[str, Any]:
    """The score's terms and the matched objects of the candidate at `position`."""
    query_objects = _describe_objects(query)
    pairs = [(index, int(match)) for index, match in enumerate(matches.assignment[position]) if match >= 0]
    return {
        "score": float(matches.scores[position]),
        "local": float(matches.local[position]),
        "global": float(matches.scene[position]),
        "edge": float(matches.edge[position]),
        "query_objects": query_objects,
        "objects": _describe_objects(candidates[np.array([position])]),
        "matches": _describe_pairs(query_objects, pairs),
    }


def explain_text_match(query: PartialGraph, candidates: Graphs, matches: TextMatches, position: int) -> dict[str, Any]:
    """Like `explain_photo_match`, for a text. There is no global term, and a named class matches all its objects."""
    candidate = candidates[np.array([position])]
    query_objects: list[dict[str, Any]] = [
        {"class": name} if count is None else {"class": name, "count": count} for name, count in query.counts.items()
    ]
    relations = [
        {"subject": subject, "placement": placement, "target": target, "holds": bool(holds)}
        for (subject, placement, target), holds in zip(query.relations, matches.relations_hold[position], strict=True)
    ]
    pairs = []
    for index, name in enumerate(query.counts):
        pairs += [(index, int(match)) for match in np.flatnonzero(candidate.classes == name.encode())]
    return {
        "score": float(matches.scores[position]),
        "local": float(matches.local[position]),
        "edge": float(matches.edge[position]),
        "query_objects": query_objects,
        "objects": _describe_objects(candidate),
        "matches": _describe_pairs(query_objects, pairs),
        "relations": relations,
    }


def _describe_objects(graph: Graphs) -> list[dict[str, Any]]:
    boxes = graph.boxes.astype(float).round(4).tolist()
    return [{"class": name.decode(), "box": box} for name, box in zip(graph.classes.tolist(), boxes, strict=True)]


def _describe_pairs(query_objects: list[dict[str, Any]], pairs: list[tuple[int, int]]) -> list[dict[str, Any]]:
    return [{"class": query_objects[index]["class"], "query_object": index, "object": match} for index, match in pairs]
