"""Why a graph scored as it did, in the shape that `search --json` and the HTTP API give."""

from typing import Any

import numpy as np

from tern.data.graphs import Graphs
from tern.rerank.captions import CaptionGraph, CaptionMatches
from tern.rerank.matching import Matches


def explain_photo(query: Graphs, matches: Matches, found: Graphs, place: int) -> dict[str, Any]:
    """The score's terms and matched objects for candidate `place` of `matches`, whose graph is `found`."""
    terms = {"score": matches.scores, "local": matches.local, "global": matches.scene, "edge": matches.edge}
    pairs = [(own, int(other)) for own, other in enumerate(matches.objects[place]) if other >= 0]
    return _explanation(terms, place, _objects(query), found, pairs)


def explain_text(query: CaptionGraph, matches: CaptionMatches, found: Graphs, place: int) -> dict[str, Any]:
    """As `explain_photo`, for a caption. It has no global term, and each class matches all objects of that class."""
    terms = {"score": matches.scores, "local": matches.local, "edge": matches.edge}
    pairs = [
        (own, int(other))
        for own, name in enumerate(query.counts)
        for other in np.flatnonzero(found.classes == name.encode())
    ]
    return _explanation(terms, place, [{"class": name} for name in query.counts], found, pairs)


def _explanation(
    terms: dict[str, np.ndarray], place: int, asked: list[dict[str, Any]], found: Graphs, pairs: list[tuple[int, int]]
) -> dict[str, Any]:
    return {name: float(values[place]) for name, values in terms.items()} | {
        "query_objects": asked,
        "objects": _objects(found),
        "matches": [{"class": asked[own]["class"], "query_object": own, "object": other} for own, other in pairs],
    }


def _objects(graph: Graphs) -> list[dict[str, Any]]:
    boxes = graph.boxes.astype(float).round(4).tolist()
    return [{"class": name.decode(), "box": box} for name, box in zip(graph.classes.tolist(), boxes, strict=True)]
