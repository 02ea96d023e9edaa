"""A whole evaluation: which images and captions count, and everything that is reported about them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tern import __version__
from tern.data.collection import Collection
from tern.errors import TernError
from tern.evaluation import coco
from tern.evaluation.metrics import check_folds, checked_folds, intervals, mean_metrics
from tern.evaluation.outcomes import NDCG_DEPTH, Fold
from tern.evaluation.relevance import ParserUnavailable, Relevance, RelevanceOptions, relevance

log = logging.getLogger(__name__)

_COCO_IMAGES, _COCO_CAPTIONS_EACH, _COCO_FOLDS = 5000, 5, 5


@dataclass(frozen=True, kw_only=True)
class Protocol:
    name: str = "full"
    split: str = "test"
    folds: int | None = None  # for `full`; the others fix their own
    gain: str = "exponential"

    def __post_init__(self) -> None:
        if self.folds is not None and self.name != "full":
            raise TernError(f"protocol={self.name} fixes the number of folds. Use folds with protocol=full.")

    @property
    def fold_count(self) -> int:
        return {"1k": _COCO_FOLDS, "5k": 1}.get(self.name, 1 if self.folds is None else self.folds)

    def select(self, collection: Collection) -> Collection:
        """The images and captions that this protocol evaluates."""
        split = collection.split(self.split)
        if self.name == "i2i" and len(split) < 2:
            raise TernError("protocol=i2i needs at least two images.")
        if self.name != "i2i" and not split.captions:
            raise TernError("The data has no captions. Use protocol=i2i, with judgements=FILE or ratings=FILE.")
        if self.name in ("full", "i2i"):
            check_folds(len(split), self.fold_count)
            return split
        if len(split) != _COCO_IMAGES:
            raise TernError(
                f"protocol={self.name} needs {_COCO_IMAGES:,} images, but the {self.split} split has {len(split):,}. "
                "Use protocol=full, with folds=N for a mean over folds."
            )
        return split.first_captions(_COCO_CAPTIONS_EACH)


def available_relevances(
    names: Sequence[str], collection: Collection, options: RelevanceOptions
) -> dict[str, Relevance]:
    """The named relevances. One whose parser is not installed is reported and left out."""
    found = {}
    for name in names:
        try:
            found[name] = relevance(name, collection, options)
        except ParserUnavailable as error:
            log.warning("Leaving out %s. %s", name, error)
    return found


@dataclass(frozen=True)
class Ranking:
    """Other scores for the same queries, such as reranked ones, to report beside the model's own."""

    scores: np.ndarray  # [queries, images]
    facts: dict[str, Any]  # how it was made
    pair_scores: np.ndarray | None = None  # for listed pairs, where only each query's best were ranked again


@dataclass(frozen=True, kw_only=True)
class Scored:
    """A model's scores for the queries of a protocol."""

    protocol: Protocol
    collection: Collection
    scores: np.ndarray  # [captions or query images, images]
    relevances: dict[str, Relevance]
    model: dict[str, str]  # the identity of what made the scores
    others: dict[str, Ranking] = field(default_factory=dict)

    def header(self, depth: int) -> dict[str, Any]:
        """How `metrics.json` begins."""
        protocol, collection = self.protocol, self.collection
        return {
            "format": "tern-metrics",
            "version": 1,
            "tern": __version__,
            "protocol": protocol.name,
            "split": protocol.split,
            "counts": {"images": len(collection), "captions": len(collection.captions), "folds": protocol.fold_count},
            "model": self.model,
            "relevance": {name: found.variant for name, found in self.relevances.items()},
            "ndcg": {"depth": depth, "gain": protocol.gain},
        }


class Evaluation(Scored):
    """Text to image, and image to text. Any `others` rank images by text."""

    @cached_property
    def folds(self) -> list[Fold]:
        return self._folds(self.scores)

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The contents of `metrics.json`."""
        metrics = mean_metrics(self.folds)
        extended = coco.extended_metrics(self.scores, self.collection) if coco.is_coco_test(self.collection) else {}
        summary = self.header(NDCG_DEPTH) | {"metrics": metrics | extended, "intervals": intervals(self.folds)}
        if len(self.folds) > 1:
            each = [mean_metrics([fold]) for fold in self.folds]
            summary["folds"] = each
            summary["fold_std"] = {key: float(np.std([fold[key] for fold in each], ddof=1)) for key in metrics}
        return summary | {name: other.facts | self._text_figures(other.scores) for name, other in self.others.items()}

    @property
    def published_protocol(self) -> str | None:
        """`1k` or `5k` if the papers' figures are for these very images and folds."""
        if not coco.is_coco_test(self.collection) or self.protocol.name == "full":
            return None
        return self.protocol.name if self.protocol.name == "5k" or coco.is_in_published_order(self.collection) else None

    def _folds(self, scores: np.ndarray) -> list[Fold]:
        matrices = {name: found.matrix for name, found in self.relevances.items()}
        protocol = self.protocol
        return checked_folds(scores, self.collection.caption_images, matrices, protocol.fold_count, protocol.gain)

    def _text_figures(self, scores: np.ndarray) -> dict[str, Any]:
        folds = self._folds(scores)
        both: dict[str, dict[str, Any]] = {"metrics": mean_metrics(folds), "intervals": intervals(folds)}
        return {name: {key: own[key] for key in own if key.startswith("t2i/")} for name, own in both.items()}
