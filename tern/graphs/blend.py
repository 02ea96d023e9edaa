"""How a graph score joins an embedding's score."""

import numpy as np

RERANKED = 100  # the embedding's best so many are ranked again
IMAGE_WEIGHT, TEXT_WEIGHT = 0.6, 0.5  # chosen as docs/attribute-graph.md says


def text_unit(scores: np.ndarray) -> float:
    """What a graph score of 1 adds to a text query's `scores`, [candidates], at a weight of 1.

    Between images every model scores by a cosine, but its scores for a text have a scale of their own.
    """
    return float(scores.std())
