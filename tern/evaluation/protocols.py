"""Evaluation protocols: which images and captions count, how they are split into folds, and how ties are scored."""

from dataclasses import dataclass, replace

from tern.errors import TernError
from tern.evaluation.folds import MetricOptions
from tern.evaluation.outcomes import NDCG_DEPTH
from tern.evaluation.selection import Selection

_COCO_IMAGES = 5000
_COCO_CAPTIONS_PER_IMAGE = 5
_COCO_FOLDS = {"1k": 5, "5k": 1}


@dataclass(frozen=True, kw_only=True)
class EvaluationProtocol:
    """One of the protocols in docs/evaluation.md, by its `name`.

    full: every right answer counts, and ties count against the model.
    paired: as in papers, a caption has one right image, and ties count at their expected value.
    1k, 5k: COCO's 5,000 test images with five captions each, in five folds or in one.
    i2i: images are the queries and the results.
    contrast: a photo's right captions must score above its wrong ones.
    """

    name: str = "full"
    folds: int | None = None  # for `full` and `paired`; the other protocols fix the number of folds
    gain: str = "exponential"
    depth: int = NDCG_DEPTH
    texts_only: bool = False  # for judged queries and for an index

    def __post_init__(self) -> None:
        if self.folds is not None and self.name not in ("full", "paired"):
            raise TernError(
                f"`protocol={self.name}` fixes the number of folds. Use `folds` with `protocol=full` or paired."
            )

    @property
    def is_coco(self) -> bool:
        return self.name in _COCO_FOLDS

    @property
    def fold_count(self) -> int:
        if self.is_coco:
            return _COCO_FOLDS[self.name]
        return 1 if self.folds is None else self.folds

    @property
    def metric_options(self) -> MetricOptions:
        return MetricOptions(
            folds=self.fold_count,
            gain=self.gain,
            depth=self.depth,
            averages_ties=self.name == "paired",
            has_precision=self.name == "full",
            texts_only=self.texts_only,
        )

    def check_folds(self, images: int, remark: str = "") -> None:
        """Refuse a number of images that does not divide into the folds. The message adds `remark` to the number."""
        if images % self.fold_count:
            raise TernError(f"{images:,} images{remark} do not make {self.fold_count} equal folds.")

    def select(self, selection: Selection) -> Selection:
        """The images and captions of `selection` that this protocol evaluates."""
        images = len(selection.collection)
        if self.is_coco:
            if images != _COCO_IMAGES:
                raise TernError(
                    f"`protocol={self.name}` needs {_COCO_IMAGES:,} images, but the {selection.split} split has "
                    f"{images:,}. Use `protocol=paired`, with `folds=N` for a mean over folds."
                )
            return replace(selection, collection=selection.collection.first_captions(_COCO_CAPTIONS_PER_IMAGE))
        left_out = selection.counts.get("training_photos_left_out")
        remark = f" without the {left_out:,} that the run trained on" if left_out else ""
        if self.name == "i2i" and images < 2:
            raise TernError(f"`protocol=i2i` needs at least two images{remark}.")
        self.check_folds(images, remark)
        return selection
