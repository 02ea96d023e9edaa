"""Orders images so that a batch holds some that are easily confused. In a small random batch, a pretrained model
tells nearly all pairs apart already, and learns little from them."""

from collections.abc import Callable

import numpy as np

from tern.data.store import Store
from tern.runtime.batching import batches_of

_POOL = 2048  # images among which neighbours are found; in a larger pool, more of them would fit each other's captions
_STEPS_A_UNIT = 1024  # rounded so, inner products are exact in fp32, and every machine finds the same neighbours


def beside_neighbours(
    store: Store,
    rows: np.ndarray,
    are_right: Callable[[np.ndarray], np.ndarray],
    size: int,
    random: np.random.Generator,
) -> np.ndarray:
    """[rows]: an order of the shuffled store `rows` in which they come as runs of `size` similar images.

    `are_right` gives, for some places among `rows`, [places, places]: whose caption is right for whose image.
    """
    assert store.whole is not None
    runs = []
    for pool in batches_of(np.arange(len(rows)), -(-_POOL // size) * size):
        vectors = store.whole[rows[pool]].astype(np.float64)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
        rounded = np.round(_STEPS_A_UNIT * vectors).astype(np.float32)
        similarities = rounded @ rounded.T
        is_right = are_right(pool)
        similarities[is_right | is_right.T] = -2 * _STEPS_A_UNIT**2  # those would be no negatives
        runs += [pool[run] for run in _runs(similarities, size)]
    *whole, last = runs  # only the last can be short
    return np.concatenate([*(whole[place] for place in random.permutation(len(whole))), last])


def _runs(similarities: np.ndarray, size: int) -> list[np.ndarray]:
    """Again and again, the first item that is left and its nearest."""
    left, runs = np.arange(len(similarities)), []
    while len(left):
        nearest = 1 + np.argsort(-similarities[left[0], left[1:]], kind="stable")[: size - 1]
        runs.append(left[[0, *nearest]])
        left = np.delete(left, [0, *nearest])
    return runs
