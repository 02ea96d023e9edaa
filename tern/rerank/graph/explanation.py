"""Says why a candidate's Attribute-Graph scored as it did: the `graph` of a hit, in JSON and in the HTTP API."""

from typing import Any

import numpy as np

from tern.rerank.graph.matching import PhotoMatches
from tern.rerank.graph.nodes import Graphs


def explain_photo_match(query: Graphs, candidates: Graphs, matches: PhotoMatches, position: int) -> dict[str, Any]:
    """The score's terms and the matched objects of the candidate at `position`."""
    query_objects = describe_objects(query)
    pairs = [(index, int(match)) for index, match in enumerate(matches.assignment[position]) if match >= 0]
    return {
        "score": float(matches.scores[position]),
        "local": float(matches.local[position]),
        "global": float(matches.scene[position]),
        "edge": float(matches.edge[position]),
        "query_objects": query_objects,
        "objects": describe_objects(candidates[np.array([position])]),
        "matches": describe_pairs(query_objects, pairs),
    }


def describe_objects(graph: Graphs) -> list[dict[str, Any]]:
    boxes = graph.boxes.astype(float).round(4).tolist()
    return [{"class": name.decode(), "box": box} for name, box in zip(graph.classes.tolist(), boxes, strict=True)]


def describe_pairs(query_objects: list[dict[str, Any]], pairs: list[tuple[int, int]]) -> list[dict[str, Any]]:
    return [{"class": query_objects[index]["class"], "query_object": index, "object": match} for index, match in pairs]
