"""Evaluates an index by its search results, which include the errors of approximate search and of stored vectors."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from tern.data.collection import SPLITS, CaptionedImage, Collection
from tern.data.digests import photo_digests
from tern.data.field_roles import with_roles
from tern.data.relation import first_occurrences
from tern.data.scores import Scores
from tern.errors import TernError
from tern.evaluation.models.base import EvaluatedModel
from tern.evaluation.queries import Queries
from tern.index.conditions import IdCondition
from tern.index.items import Item, item_digests
from tern.index.location import IndexLocation
from tern.index.queries import Query, SearchOptions
from tern.index.search import Searcher
from tern.models.saving import is_stopped, step_of
from tern.models.settings import ZERO_SHOT

_MIN_RESULTS = 100


class SearchedIndex(EvaluatedModel):
    """A local index, or a collection in a database, as both the model and the data.

    Each query asks for `depth` results, and at least 100.
    """

    def __init__(self, location: IndexLocation, depth: int, trust_code: bool) -> None:
        self.searcher = Searcher(location, trust_code=trust_code)
        self.snapshot = self.searcher.snapshot
        self.results = max(depth, _MIN_RESULTS)
        self.items = {item.id: item for item in self.snapshot.images}
        self.origin = self.snapshot.identity | {
            "path": str(location),
            "model": self.snapshot.identity["path"],
            "state": self.snapshot.manifest.state,
            "results": self.results,
        }
        self.seen = None  # the photos that its model was trained on
        run = self.snapshot.model.run
        if run and run.model["_target_"] != ZERO_SHOT:
            self.seen = run.seen_photos()
            self.origin |= {
                "step": step_of(run),
                "stopped": is_stopped(run),
                "knows_photos": bool(self.seen and self.seen.is_complete),
            }

    def collection(self, captioned: Collection | None = None) -> Collection:
        """The index's images with their captions and fields, and with the splits and groups of its source.

        A database holds no captions, so they may come from a `captioned` source.
        """
        snapshot = self.snapshot
        captions: dict[str | None, list[Item]] = defaultdict(list)
        for caption in snapshot.captions:
            captions[caption.image].append(caption)
        images = tuple(
            CaptionedImage(
                id=item.id,
                captions=tuple(str(caption.text) for caption in captions[item.id]),
                caption_ids=tuple(caption.id for caption in captions[item.id]),
                split=item.fields.get("split") if item.fields.get("split") in SPLITS else None,
                file=str(snapshot.path(item)) if item.is_copied else item.file,
                fields=item.fields,
            )
            for item in self.items.values()
        )
        collection = Collection(
            images=images if captioned is None else _with_captions(images, captioned),
            photo_folder=snapshot.photo_folder,
            kinds=snapshot.manifest.fields,
            id_field=snapshot.manifest.id_field,
        )
        return with_roles(collection, snapshot.manifest.group_field, None)

    def digests(self, collection: Collection) -> np.ndarray:
        """uint64 [images, 2]: a hash of each photo, and of its features if it came from a store."""
        items = [self.items[image.id] for image in collection.images]
        digests = item_digests(items)
        # An item without a recorded hash has the digest 0, so its photo is read and hashed now.
        digests[:, 0] |= photo_digests([None if item.sha256 else self.snapshot.path(item) for item in items])
        return digests

    def text_scores(self, collection: Collection) -> Scores:
        return _SearchScores(self.searcher, collection, collection.captions, self.results)

    def query_scores(self, collection: Collection, queries: Queries) -> Scores:
        return _SearchScores(self.searcher, collection, queries.texts, self.results)


def _with_captions(images: tuple[CaptionedImage, ...], captioned: Collection) -> tuple[CaptionedImage, ...]:
    """The images in the source's order, with its captions. They are matched by id, or else by file."""
    by_id = {image.id: image for image in images}
    by_file = {image.file: image for image in images if image.file}
    matched: dict[str, CaptionedImage] = {}
    for source_image in captioned.images:
        image = by_id.get(source_image.id) or by_file.get(source_image.file or "")
        if image is not None:
            matched[image.id] = replace(image, captions=source_image.captions, caption_ids=source_image.caption_ids)
    if not matched:
        raise TernError("No image of `path` is in the collection, by its id or its file. Give the collection's source.")
    return (*matched.values(), *(image for image in images if image.id not in matched))


class _SearchScores(Scores):
    """[texts, images of the collection]: the scores of each search's hits, and -inf for the other images."""

    def __init__(self, searcher: Searcher, collection: Collection, texts: list[str], results: int) -> None:
        self.searcher = searcher
        self.texts = texts
        self.shape = len(texts), len(collection)
        self.originals = first_occurrences(texts)
        self.columns = {image_id: column for column, image_id in enumerate(collection.image_ids)}
        among = IdCondition(frozenset(self.columns)) if len(collection) < len(searcher) else None
        self.options = SearchOptions(k=results, among=among)

    def cells(self, rows: np.ndarray, columns: np.ndarray | None = None) -> np.ndarray:
        scores = np.full((len(rows), self.shape[1]), -np.inf, np.float32)
        queries = [Query(text=self.texts[row]) for row in rows]
        for position, hits in enumerate(self.searcher.search(queries, self.options)):
            if not all(hit.id in self.columns for hit in hits):
                raise TernError("An upload added images during the evaluation. Evaluate again once it has finished.")
            scores[position, [self.columns[hit.id] for hit in hits]] = [hit.score for hit in hits]
        return scores if columns is None else scores[:, columns]
