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
    path: Path
    images: Path | None
    image_field: str | None = None
    caption_field: str | None = None
    split_field: str | None = None


class EvaluateSettings(Settings):
    checkpoint: Paths
    embeddings: Paths
    scores: Paths = ()
    scores_rows: Literal["captions", "images"] | None = None
    pooling: Pooling | None = None
    pretrained: Flag = True
    trust_code: Flag = False
    data: DataSettings
    out: Path
    split: Literal["train", "val", "test", "all"]
    protocol: Literal["full", "1k", "5k", "i2i"]
    folds: Count | None
    save_scores: Flag
    relevance: Relevances
    gain: Literal["exponential", "linear"]
    rouge_variant: Literal["paper", "rouge-score"]
    rouge_l_file: Path | None
    spice_file: Path | None
    spacy_model: str | None
    judgements: Path | None
    ratings: Path | None
    depth: Count
    rerank: Literal["graph"] | None
    graph: GraphSettings
    trainer: Hardware

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if sum(map(bool, (self.checkpoint, self.embeddings, self.scores))) != 1:
            raise TernError("Give either checkpoint=RUN or embeddings=FILE.npz or scores=FILE.npy.")
        if self.pooling and not self.embeddings:
            raise TernError("pooling scores a file's words and regions, so it has no effect without embeddings=FILE.")
        if self.scores_rows and (not self.scores or self.protocol == "i2i"):
            raise TernError("scores_rows has no effect without scores=FILE.npy of captions and images.")
        if self.protocol != "i2i" and (self.judgements or self.ratings or self.depth != NDCG_DEPTH):
            raise TernError("judgements, ratings and depth measure images against images. Add protocol=i2i.")
        if self.protocol == "i2i" and not (self.relevance or self.judgements or self.ratings):
            raise TernError("protocol=i2i needs a relevance, judgements=FILE or ratings=FILE to measure against.")
        if self.rerank is None and self.graph != GraphSettings():
            raise TernError("The graph settings have no effect without rerank=graph.")
        if self.protocol != "i2i":
            self.graph.check_for_texts()
        for name in ("rouge_l_file", "spice_file", "judgements", "ratings"):
            check_exists(name, getattr(self, name))
        check_exists("data.path", self.data.path)
        check_exists("data.images", self.data.images)
        for name in ("embeddings", "scores"):
            for file in getattr(self, name):
                check_exists(name, file)
        for run in self.checkpoint:
            find_model(run)
        return self
