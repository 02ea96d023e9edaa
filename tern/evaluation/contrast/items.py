"""The items that are evaluated, as pairs of a text and an image, and the scores of those pairs."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tern.data.contrast_items import ContrastItem
from tern.data.image_set import ImageSet
from tern.data.relation import Relation, first_occurrences
from tern.data.scores import Scores
from tern.errors import TernError
from tern.evaluation.queries import Queries
from tern.evaluation.selection import Selection

PairScores = dict[tuple[str, int], float]  # by the text, and the image's position in the collection


class ItemScores(NamedTuple):
    """The scores of one item's captions with its photo, in the item's order."""

    right: list[float]
    wrong: list[float]

    @property
    def rank(self) -> int:
        """The place of the lowest right caption among the wrong ones, which win ties. The item is right if it is 1."""
        return 1 + sum(score >= min(self.right) for score in self.wrong)

    @property
    def margin(self) -> float:
        return min(self.right) - max(self.wrong)


@dataclass(frozen=True)
class EvaluatedItems:
    """Contrast items over a collection. A pair that several items share is scored once."""

    items: list[ContrastItem]
    images: np.ndarray  # [items]: the position of each one's image in the collection
    clusters: np.ndarray  # [items]: equal for the items of one photo and of its copies, from 0 without gaps
    skipped: int  # how many more items the split has

    @staticmethod
    def of(listed: Sequence[ContrastItem], selection: Selection, images: ImageSet) -> "EvaluatedItems":
        """Those of the `listed` items that are complete, and whose photo is selected."""
        collection = selection.collection
        positions = {image_id: position for position, image_id in enumerate(collection.image_ids)}
        items = [item for item in listed if item.is_complete and item.image_id in positions]
        if not items:
            raise TernError(f"The {selection.split} split has no complete item. Choose another `split`.")
        in_split = [
            item
            for item in listed
            if item.image_id in positions or selection.split == "all" or item.split in (None, selection.split)
        ]
        item_images = np.array([positions[item.image_id] for item in items])
        digests = images.photo_digests(images.rows(collection.images))[item_images]
        _, clusters = np.unique(first_occurrences(digests.tolist()), return_inverse=True)
        return EvaluatedItems(items, item_images, clusters, skipped=len(in_split) - len(items))

    @cached_property
    def kinds(self) -> list[str]:
        """[items]"""
        return [item.kind for item in self.items]

    @cached_property
    def digest(self) -> str:
        """A SHA-256 that is equal for the same items in the same order, whatever their files and photos are called."""
        contents = [self.kinds, [(item.right, item.wrong) for item in self.items], self.clusters.tolist()]
        return hashlib.sha256(json.dumps(contents).encode()).hexdigest()

    @cached_property
    def images_by_text(self) -> dict[str, list[int]]:
        """Each distinct text, with the distinct images that it must be scored with."""
        images: dict[str, set[int]] = {}
        for item, image in zip(self.items, self.images.tolist(), strict=True):
            for text in (*item.right, *item.wrong):
                images.setdefault(text, set()).add(image)
        return {text: sorted(of_text) for text, of_text in images.items()}

    def queries(self, image_count: int) -> Queries:
        """The distinct texts. Their relation marks every pair that needs a score, the wrong ones too."""
        texts = list(self.images_by_text)
        rows = np.repeat(np.arange(len(texts)), [len(images) for images in self.images_by_text.values()])
        columns = np.concatenate(list(self.images_by_text.values()))
        relation = Relation((len(texts), image_count), rows, columns, np.ones(len(rows)))
        counts = {"texts": len(texts), "items": len(self.items), "skipped_items": self.skipped}
        return Queries(texts=texts, ids=texts, relation=relation, counts=counts)

    def item_scores(self, pair_scores: PairScores) -> list[ItemScores]:
        """The scores of each item's captions."""
        return [
            ItemScores(
                right=[pair_scores[text, image] for text in item.right],
                wrong=[pair_scores[text, image] for text in item.wrong],
            )
            for item, image in zip(self.items, self.images.tolist(), strict=True)
        ]


def score_pairs(scores: Scores, queries: Queries) -> PairScores:
    """The cells of `scores`, [texts, images], that the queries' relation marks. The rest is never computed."""
    pairs, _ = scores.right_pairs_and_blocks(queries.relation)
    cells = zip(pairs.rows.tolist(), pairs.images.tolist(), pairs.scores.tolist(), strict=True)
    return {(queries.texts[row], image): score for row, image, score in cells}
