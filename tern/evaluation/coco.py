"""COCO's test split, and the extra positives that ECCV Caption and CxC annotate in it."""

import json
import logging
from collections import defaultdict
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import numpy as np

from tern.data.collection import Collection
from tern.evaluation.outcomes import RECALL_DEPTHS
from tern.evaluation.ranking import TopByColumn, top_items

log = logging.getLogger(__name__)

_FILES = {"t2i": "caption_to_image", "i2t": "image_to_caption"}


def is_coco_test(collection: Collection) -> bool:
    """Whether these are the 5,000 images of Karpathy's COCO test split."""
    return len(collection) == 5000 and set(map(_number, collection.image_ids)) == set(_test_captions())


def is_in_published_order(collection: Collection) -> bool:
    """Whether the images are in Karpathy's order, so that the five 1K folds are the papers' folds."""
    return list(map(_number, collection.image_ids)) == list(_test_captions())


class ExtendedMetrics:
    """ECCV Caption's mAP@R, R-precision and R@1, and CxC's recalls, over all 5,000 images, from blocks of rows."""

    def __init__(self, collection: Collection) -> None:
        self.sides: dict[str, _Side] = {}
        if not is_coco_test(collection):
            return
        if (rows := _caption_rows(collection)) is None:
            log.warning("No ECCV Caption or CxC figures: the images are COCO's test split, but the captions are not.")
            return
        columns = {_number(image_id): column for column, image_id in enumerate(collection.image_ids)}
        self.is_ranked = np.isin(np.arange(len(collection.captions)), list(rows.values()))
        self.sides = {f"{way}/{name}": _Side(name, way, rows, columns) for way in _FILES for name in ("eccv", "cxc")}

    def add(self, rows: np.ndarray, scores: np.ndarray) -> None:
        """`scores` is [rows, images]."""
        for side in self.sides.values():
            side.add(rows[self.is_ranked[rows]], scores if self.is_ranked[rows].all() else scores[self.is_ranked[rows]])

    def result(self) -> dict[str, float]:
        """As percentages. Empty for other data than COCO's test split."""
        each = {f"{key}_{name}": own for key, side in self.sides.items() for name, own in side.measures().items()}
        return {key: 100 * float(values.mean()) for key, values in each.items()}


class _Side:
    """One set of positives, in one direction. `rows` and `columns` give the place of each COCO id in the matrix."""

    def __init__(self, name: str, direction: str, rows: dict[int, int], columns: dict[int, int]) -> None:
        self.name, self.by_text = name, direction == "t2i"
        queries, gallery = (rows, columns) if self.by_text else (columns, rows)
        listed = {queries[query]: answers for query, answers in _read(f"{name}_{_FILES[direction]}").items()}
        self.queries = np.array(sorted(listed))
        # R counts every listed answer, as the package does, though two of them are not in the split.
        self.counts = np.array([len(listed[query]) for query in self.queries])
        self.right = defaultdict[int, list[int]](list)  # by caption, its right columns among those that are ranked
        for place, query in enumerate(self.queries):
            for item in (gallery[answer] for answer in listed[query] if answer in gallery):
                self.right[query if self.by_text else item].append(item if self.by_text else place)
        depth = int(self.counts.max()) if name == "eccv" else max(RECALL_DEPTHS)
        self.hits, self.top = np.zeros((len(self.queries), depth), bool), TopByColumn(len(self.queries), depth)

    def add(self, rows: np.ndarray, scores: np.ndarray) -> None:
        if self.by_text:
            asked = np.isin(rows, self.queries)
            rows, scores = rows[asked], scores[asked]
        else:
            scores = scores.take(self.queries, axis=1)
        right = np.zeros(scores.shape, bool)
        for place, row in enumerate(rows):
            right[place, self.right[row]] = True
        if not self.by_text:
            self.top.add(rows, scores, right)
        elif len(rows):
            best = top_items(scores, right, self.hits.shape[1])
            self.hits[np.searchsorted(self.queries, rows)] = np.take_along_axis(right, best, axis=1)

    def measures(self) -> dict[str, np.ndarray]:
        """[queries] each."""
        hits = self.hits if self.by_text else self.top.result().worth
        if self.name == "cxc":
            return {f"r{k}": hits[:, :k].max(axis=1) for k in RECALL_DEPTHS}
        depths = np.arange(1, hits.shape[1] + 1)
        hits = hits & (depths <= self.counts[:, None])
        return {
            "map_at_r": (hits * hits.cumsum(axis=1) / depths).sum(axis=1) / self.counts,
            "rprecision": hits.sum(axis=1) / self.counts,
            "r1": hits[:, 0],
        }


def _caption_rows(collection: Collection) -> dict[int, int] | None:
    """The row of each of the split's 25,000 captions, by its COCO id.

    Sources without ids, like the SCAN layout, list an image's captions in Karpathy's order.
    """
    rows: dict[int, int] = {}
    first_row = 0
    for image in collection.images:
        wanted = _test_captions()[_number(image.id)]
        has_ids = all(map(str.isdecimal, image.caption_ids))
        own = [int(caption_id) for caption_id in image.caption_ids] if has_ids else wanted[: len(image.captions)]
        if not set(wanted) <= set(own):
            return None
        rows |= {caption: first_row + own.index(caption) for caption in wanted}
        first_row += len(image.captions)
    return rows


def _number(image_id: str) -> int:
    """391895, from that or from COCO_val2014_000000391895.jpg; -1 for an id of another kind."""
    digits = image_id.removesuffix(".jpg").rpartition("_")[2]
    return int(digits) if digits.isdecimal() else -1


@cache
def _test_captions() -> dict[int, list[int]]:
    """Each test image's five caption ids, all in Karpathy's order."""
    image_of = _read("original_caption_to_image")
    captions: dict[int, list[int]] = {}
    for caption in np.load(_data_folder() / "coco_test_ids.npy").tolist():
        captions.setdefault(image_of[caption][0], []).append(caption)
    return captions


def _read(name: str) -> dict[int, list[int]]:
    return {int(key): items for key, items in json.loads((_data_folder() / f"{name}.json").read_bytes()).items()}


def _data_folder() -> Path:
    # Found without importing the package, which warns about optional dependencies.
    return Path(str(distribution("eccv-caption").locate_file("eccv_caption/data")))
