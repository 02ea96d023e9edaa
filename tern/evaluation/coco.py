"""COCO's test split, and the extra positives that ECCV Caption and CxC annotate in it."""

import json
import logging
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import numpy as np

from tern.data.collection import Collection
from tern.evaluation.metrics import RECALL_DEPTHS
from tern.evaluation.ranking import first_right_ranks, top_items

log = logging.getLogger(__name__)

_FILES = {"t2i": "caption_to_image", "i2t": "image_to_caption"}
_QUERIES_AT_ONCE = 256


def is_coco_test(collection: Collection) -> bool:
    """Whether these are the 5,000 images of Karpathy's COCO test split."""
    return len(collection) == 5000 and set(map(_number, collection.image_ids)) == set(_test_captions())


def is_in_published_order(collection: Collection) -> bool:
    """Whether the images are in Karpathy's order, so that the five 1K folds are the papers' folds."""
    return list(map(_number, collection.image_ids)) == list(_test_captions())


def extended_metrics(scores: np.ndarray, collection: Collection) -> dict[str, float]:
    """ECCV Caption's mAP@R, R-precision and R@1, and CxC's recalls, as percentages over all 5,000 images."""
    rows = _caption_rows(collection)
    if rows is None:
        log.warning("No ECCV Caption or CxC figures: the images are COCO's test split, but the captions are not.")
        return {}
    columns = {_number(image_id): column for column, image_id in enumerate(collection.image_ids)}
    sides = {"t2i": (scores, rows, columns), "i2t": (scores.T, columns, rows)}
    metrics = {}
    for direction, (matrix, queries, gallery) in sides.items():
        for name, measure in (("eccv", _precisions), ("cxc", _recalls)):
            positives = list(_read(f"{name}_{_FILES[direction]}").items())
            places = {item: place for place, item in enumerate(gallery)}
            items = np.array(list(gallery.values()))
            parts = []
            for start in range(0, len(positives), _QUERIES_AT_ONCE):
                part = positives[start : start + _QUERIES_AT_ONCE]
                right = np.zeros((len(part), len(gallery)), dtype=bool)
                for row, (_, answers) in enumerate(part):
                    right[row, [places[item] for item in answers if item in places]] = True
                block = matrix[[queries[query] for query, _ in part]][:, items]
                # R counts every listed answer, as the package does, though two of them are not in the split.
                parts.append(measure(block, right, np.array([len(answers) for _, answers in part])))
            for key in parts[0]:
                metrics[f"{direction}/{name}_{key}"] = 100 * float(np.concatenate([p[key] for p in parts]).mean())
    return metrics


def _precisions(scores: np.ndarray, right: np.ndarray, answers: np.ndarray) -> dict[str, np.ndarray]:
    """mAP@R, R-precision and R@1, [queries] each, from [queries, items] and each query's number of positives, R."""
    depths = np.arange(1, answers.max() + 1)
    hits = np.take_along_axis(right, top_items(scores, right, len(depths)), axis=1) & (depths <= answers[:, None])
    return {
        "map_at_r": (hits * hits.cumsum(axis=1) / depths).sum(axis=1) / answers,
        "rprecision": hits.sum(axis=1) / answers,
        "r1": hits[:, 0],
    }


def _recalls(scores: np.ndarray, right: np.ndarray, _: np.ndarray) -> dict[str, np.ndarray]:
    ranks = first_right_ranks(scores, right)
    return {f"r{k}": ranks < k for k in RECALL_DEPTHS}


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
