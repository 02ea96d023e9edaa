"""Everything about an evaluation but the scores: the protocol, the gallery, the queries and what is right for them."""

from dataclasses import dataclass
from typing import Any

from tern.data.collection import Collection
from tern.data.image_set import ImageSet
from tern.data.photos import photo_path
from tern.evaluation import coco
from tern.evaluation.breakdown import Breakdown
from tern.evaluation.metrics_format import RESULTS
from tern.evaluation.origin import identity_of
from tern.evaluation.protocols import EvaluationProtocol
from tern.evaluation.queries import Queries
from tern.evaluation.relevance import Relevance
from tern.evaluation.selection import Selection
from tern.io.photos import Photo
from tern.version import __version__


@dataclass(frozen=True)
class EvaluationTask:
    """The model, its zero-shot baseline and its reranked results are all measured on one task."""

    protocol: EvaluationProtocol
    selection: Selection
    queries: Queries
    relevances: dict[str, Relevance]  # for nDCG, by name
    origin: dict[str, Any]  # the models, data and versions, for metrics.json
    breakdown: Breakdown | None = None
    images: ImageSet | None = None  # what the model read, unless it is a file or an index

    @property
    def collection(self) -> Collection:
        return self.selection.collection

    @property
    def published_protocol(self) -> str | None:
        """`1k` or `5k` if the images and folds are exactly those of the papers' figures, and else None."""
        if not (self.protocol.is_coco and coco.is_coco_test(self.collection)):
            return None
        if self.protocol.name == "1k" and not coco.is_in_published_order(self.collection):
            return None
        return self.protocol.name

    def photo(self, image: int) -> Photo:
        """The photo of the collection's image at this index."""
        wanted = self.collection.images[image]
        if self.images is None:
            return photo_path(self.collection, wanted)
        return self.images.photo(int(self.images.rows([wanted])[0]))

    def header(self) -> dict[str, Any]:
        """The fields with which metrics.json begins."""
        protocol = self.protocol
        collection = self.collection
        counts = {"images": len(collection), "captions": len(collection.captions), "folds": protocol.fold_count}
        counts |= self.selection.counts
        if protocol.name != "i2i":
            counts |= self.queries.counts
        return {
            "format": "tern-metrics",
            "version": RESULTS.version,
            "tern": __version__,
            "protocol": protocol.name,
            "split": self.selection.split,
            "group_field": collection.group_field,
            "counts": counts,
            "model": identity_of(self.origin),
            "relevance": {name: relevance.variant for name, relevance in self.relevances.items() if name != "judged"},
            "ndcg": {"depth": protocol.depth, "gain": protocol.gain},
        }
