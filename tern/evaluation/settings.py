"""The settings of `tern evaluate`. conf/evaluate.yaml explains each one and holds the defaults."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tern.data.settings import SourceSettings
from tern.errors import TernError, check_exists
from tern.evaluation.outcomes import NDCG_DEPTH
from tern.index.location import CollectionAddress, IndexLocation, locate_index
from tern.io.urls import is_url
from tern.models.run import find_model
from tern.rerank.base import Reranker
from tern.rerank.reranking import load_reranker
from tern.runtime.settings import Count, Flag, Hardware, Relevances, Settings

Pooling = Literal["cls", "MrSw", "MwSr", "Symm", "MrAVGw", "fused"]


def _as_list(given: object) -> object:
    if given is None:
        return []
    return given if isinstance(given, list | tuple) else [given]


Paths = Annotated[tuple[Path, ...], BeforeValidator(_as_list)]  # no path, one, or several for an ensemble


class EvaluationDataSettings(SourceSettings):
    """The `data` section: where the images and captions are, and which fields hold what."""

    path: Path | None


class EvaluateSettings(Settings):
    """Refuses wrong values and combinations before any data or model is loaded."""

    checkpoint: Paths
    embeddings: Paths
    scores: Paths = ()
    index: str | None = Field(None, repr=False)  # a folder, or a database's URL, which may hold a password
    collection: str | None = None
    dimensions: Count | None = None
    scores_rows: Literal["captions", "images"] | None = None
    pooling: Pooling | None = None
    pretrained: Flag = True
    trust_code: Flag = False
    data: EvaluationDataSettings
    out: Path
    split: Literal["train", "val", "test", "all"]
    protocol: Literal["full", "paired", "1k", "5k", "i2i", "contrast"]
    folds: Count | None
    save_scores: Flag
    relevance: Relevances
    gain: Literal["exponential", "linear"]
    rouge_variant: Literal["paper", "rouge-score"]
    rouge_l_file: Path | None
    spice_file: Path | None
    spacy_model: str | None
    judgements: Path | None
    queries: Path | None = None
    by: str | None = None
    ratings: Path | None
    depth: Count
    rerank: str | None
    graph: dict[str, Any]  # the settings of any reranker; the name stays for backward compatibility
    trainer: Hardware

    @property
    def texts_only(self) -> bool:
        """Whether only text to image is evaluated, as it is for judged queries and for an index."""
        return self.protocol != "i2i" and bool(self.judgements or self.index)

    @property
    def reranker_settings(self) -> dict[str, Any]:
        """The `graph` settings that were given. They override the values in the reranker's config."""
        return {key: value for key, value in self.graph.items() if value is not None}

    @cached_property
    def index_location(self) -> IndexLocation | None:
        """With a collection, `checkpoint` only says where its model lies."""
        if not self.index:
            return None
        location = locate_index(self.index, self.collection, self.checkpoint[0] if self.checkpoint else None)
        return replace(location, model_argument="checkpoint") if isinstance(location, CollectionAddress) else location

    @cached_property
    def reranker(self) -> Reranker | None:
        return None if self.rerank is None else load_reranker(self.rerank, self.reranker_settings)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.protocol == "contrast":
            self._check_contrast()
        self._check_model()
        self._check_data()
        self._check_queries()
        self._check_reranker()
        for name in ("rouge_l_file", "spice_file", "judgements", "queries", "ratings"):
            check_exists(name, getattr(self, name))
        if not is_url(self.index):
            check_exists("index", self.index)
        for name in ("embeddings", "scores"):
            for file in getattr(self, name):
                check_exists(name, file)
        for run in self.checkpoint:
            find_model(run)
        return self

    def _check_contrast(self) -> None:
        if not self.checkpoint or self.embeddings or self.scores or self.index:
            raise TernError(
                "`protocol=contrast` has to encode its captions, so give `checkpoint=RUN` and none of `embeddings`, "
                "`scores` and `index`."
            )
        names = ("folds", "save_scores", "judgements", "queries", "ratings", "rouge_l_file", "spice_file")
        given = {name: getattr(self, name) for name in names}
        given |= {name: getattr(self.data, name) for name in ("catalogue", "group_field", "weight_field")}
        given |= {
            "relevance": len(set(self.relevance)) == 1,  # both, which is the default, and none mean the same here
            "gain": self.gain != "exponential",
            "rouge_variant": self.rouge_variant != "paper",
            "depth": self.depth != NDCG_DEPTH,
            "spacy_model": self.spacy_model and not self.rerank,
        }
        for name, is_given in given.items():
            if is_given:
                raise TernError(f"`{name}` does not go with `protocol=contrast`, which ranks no gallery. Leave it out.")

    def _check_model(self) -> None:
        given = [source for source in (self.checkpoint, self.embeddings, self.scores, self.index) if source]
        if is_url(self.index) and len(self.checkpoint) == 1:
            given.remove(self.checkpoint)
        if self.collection and not self.index:
            raise TernError("`collection` goes with `index=URL`, a database's. Give that too, or leave it out.")
        if len(given) != 1:
            raise TernError(
                "Give either `checkpoint=RUN` or `embeddings=FILE.npz` or `scores=FILE.npy` or `index=INDEX`."
            )
        if self.dimensions and (self.scores or self.index):
            raise TernError(
                "`dimensions` cuts vectors, so it needs `checkpoint` or `embeddings`. An index has its own."
            )
        if self.pooling and (self.scores or self.index):
            raise TernError("`pooling` has no effect without `embeddings=FILE` or `checkpoint=RUN`.")
        if self.checkpoint and self.pooling not in (None, "cls"):
            raise TernError(
                "A checkpoint pools its words and regions as it was trained to. Leave out `pooling`, or give "
                "`pooling=cls` to score by its single vectors alone."
            )
        if self.scores_rows and (not self.scores or self.protocol == "i2i"):
            raise TernError("`scores_rows` has no effect without `scores=FILE.npy` of captions and images.")

    def _check_data(self) -> None:
        data = self.data
        if is_url(self.index):
            if not (data.path or self.judgements):
                raise TernError("A collection holds no captions. Give `judgements=FILE`, or captions with `path=DATA`.")
        elif self.index:
            for key, value in data:
                if value and key != "group_field":
                    raise TernError(f"An index holds its own data. Leave out `{key}`.")
        elif not data.path and data.dataset is None:
            raise TernError("Give `path=DATA`: the store or the captions to evaluate on.")
        check_exists("`path`", data.path)
        data.check_paths()

    def _check_queries(self) -> None:
        by_images = self.protocol == "i2i"
        if by_images and not (self.relevance or self.judgements or self.ratings):
            raise TernError("`protocol=i2i` needs a relevance, `judgements=FILE` or `ratings=FILE` to measure against.")
        if self.ratings and not by_images:
            raise TernError("`ratings` measure images against images. Add `protocol=i2i`.")
        if self.depth != NDCG_DEPTH and not (by_images or self.texts_only):
            raise TernError("`depth` is for `judgements=FILE`, `index=INDEX` and `protocol=i2i`. Leave it out.")
        if self.queries and (by_images or not self.judgements):
            raise TernError("`queries` gives the texts of the ids in `judgements=FILE`. It has no effect here.")
        if by_images and (self.by or self.index):
            key = "by" if self.by else "index"
            raise TernError(f"`{key}` is for text queries. Leave it out, or `protocol=i2i`.")
        if self.texts_only:
            source = "index" if self.index else "judgements"
            clashes = {
                f"protocol={self.protocol}": self.protocol != "full",
                "folds": self.folds,
                "rerank": self.rerank,
            }
            for setting, is_given in clashes.items():
                if is_given:
                    raise TernError(f"`{setting}` does not go with `{source}`. Leave one out.")

    def _check_reranker(self) -> None:
        if self.reranker is None:
            if self.reranker_settings:
                raise TernError("The graph settings have no effect without `rerank=graph`.")
            return
        if self.reranker.ranks_alone:
            raise TernError(f"`rerank={self.rerank}` takes the model's place, so it has nothing to rerank.")
        self.reranker.check_query(is_text=self.protocol != "i2i")
