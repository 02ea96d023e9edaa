"""A whole evaluation: which images and captions count, and everything that is reported about them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from tern import __version__
from tern.data.collection import Collection
from tern.data.scores import Scores
from tern.errors import TernError
from tern.evaluation import coco
from tern.evaluation.breakdown import Breakdown
from tern.evaluation.metrics import bootstrap, intervals, mean_metrics, paired_intervals, rank_folds
from tern.evaluation.models import Model
from tern.evaluation.origin import identity_of
from tern.evaluation.outcomes import NDCG_DEPTH, Fold, Rules
from tern.evaluation.queries import Queries
from tern.evaluation.relevance import ParserUnavailable, Relevance, RelevanceOptions, relevance
from tern.evaluation.selection import Selection

log = logging.getLogger(__name__)

_COCO_IMAGES, _COCO_CAPTIONS_EACH, _COCO_FOLDS = 5000, 5, 5
METRICS_VERSION = 2


@dataclass(frozen=True, kw_only=True)
class Protocol:
    name: str = "full"
    folds: int | None = None  # for `full` and `paired`; the others fix their own
    gain: str = "exponential"
    depth: int = NDCG_DEPTH
    texts_only: bool = False  # for judged queries and for an index

    def __post_init__(self) -> None:
        if self.folds is not None and self.name not in ("full", "paired"):
            raise TernError(f"protocol={self.name} fixes the number of folds. Use folds with protocol=full or paired.")

    @property
    def fold_count(self) -> int:
        return {"1k": _COCO_FOLDS, "5k": 1}.get(self.name, 1 if self.folds is None else self.folds)

    @property
    def rules(self) -> Rules:
        return Rules(
            folds=self.fold_count,
            gain=self.gain,
            depth=self.depth,
            averages_ties=self.name == "paired",
            has_precision=self.name == "full",
            texts_only=self.texts_only,
        )

    def select(self, selection: Selection) -> Selection:
        """The images and captions that this protocol evaluates."""
        split, left_out = selection.collection, selection.counts.get("training_photos_left_out")
        cause = f" without the {left_out:,} that the run trained on" if left_out else ""
        if self.name == "i2i" and len(split) < 2:
            raise TernError(f"protocol=i2i needs at least two images{cause}.")
        if self.name not in ("1k", "5k"):
            if len(split) % self.fold_count:
                raise TernError(f"{len(split):,} images{cause} do not make {self.fold_count} equal folds.")
            return selection
        if len(split) != _COCO_IMAGES:
            raise TernError(
                f"protocol={self.name} needs {_COCO_IMAGES:,} images, but the {selection.split} split has "
                f"{len(split):,}. Use protocol=paired, with folds=N for a mean over folds."
            )
        return replace(selection, collection=split.first_captions(_COCO_CAPTIONS_EACH))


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
class Ranked:
    """How one set of scores ranks from text to image, and from image to text."""

    folds: list[Fold]
    extended: dict[str, float]  # ECCV Caption's and CxC's metrics
    facts: dict[str, Any] = field(default_factory=dict)  # how the scores were made, if not by the model alone

    @cached_property
    def samples(self) -> dict[str, np.ndarray]:
        return bootstrap(self.folds)

    def figures(self, prefix: str = "") -> dict[str, Any]:
        both: dict[str, dict[str, Any]] = {"metrics": mean_metrics(self.folds) | self.extended}
        both["intervals"] = intervals(self.samples)
        return self.facts | {name: {k: own[k] for k in own if k.startswith(prefix)} for name, own in both.items()}


@dataclass(frozen=True)
class Setup:
    """What is evaluated, on what."""

    protocol: Protocol
    selection: Selection
    queries: Queries
    relevances: dict[str, Relevance]
    origin: dict[str, Any]
    breakdown: Breakdown | None = None

    @property
    def collection(self) -> Collection:
        return self.selection.collection

    def rank(self, scores: Scores) -> Ranked:
        relation, rules = self.queries.relation, self.protocol.rules
        if rules.texts_only:
            return Ranked(rank_folds(scores, relation, self.relevances, rules), {})
        extended = coco.ExtendedMetrics(self.collection)
        return Ranked(rank_folds(scores, relation, self.relevances, rules, extended.add), extended.result())

    def header(self) -> dict[str, Any]:
        """How `metrics.json` begins."""
        protocol, collection = self.protocol, self.collection
        counts = {"images": len(collection), "captions": len(collection.captions), "folds": protocol.fold_count}
        return {
            "format": "tern-metrics",
            "version": METRICS_VERSION,
            "tern": __version__,
            "protocol": protocol.name,
            "split": self.selection.split,
            "group_field": collection.group_field,
            "counts": counts | self.selection.counts | ({} if protocol.name == "i2i" else self.queries.counts),
            "model": identity_of(self.origin),
            "relevance": {name: found.variant for name, found in self.relevances.items() if name != "judged"},
            "ndcg": {"depth": protocol.depth, "gain": protocol.gain},
        }

    @property
    def published_protocol(self) -> str | None:
        """`1k` or `5k` if the papers' figures are for these very images and folds."""
        if self.protocol.name not in ("1k", "5k") or not coco.is_coco_test(self.collection):
            return None
        return self.protocol.name if self.protocol.name == "5k" or coco.is_in_published_order(self.collection) else None


@dataclass(frozen=True)
class Evaluation:
    """Text to image, and unless only texts are queries, image to text."""

    setup: Setup
    own: Ranked
    pretrained: Ranked | None = None  # the model that the run started as
    reranked: Ranked | None = None  # of which only text to image counts
    model: Model | None = None  # unless it is an ensemble

    @property
    def folds(self) -> list[Fold]:
        return self.own.folds

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The contents of `metrics.json`."""
        summary = self.setup.header() | self.own.figures()
        if len(self.folds) > 1:
            each = [mean_metrics([fold]) for fold in self.folds]
            summary["folds"] = each
            summary["fold_std"] = {key: float(np.std([fold[key] for fold in each], ddof=1)) for key in each[0]}
        if start := self.pretrained:
            summary["pretrained"] = start.figures() | {"gains": paired_intervals(self.own.samples, start.samples)}
        if self.reranked:
            summary["reranked"] = self.reranked.figures("t2i/")
        if self.setup.breakdown:
            summary["by"] = self.setup.breakdown.summary(self.folds)
        return summary | {"published": self.setup.published_protocol, "origin": self.setup.origin}
