"""What an evaluation is given: its data, its queries and what is right for them, with digests of all that."""

import hashlib
import json
import logging

from tern.data.collection import Collection
from tern.data.image_set import ImageSet
from tern.data.store import Store
from tern.errors import TernError
from tern.evaluation.breakdown import Breakdown
from tern.evaluation.contrast.items import EvaluatedItems
from tern.evaluation.evaluated_data import EvaluatedData
from tern.evaluation.judgements import read_judged_queries, read_pairs
from tern.evaluation.models.base import file_origin
from tern.evaluation.protocols import EvaluationProtocol
from tern.evaluation.queries import Queries
from tern.evaluation.relevance import Relevance, RelevanceOptions, relevance
from tern.evaluation.results import check_results_folder
from tern.evaluation.settings import EvaluateSettings
from tern.language.spacy_model import ParserUnavailable

log = logging.getLogger(__name__)

_IMAGE_GRADE_RANGE = (0, 3)  # the lowest and highest grade in the judgements for image queries
_MAX_EXPONENTIAL_GRADE = 20  # above it, the gain 2^grade of a few images outweighs all others


class EvaluationInputs:
    """The constructor reads and checks them all, so that a bad file is refused before the slow scoring begins."""

    def __init__(self, settings: EvaluateSettings) -> None:
        self.settings = settings
        self.protocol = EvaluationProtocol(
            name=settings.protocol,
            folds=settings.folds,
            gain=settings.gain,
            depth=settings.depth,
            texts_only=settings.texts_only,
        )
        check_results_folder(settings.out, settings.scores)
        self.data = EvaluatedData(settings)
        self.selection = self.protocol.select(self.data.select(settings.split, is_fixed=self.protocol.is_coco))
        self.collection = self.selection.collection
        self.image_judgements = None
        if settings.judgements and settings.protocol == "i2i":
            self.image_judgements = read_pairs(settings.judgements, self.collection, _IMAGE_GRADE_RANGE)
        self.ratings = read_pairs(settings.ratings, self.collection) if settings.ratings else None
        self.items = None
        self.breakdown = None
        if settings.protocol == "contrast":
            assert self.data.images is not None
            self.items = EvaluatedItems.of(self.data.contrast_items, self.selection, self.data.images)
            self.queries = self.items.queries(len(self.collection))
        else:
            self.queries = _read_queries(settings, self.collection)
            self.breakdown = Breakdown.of(settings.by, self.collection, self.queries) if settings.by else None

    def origin(self) -> dict[str, str]:
        """The data's path and digests, by which `tern compare` tells whether two evaluations are of the same data."""
        settings = self.settings
        origin = {
            "path": str(settings.data.path or settings.index_location or "a data set"),
            "captions": self.items.digest if self.items else self.collection.captions_digest,
        }
        if settings.judgements:
            origin["judgements"] = file_origin(settings.judgements)["sha256"]
        if settings.ratings:
            origin["ratings"] = file_origin(settings.ratings)["sha256"]
        if self.queries.are_judged:
            origin |= _judged_digests(self.queries, self.collection)
        return origin

    def relevances(self) -> dict[str, Relevance]:
        """The relevances for nDCG, by name. For judged queries, their grades are the only relevance.

        A relevance whose parser is not installed is left out, with a warning.
        """
        settings = self.settings
        if self.items:
            return {}
        if self.queries.are_judged:
            relation = self.queries.relation
            return {"judged": Relevance.from_rows("judgements", relation.shape[0], relation.weights)}
        options = RelevanceOptions(
            rouge_variant=settings.rouge_variant,
            rouge_l_file=settings.rouge_l_file,
            spice_file=settings.spice_file,
            # With `spice_file`, SPICE needs no parser, so `spacy_model` can only be meant for the reranker.
            spacy_model=None if settings.spice_file and settings.rerank else settings.spacy_model,
        )
        relevances: dict[str, Relevance] = {}
        for name in settings.relevance:
            try:
                relevances[name] = relevance(name, self.collection, options)
            except ParserUnavailable as error:
                log.warning("Leaving out %s. %s", name, error)
        return relevances


def images_origin(images: ImageSet, collection: Collection) -> dict[str, str]:
    """A digest of what the model reads of the collection's images: a store's features, or else the photos."""
    rows = images.rows(collection.images)
    if isinstance(images, Store):
        return {"extractor": str(images.spec.extractor), "features": images.rows_digest(rows)}
    return {"photos": hashlib.sha256(images.photo_digests(rows).tobytes()).hexdigest()}


def _read_queries(settings: EvaluateSettings, collection: Collection) -> Queries:
    """The judged texts if there are any, and else the collection's captions."""
    if settings.protocol == "i2i":
        return Queries.of(collection, paired=True)
    if settings.judgements:
        queries = read_judged_queries(settings.judgements, settings.queries, collection)
        highest = queries.relation.pair_weights.max()
        if settings.gain == "exponential" and highest > _MAX_EXPONENTIAL_GRADE:
            raise TernError(
                f"{settings.judgements} has a grade of {highest:g}, and the gain 2^grade of a few images would "
                "outweigh all others. For counts such as clicks, give `gain=linear`."
            )
        return queries
    if not collection.captions:
        raise TernError(
            "The data has no captions. Give `judgements=FILE` for text queries; or `protocol=i2i`, with "
            "`judgements=FILE` or `ratings=FILE`."
        )
    return Queries.of(collection, paired=settings.protocol != "full")


def _judged_digests(queries: Queries, collection: Collection) -> dict[str, str]:
    """Digests of all that the metrics of judged queries depend on: the image ids, the query texts and the grades.

    They ignore the gallery's captions and order, and the format of the judgements' file. So under the key `captions`,
    a digest of the image ids replaces the usual one.
    """
    relation = queries.relation
    ids = collection.image_ids
    pairs = zip(relation.pair_rows.tolist(), relation.pair_images, relation.pair_weights.tolist(), strict=True)
    grades = sorted((row, ids[image], grade) for row, image, grade in pairs)
    contents = {"captions": sorted(ids), "judgements": [queries.texts, grades]}
    return {name: hashlib.sha256(json.dumps(content).encode()).hexdigest() for name, content in contents.items()}
