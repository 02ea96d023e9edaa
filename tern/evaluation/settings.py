"""The settings of `tern evaluate`. conf/evaluate.yaml explains each one and holds the defaults."""

from pathlib import Path
from typing import Literal, Self

from pydantic import model_validator

from tern.errors import TernError, check_exists
from tern.models.run import find_model
from tern.rerank.settings import GraphSettings
from tern.runtime.settings import Count, Flag, Hardware, Relevances, Settings

NDCG_DEPTH = 25


class DataSettings(Settings):
    path: Path
    images: Path | None
    image_field: str | None = None
    caption_field: str | None = None
    split_field: str | None = None


class EvaluateSettings(Settings):
    checkpoint: Path | None
    embeddings: Path | None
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
        if (self.checkpoint is None) == (self.embeddings is None):
            raise TernError("Give either checkpoint=RUN or embeddings=FILE.npz.")
        if self.protocol != "i2i" and (self.judgements or self.ratings or self.depth != NDCG_DEPTH):
            raise TernError("judgements, ratings and depth measure images against images. Add protocol=i2i.")
        if self.protocol == "i2i" and not (self.relevance or self.judgements or self.ratings):
            raise TernError("protocol=i2i needs a relevance, judgements=FILE or ratings=FILE to measure against.")
        if self.rerank is None and self.graph != GraphSettings():
            raise TernError("The graph settings have no effect without rerank=graph.")
        if self.protocol != "i2i":
            self.graph.check_for_texts()
        for name in ("embeddings", "rouge_l_file", "spice_file", "judgements", "ratings"):
            check_exists(name, getattr(self, name))
        check_exists("data.path", self.data.path)
        check_exists("data.images", self.data.images)
        if self.checkpoint:
            find_model(self.checkpoint)
        return self
