"""Adds hard negatives to a batch: the text-image pairs that the data lists as wrong, such as results nobody clicked."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tern.data.relation import Relation, first_occurrences, text_key

MadeFrom = dict[tuple[int, str], list[str]]  # hard captions, by the image and the caption that they were made from


class HardNegatives:
    """A hard negative is a row of the relation with a weight of 0. It is only a negative, and adds no right pair."""

    def __init__(self, relation: Relation, texts: Sequence[str], made_from: MadeFrom) -> None:
        """`texts` holds the text of each of the relation's rows."""
        self.row_images = relation.pair_images
        self.first_rows = first_occurrences(map(text_key, texts))  # [rows]: the first row with the same text
        self.texts = texts
        self.rows_of_image: defaultdict[int, list[int]] = defaultdict(list)  # other than hard captions
        self.rows_of_caption: defaultdict[tuple[int, str], list[int]] = defaultdict(list)  # its hard captions
        self.rows_of_text: defaultdict[int, list[int]] = defaultdict(list)
        sources = {(image, wrong): right for (image, right), wrong_texts in made_from.items() for wrong in wrong_texts}
        for row in np.flatnonzero(relation.pair_weights == 0).tolist():
            image = int(self.row_images[row])
            if (image, texts[row]) in sources:
                self.rows_of_caption[image, sources[image, texts[row]]].append(row)
            else:
                self.rows_of_image[image].append(row)
            self.rows_of_text[int(self.first_rows[row])].append(row)

    def added_to(self, batch: list[np.ndarray], random: np.random.Generator) -> list[np.ndarray]:
        """Extend `batch`, which holds one array of the relation's rows per image. The result has the same form.

        Each image gets up to as many of its wrong texts as it has captions in the batch. It also adds to the batch one
        image that is listed as wrong for one of those captions, if there is any. A hard caption comes only with the
        caption that it was made from, so that the two differ in nothing but what makes one wrong.
        """
        extended = []
        brought: list[int] = []
        for rows in batch:
            image = int(self.row_images[rows[0]])
            wrong_texts = list(self.rows_of_image.get(image, []))
            for caption in dict.fromkeys(self.texts[row] for row in rows):
                wrong_texts += self.rows_of_caption.get((image, caption), [])
            drawn = random.permutation(np.array(wrong_texts, np.int64))[: len(rows)]
            extended.append(np.concatenate([rows, drawn]))
            wrong_images = [row for text in self.first_rows[rows].tolist() for row in self.rows_of_text.get(text, [])]
            if wrong_images:
                brought.append(wrong_images[random.integers(len(wrong_images))])
        return extended + [np.array([row]) for row in dict.fromkeys(brought)]
