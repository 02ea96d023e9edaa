"""The first stage of a search: one vector an image, in FAISS."""

from pathlib import Path

import faiss
import numpy as np
import torch.nn.functional as F

from tern.models.scoring import Encoding


def shortlist_vectors(encoding: Encoding) -> np.ndarray:
    """[items, width]. TERAN never trains its position-0 vector, so its words or regions are averaged instead."""
    vectors = encoding.vectors if encoding.tokens is None else F.normalize(encoding.tokens.sum(), dim=1)
    return vectors.cpu().numpy()


class Shortlist:
    """Exact inner-product search. Files go through Python, since FAISS's own calls fail on some paths."""

    def __init__(self, index: faiss.Index) -> None:
        self._index = index

    @staticmethod
    def empty(width: int) -> "Shortlist":
        return Shortlist(faiss.IndexFlatIP(width))

    @staticmethod
    def read(file: Path) -> "Shortlist":
        return Shortlist(faiss.deserialize_index(np.fromfile(file, dtype=np.uint8)))

    def write(self, file: Path) -> None:
        file.write_bytes(faiss.serialize_index(self._index).data)

    def __len__(self) -> int:
        return int(self._index.ntotal)

    def add(self, vectors: np.ndarray) -> None:
        self._index.add(vectors)

    def nearest(self, query: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows of up to `count` vectors nearest to `query`, [width], and their cosines; best first."""
        (cosines,), (rows,) = self._index.search(query[None], min(count, len(self)))
        return rows[rows >= 0], cosines[rows >= 0]  # FAISS pads with -1
