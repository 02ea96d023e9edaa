"""Groups of near-identical photos."""

from collections import defaultdict

import numpy as np
import scipy  # which imports its slow parts only on first use

from tern.errors import TernError
from tern.index.queries import Hit
from tern.index.ranking import Part, Ranker
from tern.index.search import Searcher
from tern.runtime.batching import batches_of
from tern.runtime.progress import progress

_NEIGHBOURS = 10
_SLACK = 0.1  # by which the single vectors may fall short of the model's own score


def duplicates(searcher: Searcher, min_score: float) -> list[list[Hit]]:
    """Largest first. A hit's score is that with its nearest twin, and a chain of twins is one group."""
    if isinstance(min_score, bool) or not isinstance(min_score, int | float) or not 0 < min_score <= 1:
        raise TernError(f"min_score must be above 0 and at most 1; got {min_score!r:.80}.")
    side, groups, best = searcher.sides["images"], scipy.cluster.hierarchy.DisjointSet(), defaultdict[int, float](float)
    with progress("Comparing photos", len(side)) as advance:
        for rows in batches_of(side.live_rows, 256):
            for row in rows[side.second_best_cosines(rows) >= min_score - _SLACK].tolist():
                query = side.encoding(np.array([row]))
                ranker = Ranker(searcher.model, side, False, [Part("image", query)], lambda: query)  # noqa: B023
                for twin, score in zip(*(own.tolist() for own in ranker.best(_NEIGHBOURS, ())), strict=True):
                    if twin != row and score >= min_score - 1e-3:  # fp16 keeps equal photos from scoring just 1
                        for own in (row, twin):
                            groups.add(own)
                            best[own] = max(best[own], score)
                        groups.merge(row, twin)
            advance(len(rows))
    found = []
    for rows in (np.array(sorted(group)) for group in groups.subsets()):
        each = zip(rows.tolist(), side.items(rows), strict=True)
        hits = [Hit(item.id, best[row], searcher.path(item), fields=dict(item.fields)) for row, item in each]
        found.append(sorted(hits, key=lambda hit: hit.id))
    return sorted(found, key=lambda hits: (-len(hits), hits[0].id))
