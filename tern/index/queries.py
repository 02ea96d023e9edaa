"""What a search takes and gives: its query, its options and its hits. `Index.search_batch` explains each option."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
from PIL import Image

from tern.errors import TernError, check_at_least
from tern.index.conditions import IdCondition
from tern.index.filters import Where
from tern.models.alignment import WordMatch
from tern.rerank.base import Reranker
from tern.rerank.reranking import load_reranker

Match = Literal["photos", "words", "both"]


@dataclass(frozen=True, kw_only=True, eq=False)
class Query:
    """What to look for: any mix of a text, a photo, an indexed image and a vector."""

    text: str | None = None
    photo: Image.Image | None = None
    like: str | None = None  # an indexed image's id. That image is left out of the results
    vector: np.ndarray | None = None  # [width]
    without: tuple[str, ...] = ()  # texts to steer away from

    def __post_init__(self) -> None:
        if self.text is None and self.photo is None and self.like is None and self.vector is None:
            raise TernError("The query is empty. Give a text, a photo or a vector.")
        for text in self.texts:
            if not isinstance(text, str):
                raise TernError(f"A text must be a str; got {text!r:.80}.")
            if not text.strip():
                raise TernError("A text is empty. Give at least one word.")
            if text != text.encode(errors="replace").decode():
                raise TernError(f"The text {text!a:.80} holds half a character. Give it in UTF-8.")
        if not isinstance(self.like, str | None):
            raise TernError(f"An id is a str; got {self.like!r:.80}.")

    @property
    def texts(self) -> list[str]:
        """All texts of the query that must be encoded."""
        return list(self.without) if self.text is None else [self.text, *self.without]

    @property
    def is_one_text(self) -> bool:
        """Whether the query is a text, and nothing else."""
        return self.photo is None and self.like is None and self.vector is None and not self.without

    @property
    def is_one_image(self) -> bool:
        """Whether the query is one photo or one indexed image, and nothing else."""
        images = [image for image in (self.photo, self.like) if image is not None]
        return len(images) == 1 and not self.texts and self.vector is None


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    """The parameters of a search, apart from its query."""

    k: int = 10
    offset: int = 0
    min_score: float | None = None
    where: Where = ()
    among: IdCondition | None = None  # a further filter, by id
    group_by: str | None = None
    match: Match = "both"  # what a query's text is compared with. "both" goes by photos where there are no words
    text_fields: Sequence[str] | None = None  # search only those of the index's text fields that are among these
    captions: bool = False  # search the captions instead of the images
    words: bool = False  # give each hit the region that each word of the query matched
    rerank: str | None = None  # the name of a reranker's config
    rerank_settings: Mapping[str, Any] | None = None  # overrides of that config's values

    def __post_init__(self) -> None:
        check_at_least("k", self.k, 1)
        check_at_least("offset", self.offset, 0)
        if self.min_score is not None and not _is_number(self.min_score):
            raise TernError(f"`min_score` must be a number; got {self.min_score!r:.80}.")
        if self.match not in get_args(Match):
            raise TernError(f"`match` must be photos, words or both; got {self.match!r:.80}.")
        if not isinstance(self.rerank_settings, Mapping | None):
            raise TernError(f"A reranker takes a dict of settings; got {self.rerank_settings!r:.80}.")
        if self.rerank_settings and self.rerank is None:
            raise TernError("A reranker's settings have no effect without reranking. Give `rerank` too.")
        if self.reranker is not None and self.captions:
            raise TernError("A reranker reorders images, not captions. Leave out one of the two.")

    @cached_property
    def reranker(self) -> Reranker | None:
        return None if self.rerank is None else load_reranker(self.rerank, self.rerank_settings)

    @property
    def uses_model(self) -> bool:
        """False where keywords, or a reranker, rank all images in the model's place."""
        if self.match == "words":
            return self.words
        return self.reranker is None or not self.reranker.ranks_alone

    def check_suits(self, query: Query) -> None:
        if self.captions and query.texts:
            raise TernError("Captions are searched by a photo, not by a text.")
        if self.match == "words" and not query.is_one_text:
            raise TernError("`match=words` searches by one text alone. Leave out the rest of the query, or `match`.")
        if self.reranker is None:
            return
        if query.text is None and query.photo is None and query.like is None:
            raise TernError("A reranker needs a text or a photo, and a vector is neither. Leave out the reranking.")
        self.reranker.check_query(is_text=query.text is not None)
        if self.reranker.ranks_alone and not query.is_one_image:
            raise TernError(f"{self.rerank} ranks by a photo alone. Leave out the rest of the query.")


@dataclass(frozen=True)
class Hit:
    """One result of a search: an image or a caption."""

    id: str
    score: float
    path: Path | None  # the photo, or a caption's photo; None where the index does not know it
    caption: str | None = None  # the text, where captions were searched
    graph: dict[str, Any] | None = None  # the same as `reasons`, where the reranker is "graph" or "graph-only"
    fields: dict[str, Any] = field(default_factory=dict, hash=False)  # of the image, or of a caption's image
    image: str | None = None  # the id of a caption's image
    words: list[WordMatch] | None = None  # the region that each word matched, where that was asked for
    reasons: dict[str, Any] | None = None  # why a reranker scored it as it did
    matched: Match | None = (
        None  # whether its photo matched the text, its words, or both; None if no words were searched
    )
    # After reranking by phrases, as in `reasons`: each `phrase`, with the `box` that it matched and their `cosine`.
    phrases: list[dict[str, Any]] = field(default_factory=list, hash=False)

    def with_reasons(self, reasons: dict[str, Any], reranker: str | None) -> "Hit":
        graph = reasons if reranker in ("graph", "graph-only") else None
        phrases = reasons.get("phrases", []) if reranker in ("graph", "phrases") else []
        return replace(self, reasons=reasons, graph=graph, phrases=phrases)

    def reasons_as_json(self) -> dict[str, Any]:
        """In JSON, the graph rerankers' reasons go under "graph", and any other reranker's under "reasons"."""
        return {"graph": self.graph} if self.graph else {"reasons": self.reasons}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | np.number) and not math.isnan(value)
