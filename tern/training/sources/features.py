"""Chooses the pretrained model that a run is built on: a store's extractor, an earlier run's, or `model.pretrained`."""

from collections.abc import Sequence

import torch

from tern.backbones.halves import load_backbone
from tern.backbones.pretrained import DEFAULT_MODEL, canonical_name
from tern.backbones.weights import identify
from tern.data.joined import check_same_features
from tern.data.store import FeatureSpec, Store
from tern.errors import TernError
from tern.training.settings import TrainSettings
from tern.training.starting_run import continued_run, starting_run


def features_for(settings: TrainSettings, stores: Sequence[Store] = ()) -> FeatureSpec:
    """What the image backbone gives. Refuses a `model.pretrained` that a store or `init_from` contradicts."""
    check_same_features(stores)
    start = starting_run(settings.init_from, settings.out)
    if start:
        _check_pretrained(settings, start.features, f"{settings.init_from} was built on")
    if stores:
        _check_pretrained(settings, stores[0].spec, f"{stores[0].folder} holds")
        return stores[0].spec
    run = start or continued_run(settings.out)  # a resumed run refuses a changed setting later, with any others
    if run:
        return run.features
    name = canonical_name(settings.pretrained or DEFAULT_MODEL)
    backbone = load_backbone(name, torch.device("cpu"))
    backbone.check()
    return FeatureSpec(
        extractor=name,
        width=backbone.width,
        has_boxes=backbone.has_boxes,
        has_whole=backbone.has_whole,
        weights=identify(name),
    )


def _check_pretrained(settings: TrainSettings, features: FeatureSpec, holder: str) -> None:
    if settings.pretrained is None:
        return
    name = canonical_name(settings.pretrained)
    if name == features.extractor or (features.weights and identify(name).sha256 == features.weights.sha256):
        return
    raise TernError(
        f"model.pretrained is {settings.pretrained}, but {holder} {features}. Leave it out, or train from the "
        "captions and photos alone."
    )
