"""Shows how much of a model's accuracy on contrast items needs no photo.

Usage: python benchmarks/text_only.py ITEMS PHOTOS MODEL [MODEL ...]

A caption's text-only score is its mean score with all the items' photos. A model that has only learnt what made-up
sentences look like does well by that score, and badly once it is subtracted. Each figure is the mean over the kinds.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from measure import print_table

from tern.data.contrast_items import ContrastItem, open_items
from tern.data.layout import Overrides
from tern.evaluation.contrast.accuracy import Accuracies
from tern.evaluation.contrast.items import ItemScores
from tern.evaluation.models.checkpoint import CheckpointModel
from tern.models.inference import CaptionScores
from tern.models.saving import load_model


def accuracy(items: Sequence[ContrastItem], scores: np.ndarray, texts: list[str], image_ids: list[str]) -> float:
    """`scores` is [texts, images]."""
    rows = {text: row for row, text in enumerate(texts)}
    columns = {image_id: column for column, image_id in enumerate(image_ids)}
    is_right = []
    for item in items:
        of_photo = scores[:, columns[item.image_id]]
        right = [of_photo[rows[text]] for text in item.right]
        wrong = [of_photo[rows[text]] for text in item.wrong]
        is_right.append(ItemScores(right, wrong).rank == 1)
    photos = np.array([columns[item.image_id] for item in items])
    return Accuracies([item.kind for item in items], photos, np.array(is_right)).metrics()["contrast/mean"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("items", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    arguments = parser.parse_args()
    images, listed = open_items(arguments.items, Overrides(images=arguments.photos), None)
    items = [item for item in listed if item.is_complete]
    texts = sorted({text for item in items for text in (*item.right, *item.wrong)})

    table = []
    for path in arguments.models:
        # As in `tern evaluate`, whose cache of the frozen blocks' output this then reads.
        model = CheckpointModel(path, load_model(path, torch.device("cpu")), images).model
        scores = CaptionScores(model, images.collection, texts).start(images).held().values
        text_only = np.broadcast_to(scores.mean(1, keepdims=True), scores.shape)
        figures = [
            accuracy(items, each, texts, images.collection.image_ids)
            for each in (scores, text_only, scores - text_only)
        ]
        table.append([path.name, *(f"{figure:.1f}" for figure in figures)])
    print_table(["model", "whole score", "text-only score", "whole less text-only"], table)


if __name__ == "__main__":
    main()
