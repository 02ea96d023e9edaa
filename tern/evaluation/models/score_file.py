"""`scores=FILE.npy`: a matrix that other code has computed."""

from pathlib import Path

import numpy as np

from tern.data.collection import Collection
from tern.data.scores import Matrix, Scores
from tern.errors import TernError
from tern.evaluation.models import Model, file_origin
from tern.io.npy import map_matrix


class ScoreFile(Model):
    """`split` is what the file was made for, of which a protocol may take fewer captions. `rows` is `scores_rows`."""

    def __init__(self, file: Path, split: Collection, rows: str | None) -> None:
        try:
            self.matrix = map_matrix(file)
        except ValueError as error:
            raise TernError(f"Cannot read scores from {file}: {error}. Save the matrix with numpy.save.") from None
        self.file, self.split, self.rows, self.origin = file, split, rows, file_origin(file)

    def text_scores(self, collection: Collection) -> Scores:
        images, counts = len(collection), {len(collection.captions), len(self.split.captions)}
        views = {"captions": self.matrix, "images": self.matrix.T}
        fitting = [rows for rows, view in views.items() if view.shape[1] == images and len(view) in counts]
        if not fitting:
            raise self._misfit(f"{len(collection.captions):,} captions x {images:,} images, or the other way round")
        if len(fitting) > 1 and not self.rows:
            raise TernError(
                f"{self.file} is square, so its shape does not tell captions from images. "
                "Give scores_rows=captions or scores_rows=images."
            )
        if self.rows not in (None, *fitting):
            raise TernError(f"By its shape, the rows of {self.file} are {fitting[0]}. Leave out scores_rows.")
        if len(view := views[self.rows or fitting[0]]) == len(collection.captions):
            return Matrix(view)
        return Matrix(view, np.flatnonzero(np.isin(self.split.caption_ids, collection.caption_ids)))

    def image_scores(self, collection: Collection) -> np.ndarray:
        if self.matrix.shape != (len(collection),) * 2:
            raise self._misfit(f"{len(collection):,} query images x {len(collection):,} images")
        return Matrix(self.matrix).held().values

    def _misfit(self, wanted: str) -> TernError:
        found = " x ".join(f"{length:,}" for length in self.matrix.shape)
        return TernError(f"{self.file} is {found}, but the split needs {wanted}. Check the file and the split.")
