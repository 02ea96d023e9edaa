"""The settings of `tern evaluate`. conf/evaluate.yaml explains each one and holds the defaults."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, model_validator

from tern.errors import TernError, check_exists
from tern.models.run import find_model
from tern.rerank.settings import GraphSettings
from tern.runtime.settings import Count, Flag, Hardware, Relevances, Settings

NDCG_DEPTH = 25

Pooling = Literal["cls", "MrSw", "MwSr", "Symm", "MrAVGw", "fused"]


def _listed(given: object) -> object:
    return given if isinstance(given, list | tuple) else [given] * (given is not None)


Paths = Annotated[tuple[Path, ...], BeforeValidator(_listed)]  # none, one, or an ensemble


class DataSettings(Settings):
    path: Path | None
    images: Path | None
    image_field: str | None = None
    caption_field: str | None = None
    split_field: str | None = None
    group_field: str | None = None
    weight_field: str | None = None
    catalogue: Path | None = None
    id_field: str | None = None


class EvaluateSettings(Settings):
    checkpoint: Paths
    embeddings: Paths
    scores: Paths = ()
    index: Path | None = None
    dimensions: Count | None = None
    scores_rows: Literal["captions", "images"] | None = None
    pooling: Pooling | None = None
    pretrained: Flag = True
    trust_code: Flag = False
    data: DataSettings
    out: Path
    split: Literal["train", "val", "test", "all"]
    protocol: Literal["full", "paired", "1k", "5k", "i2i"]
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
    rerank: Literal["graph"] | None
    graph: GraphSettings
    trainer: Hardware

    @property
    def texts_only(self) -> bool:
        """Whether only texts are queries: judged ones, or those put to an index."""
        return self.protocol != "i2i" and bool(self.judgements or self.index)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if sum(map(bool, (self.checkpoint, self.embeddings, self.scores, self.index))) != 1:
            raise TernError("Give either checkpoint=RUN or embeddings=FILE.npz or scores=FILE.npy or index=INDEX.")
        self._check_data()
        self._check_queries()
        if self.dimensions and (self.scores or self.index):
            raise TernError("dimensions cuts vectors, so it needs checkpoint= or embeddings=. An index has its own.")
        if self.pooling and not self.embeddings:
            raise TernError("pooling scores a file's words and regions, so it has no effect without embeddings=FILE.")
        if self.scores_rows and (not self.scores or self.protocol == "i2i"):
            raise TernError("scores_rows has no effect without scores=FILE.npy of captions and images.")
        if self.protocol == "i2i" and not (self.relevance or self.judgements or self.ratings):
            raise TernError("protocol=i2i needs a relevance, judgements=FILE or ratings=FILE to measure against.")
        if self.rerank is None and self.graph != GraphSettings():
            raise TernError("The graph settings have no effect without rerank=graph.")
        if self.protocol != "i2i":
            self.graph.check_for_texts()
        for name in ("rouge_l_file", "spice_file", "judgements", "queries", "ratings", "index"):
            check_exists(name, getattr(self, name))
        for name in ("embeddings", "scores"):
            for file in getattr(self, name):
                check_exists(name, file)
        for run in self.checkpoint:
            find_model(run)
        return self

    def _check_data(self) -> None:
        data = self.data
        if self.index and (given := [key for key, value in data if value and key != "group_field"]):
            raise TernError(f"An index holds its own data. Leave out data.{given[0]}.")
        if not (self.index or data.path):
            raise TernError("Give data.path=... . See --help.")
        if data.id_field and not data.catalogue:
            raise TernError("data.id_field names a field of data.catalogue. Give that too, or leave it out.")
        for name in ("path", "images", "catalogue"):
            check_exists(f"data.{name}", getattr(data, name))

    def _check_queries(self) -> None:
        by_images = self.protocol == "i2i"
        if self.ratings and not by_images:
            raise TernError("ratings measure images against images. Add protocol=i2i.")
        if self.depth != NDCG_DEPTH and not (by_images or self.texts_only):
            raise TernError("depth is for judgements=FILE, index=INDEX and protocol=i2i. Leave it out.")
        if self.queries and (by_images or not self.judgements):
            raise TernError("queries gives the texts of the ids in judgements=FILE. It has no effect here.")
        if by_images and (self.by or self.index):
            raise TernError(f"{'by' if self.by else 'index'} is for text queries. Leave it out, or protocol=i2i.")
        if self.texts_only:
            others = {f"protocol={self.protocol}": self.protocol != "full", "folds": self.folds, "rerank": self.rerank}
            if given := [name for name, is_given in others.items() if is_given]:
                raise TernError(
                    f"{given[0]} does not go with {'index' if self.index else 'judgements'}. Leave one out."
                )
