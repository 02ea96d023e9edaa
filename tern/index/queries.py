"""What a search takes and gives. `Index.search` explains each field."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tern.errors import TernError, check_at_least, check_choice
from tern.index.filters import Condition, Where
from tern.models.alignment import WordMatch
from tern.rerank.settings import GraphSettings


@dataclass(frozen=True, kw_only=True, eq=False)
class Query:
    """Any mix of its parts."""

    text: str | None = None
    photo: Image.Image | None = None
    like: str | None = None  # an indexed image's id. That image is left out of the results
    vector: np.ndarray | None = None  # [width]
    without: tuple[str, ...] = ()  # texts to steer away from

    def __post_init__(self) -> None:
        if all(part is None for part in (self.text, self.photo, self.like, self.vector)):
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
        return [*[self.text] * (self.text is not None), *self.without]  # type: ignore[list-item]

    @property
    def is_one_image(self) -> bool:
        return not self.texts and self.vector is None and (self.photo is None) != (self.like is None)


@dataclass(frozen=True, kw_only=True)
class Request:
    """All that a search asks for besides its query."""

    k: int = 10
    offset: int = 0
    min_score: float | None = None
    where: Where = ()
    among: Condition | None = None  # a further condition, which need not be on a field
    group_by: str | None = None
    captions: bool = False
    words: bool = False
    rerank: str | None = None
    graph: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        check_at_least("k", self.k, 1)
        check_at_least("offset", self.offset, 0)
        if self.min_score is not None and not (
            isinstance(self.min_score, int | float | np.number) and not math.isnan(self.min_score)
        ):
            raise TernError(f"min_score must be a number; got {self.min_score!r:.80}.")
        if not isinstance(self.graph, Mapping | None):
            raise TernError(f"graph takes a dict of settings; got {self.graph!r:.80}.")
        if self.rerank is None:
            if self.graph:
                raise TernError("Graph settings have no effect without reranking. Ask for `graph` reranking too.")
            return
        check_choice("rerank", self.rerank, ("graph", "graph-only"))
        if self.captions:
            raise TernError("Graphs rerank images, not captions. Leave out one of the two.")
        if self.graph_settings.weight is not None and self.rerank == "graph-only":
            raise TernError("The weight blends a graph with the model's score, so graph-only has no use for it.")

    @cached_property
    def graph_settings(self) -> GraphSettings:
        return GraphSettings.of(dict(self.graph or {}), "graph")

    def check_suits(self, query: Query) -> None:
        if self.captions and query.texts:
            raise TernError("Captions are searched by a photo, not by a text.")
        if self.rerank == "graph-only" and not query.is_one_image:
            raise TernError("Graphs alone rank by a photo, not by a text. Rerank instead.")
        if self.rerank and all(part is None for part in (query.text, query.photo, query.like)):
            raise TernError("Graphs rerank by a text or a photo, and a vector is neither. Leave out the reranking.")
        if query.text is not None:
            self.graph_settings.check_for_texts()


@dataclass(frozen=True)
class Hit:
    id: str
    score: float
    path: Path | None  # the photo, or a caption's photo; None where the index does not know it
    caption: str | None = None  # the text, where captions were searched
    graph: dict[str, Any] | None = None  # its terms and matched objects, where graphs were used
    fields: dict[str, Any] = field(default_factory=dict, hash=False)  # of the image, or of a caption's image
    image: str | None = None  # the id of a caption's image
    words: list[WordMatch] | None = None  # the region that each word matched, where that was asked for
