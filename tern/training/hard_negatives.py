"""Brings the pairs that were judged wrong into the batches of their images and of their texts."""

from collections import defaultdict

import numpy as np

from tern.data.relation import Relation


class HardNegatives:
    """Each is a row of the relation with a weight of 0. In a batch it is a negative, and has no term of its own."""

    def __init__(self, relation: Relation, text_rows: np.ndarray) -> None:
        """`text_rows`, [rows], gives the first row with the same text."""
        self.images, self.text_rows = relation.pair_images, text_rows
        self.of_image, self.of_text = defaultdict[int, list[int]](list), defaultdict[int, list[int]](list)
        for row in np.flatnonzero(relation.pair_weights == 0).tolist():
            self.of_image[int(self.images[row])].append(row)
            self.of_text[int(text_rows[row])].append(row)

    def added_to(self, members: list[np.ndarray], random: np.random.Generator) -> list[np.ndarray]:
        """`members` holds the rows of each image in a batch.

        Each image gets as many of its wrong texts as it has captions here, and brings along one image that is wrong
        for one of those captions.
        """
        extended, brought = [], dict[int, None]()
        for rows in members:
            texts = self.of_image.get(int(self.images[rows[0]]), [])
            drawn = random.permutation(np.array(texts, np.int64))[: len(rows)]
            extended.append(np.concatenate([rows, drawn]))
            if images := [row for text in self.text_rows[rows].tolist() for row in self.of_text.get(text, [])]:
                brought[images[random.integers(len(images))]] = None
        return extended + [np.array([row]) for row in brought]
