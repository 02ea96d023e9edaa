"""`data.similar_images`: mines hard negatives by ordering an epoch so that similar images land in one batch.

In a small random batch, a pretrained model tells nearly all pairs apart already, and learns little from them.
"""

import math

import numpy as np

# Neighbours are found within pools of this many images. A larger pool would give more false negatives.
_POOL = 2048
# Unit vectors are scaled by this and rounded to integers. Their inner products are then exact in fp32, so every machine
# finds the same neighbours.
_GRID = 1024


def pool_size(group_size: int) -> int:
    """How many images are grouped at once. Pools do not mix, so a short run needs only the first ones."""
    return math.ceil(_POOL / group_size) * group_size


def beside_neighbours(vectors: np.ndarray, is_right: np.ndarray, size: int, random: np.random.Generator) -> np.ndarray:
    """[images]: a permutation that arranges a shuffled pool in groups of `size` similar images.

    Args:
        vectors: [images, width].
        is_right: [images, images], True where the caption at the first position is right for the image at the second.
    """
    vectors = vectors.astype(np.float64)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
    rounded = np.round(_GRID * vectors).astype(np.float32)
    similarities = rounded @ rounded.T
    similarities[is_right | is_right.T] = -2 * _GRID**2  # below any cosine, since these pairs are not negatives
    *full, last = _greedy_groups(similarities, size)  # only the last can be short
    return np.concatenate([*(full[place] for place in random.permutation(len(full))), last])


def _greedy_groups(similarities: np.ndarray, size: int) -> list[np.ndarray]:
    """Repeatedly group the first remaining item with its nearest remaining ones. `similarities` is [items, items]."""
    left = np.arange(len(similarities))
    groups = []
    while len(left):
        nearest = 1 + np.argsort(-similarities[left[0], left[1:]], kind="stable")[: size - 1]
        groups.append(left[[0, *nearest]])
        left = np.delete(left, [0, *nearest])
    return groups
