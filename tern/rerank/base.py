"""The `Reranker` protocol: a second stage of retrieval that reorders a model's best candidates, and says why.

docs/plugins.md shows how to write one.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from tern.data.reranker_data import ImageArrays

if TYPE_CHECKING:  # these import torch, which takes seconds
    import torch

    from tern.backbones.image import ImageBackbone
    from tern.backbones.photos import Photos
    from tern.data.collection import CaptionedImage, Collection
    from tern.models.encoding import Encoding

RERANK_DEPTH = 100  # how many of the model's best candidates are reranked


@dataclass(frozen=True, kw_only=True)
class RerankQuery:
    """A query by a text, or by an example image if `text` is None."""

    text: str | None = None
    image_arrays: ImageArrays | None = None  # of the example image, for a reranker that has an extractor


@dataclass(frozen=True, eq=False, kw_only=True)
class RerankContext:
    """A reranker's access to the gallery and the model. An image is identified by its row, from 0 to `size` - 1.

    Encodings are on the CPU. They hold the single vectors that an index shortlists by, and any words, regions and
    boxes. `encode_images` only looks up what an index has stored, or what an evaluation has encoded for its scores.
    One context serves all queries to an unchanged gallery, so a reranker may use it as the key of a cache.
    """

    size: int
    arrays: ImageArrays | None  # the output of the reranker's extractor for every image, if there is any
    image_ids: Callable[[np.ndarray], list[str]]  # the ids of the images in these rows
    encode_images: Callable[[np.ndarray], "Encoding"]  # the model's encodings of the images in these rows
    encode_texts: Callable[[Sequence[str]], "Encoding"]  # the model's text encoder
    spacy_model: str | None = None  # the parser to use, if the user has named one
    has_regions: bool = False  # whether `encode_images` gives `regions`, or TERAN's tokens in their place
    has_windows: bool = False  # whether those are the overlapping windows of a CLIP or SigLIP model
    model_identity: str | None = None  # changes when the encoders do, so it may be the key of a cache on disk
    score_scale: float = 1.0  # about how many cosines one of the model's scores adds up


@dataclass(frozen=True)
class Bonuses:
    """A reranker's output for one query's candidates."""

    values: np.ndarray  # [candidates]: what is added to each candidate's score at a weight of 1
    reasons: Callable[[int], dict[str, Any]]  # explains the candidate at a position, in plain JSON values


class ArrayExtractor:
    """Computes a reranker's arrays from photos, for a store or an index to keep. A subclass sets `name` and
    implements `extract`."""

    name: ClassVar[str]  # of the reranker's config
    noun: ClassVar[str] = "arrays for this reranker"  # what messages call them

    def __init__(self, device: "torch.device", collection: "Collection | None", earlier: dict[str, Any] | None) -> None:
        """Set up the extractor on `device`.

        Args:
            collection: the images that will be extracted. None for query photos, and for photos added to an index.
            earlier: the `origin` of any existing arrays. The new ones must be comparable, so use the same models.
        """
        self.device = device

    @classmethod
    def pretrained_models(cls, origin: dict[str, Any] | None) -> list[str]:
        """The models to download for arrays of this `origin`, or for new arrays."""
        return []

    @property
    def origin(self) -> dict[str, Any]:
        """The models and settings that produce the arrays, as plain JSON values. The manifest records it."""
        return {"extractor": type(self).__qualname__}

    @property
    def backbones(self) -> list["ImageBackbone"]:
        """The networks that `extract` passes to `photos.through`. Each photo is decoded and preprocessed for them."""
        return []

    def fingerprint(self, image: "CaptionedImage") -> bytes:
        """Identifies every input to this image's arrays except its photo. When it changes, they are extracted again."""
        return repr(self.origin).encode()

    def extract(self, photos: "Photos", images: Sequence["CaptionedImage"] | None) -> ImageArrays:
        """The arrays of a batch of photos. `images` are their records in the collection, if there is one."""
        raise NotImplementedError


class Reranker(ABC):
    """A candidate's new score is the model's score + `weight` * its bonus. A subclass implements `score`, which
    returns the bonuses.

    The keys of its config, conf/rerank/NAME.yaml, are its constructor's arguments. A reranker is constructed for each
    request, so the constructor should be quick.
    """

    extractor: ClassVar[type[ArrayExtractor] | None] = None  # set if it needs more from a photo than its encoding
    needs_parser: ClassVar[bool] = False  # whether text queries need spaCy
    # Whether, for a text, it reads the images' `regions` where there are any, and can then do without its arrays.
    uses_regions: ClassVar[bool] = False
    needs_regions: ClassVar[bool] = False  # whether it also refuses a gallery without them
    tunes_text_weight: ClassVar[bool] = True  # False if an evaluation is to take the default, as a search does
    ranks_alone: ClassVar[bool] = False  # whether it ranks the whole gallery by `score_all`, without the model

    weight: float | None = None
    default_text_weight: ClassVar[float] = 1.0
    default_image_weight: ClassVar[float] = 1.0

    def __init__(self, weight: float | None = None) -> None:
        """Without a `weight`, a search takes one of the defaults above, and an evaluation tunes it on the val split."""
        self.weight = weight

    def check_query(self, *, is_text: bool) -> None:
        """Raise a `TernError` if this reranker, with its settings, cannot handle this kind of query: text or image."""

    def texts_to_encode(self, text: str) -> list[str]:
        """What it will ask `encode_texts` for, given this query. A search encodes them in one batch with the query."""
        return []

    def encode_queries(self, queries: Sequence[RerankQuery], context: RerankContext) -> Sequence[Any]:
        """Convert each query to the form that `score` takes. Batched work, such as parsing, belongs here."""
        return queries

    @abstractmethod
    def score(self, query: Any, rows: np.ndarray, model_scores: np.ndarray, context: RerankContext) -> Bonuses:
        """The bonuses of the images in `rows`. `rows` and `model_scores` are [candidates], best first."""

    def score_all(self, query: Any, context: RerankContext) -> np.ndarray:
        """[images]: every image's bonus for a query by an image, without the model's scores."""
        return self.score(query, np.arange(context.size), np.zeros(context.size), context).values

    def weight_for(self, *, is_text: bool) -> float:
        """The given weight, or else the default for this kind of query."""
        if self.weight is not None:
            return self.weight
        return self.default_text_weight if is_text else self.default_image_weight
