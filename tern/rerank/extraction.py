"""Decides which rerankers' arrays a store or an index gets, and runs their extractors over photos."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tern.data.collection import CaptionedImage, Collection
from tern.data.photos import photo_stamp
from tern.data.provenance import Weights, recorded_weights
from tern.data.reranker_data import RerankerData, RerankerOrigins
from tern.errors import TernError
from tern.rerank.base import ArrayExtractor
from tern.rerank.regions import REGIONS
from tern.rerank.reranking import load_reranker

if TYPE_CHECKING:  # these import torch, which takes seconds
    import torch

    from tern.backbones.image import ImageBackbone
    from tern.backbones.photos import Photos
    from tern.models.dual_encoder import DualEncoder

# Maps a reranker's name to further keyword arguments for its extractor.
ExtractorOptions = dict[str, dict[str, Any]]


def requested_extractors(
    rerankers: Iterable[str] = (), *, graphs: bool = False, regions: bool = False, boxes: Path | None = None
) -> ExtractorOptions:
    """The extractors that the user names. `graphs` is short for the reranker `graph`, whose extractor takes `boxes`.

    `regions` is short for the reranker `phrases`. They are listed here too, although the model makes them.
    """
    requested: ExtractorOptions = {_arrays_name(name): {} for name in rerankers}
    if regions:
        requested[REGIONS] = {}
    if boxes is not None:
        requested["graph"] = {"boxes": boxes}
    elif graphs:
        requested["graph"] = {}
    return requested


def extractors_to_run(
    requested: ExtractorOptions, earlier: RerankerOrigins, out: Path, supplied: Iterable[str] = ()
) -> ExtractorOptions:
    """The `requested` extractors, plus the `earlier` ones, so that the store or index at `out` keeps its arrays.

    `supplied` names the arrays that a source store already has. They are copied instead of extracted, unless the
    request has options for them.
    """
    supplied = set(supplied)
    chosen = {name: options for name, options in requested.items() if options or name not in supplied}
    for name, origin in earlier.items():
        if name in requested or name in supplied:
            continue
        if name == "graph" and origin["boxes"]:
            raise TernError(
                f"{out} has graphs from {origin['boxes']}. Give `boxes` again, or `graphs=True` for the detector."
            )
        chosen[name] = {}
    return chosen


def models_to_fetch(origins: Mapping[str, dict[str, Any] | None], folder: Path) -> dict[str, Weights | None]:
    """The pretrained models that these rerankers' extractors load, each with the weights that its origin records.

    `folder` is the store or index that holds the `origins`. An origin of None stands for new arrays.
    """
    models: dict[str, Weights | None] = {}
    for name, origin in origins.items():
        if name == REGIONS:
            continue
        recorded = recorded_weights(origin or {}, folder)
        models |= {model: recorded.get(model) for model in _extractor_class(name).pretrained_models(origin)}
    return models


class RerankerExtraction:
    """Runs several rerankers' extractors on the same batches of photos. It is falsy if there are none.

    Regions have no extractor. If they are chosen, the model from `encoder` gives them with its encodings.
    """

    def __init__(
        self,
        chosen: ExtractorOptions,
        device: "torch.device",
        collection: Collection | None = None,
        earlier: RerankerOrigins | None = None,
    ) -> None:
        """`collection` holds the images that will be extracted. `earlier` has the origins of any existing arrays,
        with which the new ones will be comparable."""
        self._collection = collection
        self.keeps_regions = REGIONS in chosen
        self._extractors = {
            name: _extractor_class(name)(device, collection, (earlier or {}).get(name), **chosen[name])
            for name in sorted(chosen.keys() - {REGIONS})
        }

    @staticmethod
    def matching(origins: RerankerOrigins, device: "torch.device") -> "RerankerExtraction":
        """An extraction without a collection, for query photos or photos added to an index with these `origins`."""
        return RerankerExtraction({name: {} for name in origins}, device, earlier=origins)

    def __bool__(self) -> bool:
        return bool(self._extractors)

    @property
    def origins(self) -> RerankerOrigins:
        origins = {name: extractor.origin for name, extractor in self._extractors.items()}
        if self.keeps_regions:
            origins[REGIONS] = {}
        return origins

    def encoder(self, model: "DualEncoder") -> "DualEncoder":
        """The model to encode the same images with."""
        return model.with_regions() if self.keeps_regions else model

    @property
    def backbones(self) -> list["ImageBackbone"]:
        """The networks for which each photo must be preprocessed."""
        return [backbone for extractor in self._extractors.values() for backbone in extractor.backbones]

    def fingerprint(self, image: CaptionedImage) -> str:
        """A hash, in twelve hex digits, of every input to the image's arrays except its photo."""
        inputs = b"".join(extractor.fingerprint(image) for extractor in self._extractors.values())
        if self.keeps_regions:
            inputs += REGIONS.encode()
        return hashlib.sha256(inputs).hexdigest()[:12]

    def stamp(self, image: CaptionedImage) -> str:
        """The photo's stamp followed by the `fingerprint`. When it changes, the image's arrays are out of date."""
        assert self._collection is not None
        return f"{photo_stamp(self._collection, image)} {self.fingerprint(image)}"

    def extract(self, photos: "Photos", images: Sequence[CaptionedImage] | None = None) -> RerankerData:
        """The arrays of a batch of photos. `images` are their records in the collection, if there is one."""
        return RerankerData({name: extractor.extract(photos, images) for name, extractor in self._extractors.items()})


def _arrays_name(reranker: str) -> str:
    return REGIONS if load_reranker(reranker).needs_regions else _extractor_class(reranker).name


def _extractor_class(reranker: str) -> type[ArrayExtractor]:
    extractor = load_reranker(reranker).extractor
    if extractor is None:
        raise TernError(f"The reranker {reranker} keeps nothing of a photo, so it need not be named here.")
    return extractor
