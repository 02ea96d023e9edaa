"""An open index."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from tern.data.collection import Collection
from tern.data.ragged import Ragged
from tern.data.store import locate_folder, read_images
from tern.devices import default_device
from tern.errors import TernError, check_at_least
from tern.index.build import INDEX, build_index
from tern.index.shortlist import Shortlist, shortlist_vectors
from tern.models.run import load_model
from tern.models.scoring import Encoding, score_all
from tern.retriever import Photo, Retriever

PathLike = str | os.PathLike[str]

_RESCORED = 1000  # the length of TERAN's shortlist


@dataclass(frozen=True)
class Hit:
    id: str
    score: float
    path: Path | None  # None where the index was not told where the photos are


class Index:
    """Images that can be searched by a sentence or by a photo. Make one with `Index.build` or `Index.open`."""

    def __init__(self, folder: Path) -> None:
        with INDEX.opening(folder) as manifest:
            photo_folder = locate_folder(manifest["photo_folder"], folder)
            self._collection = Collection(images=read_images(folder / "images.jsonl"), photo_folder=photo_folder)
            self._shortlist = Shortlist.read(folder / "shortlist.faiss")
            if not len(self._collection) == len(self._shortlist) == manifest["images"]:
                raise ValueError(f"it should hold {manifest['images']} images")
            model = load_model(folder / "model", default_device())
            self._retriever, self._pooling, self._regions = Retriever(model), model.config.pooling, None
            if model.config.aligns:
                regions = torch.from_numpy(np.load(folder / "regions.npy", mmap_mode="c"))
                self._regions = Ragged(regions, np.load(folder / "counts.npy"))

    @classmethod
    def build(cls, source: PathLike, out: PathLike, *, model: PathLike) -> "Index":
        """Index a folder of photos, a store or an exported `.npz` file with a run, into the folder `out`."""
        build_index(Path(source), Path(out), Path(model), default_device())
        return cls.open(out)

    @classmethod
    def open(cls, folder: PathLike) -> "Index":
        return cls(Path(folder))

    def __len__(self) -> int:
        return len(self._collection)

    def search(self, text: str, k: int = 10) -> list[Hit]:
        """The `k` images that best match a sentence, best first."""
        return self._nearest(self._retriever.encode_texts([text]), self._pooling, k)

    def search_by_image(self, photo: Photo, k: int = 10) -> list[Hit]:
        """The `k` images most like a photo. In TERAN, the photo's regions take the place of words."""
        return self._nearest(self._retriever.encode_images([photo]), "MrAVGw", k)

    def _nearest(self, query: Encoding, pooling: str, k: int) -> list[Hit]:
        check_at_least("k", k, 1)
        query = query.to(torch.device("cpu"))
        (vector,) = shortlist_vectors(query)
        if not np.isfinite(vector).all():
            raise TernError("The query's vector is not finite. The model's weights may be damaged.")
        rows, scores = self._shortlist.nearest(vector, k if self._regions is None else max(k, _RESCORED))
        if self._regions is not None:
            regions = self._regions[rows]
            scores = score_all(query, Encoding(regions.first(), regions), pooling)[0].numpy()
        best = np.lexsort((rows, -scores))[:k]
        images = [self._collection.images[row] for row in rows[best]]
        return [
            Hit(image.id, float(score), self._collection.photo(image))
            for image, score in zip(images, scores[best], strict=True)
        ]
