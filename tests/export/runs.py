"""Runs with random weights, which take no training, and data for them."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from tern.data.captions import read_captions
from tern.data.scenes import draw_scenes
from tern.data.store import Store
from tern.data.store_writer import write_store
from tern.models.architecture import build_model
from tern.models.inference import encode_collection
from tern.models.saving import describe_model, save_weights
from tern.models.settings import HEADS
from tern.preparation import PhotoSource
from tests.support import ArraySource, toy_data


def save_run(folder, model):
    folder.mkdir(parents=True)
    describe_model(folder, model, {})
    save_weights(folder, model)
    return folder


def store_with_copies(folder, splits):
    """Every third image also has the first one's first caption."""
    collection, regions = toy_data(splits)
    copy = collection.images[0].captions[0]
    images = (
        replace(image, captions=(*image.captions[1:], copy)) if place % 3 == 1 else image
        for place, image in enumerate(collection.images)
    )
    write_store(replace(collection, images=tuple(images)), ArraySource(regions), folder)
    return Store(folder)


def scene_store(folder, siglip, count):
    """The second image has the first one's captions."""
    draw_scenes(folder / "scenes", {"test": count})
    collection = read_captions(folder / "scenes")
    first, second, *others = collection.images
    collection = replace(collection, images=(first, replace(second, captions=first.captions), *others))
    write_store(collection, PhotoSource(collection, str(siglip), torch.device("cpu")), folder / "store")
    return Store(folder / "store")


def fused_model(store):
    """As `experiment=siglip2` makes it, with heads that have moved, and words of different weights."""
    settings = {"pooling": "fused", "word_weight": 0.5, "hubness": 0.5, "neighbours": 2, "remembered": 20}
    model = build_model({"_target_": HEADS, "unfrozen_layers": 0} | settings, store.spec).eval()
    random = np.random.default_rng(0)
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if not weight.any()):
            weight += torch.from_numpy(random.normal(0, 0.003, weight.shape))
    model.calibrate(store.collection, partial(encode_collection, model, store))
    return model
