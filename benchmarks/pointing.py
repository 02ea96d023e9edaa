"""How often the phrase "a CLASS" points into a true box of that class, beside two simpler ways to point.

Usage: python benchmarks/pointing.py FOLDER [--model siglip2] [--photos N]

FOLDER has COCO's captions.json, instances.json and images/. A class counts once for each photo in which one of its
objects covers 2%. A phrase points at the centre of its box, and one without a box misses. Intervals are 95%, from
resampling the photos.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from measure import print_table

from tern.data.collection import Collection
from tern.data.image_set import ImageSet
from tern.data.layout import Overrides
from tern.data.sources import open_images
from tern.evaluation.models.checkpoint import CheckpointModel
from tern.models.saving import load_model
from tern.rerank.base import RerankContext, RerankQuery
from tern.rerank.graph.true_boxes import read_true_boxes
from tern.rerank.reranking import load_reranker
from tern.rerank.text.phrase_matching import PhraseMatches

LEAST_AREA = 0.02
RESAMPLES = 10_000
WAYS = ("the phrase's box", "its best window", "the photo's centre")


def context_of(checkpoint: Path, images: ImageSet, collection: Collection) -> RerankContext:
    """As an evaluation makes it, so the photos are read through the same disk cache."""
    model = CheckpointModel(checkpoint, load_model(checkpoint, torch.device("cpu")).with_regions(), images)
    encodings = model.encode_images(collection)
    return RerankContext(
        size=len(collection),
        arrays=None,
        image_ids=lambda rows: [collection.images[row].id for row in rows],
        encode_images=lambda rows: encodings[rows],
        encode_texts=model.encode_texts,
        has_regions=True,
        has_windows=model.is_clip_like,
        model_identity=f"{model.origin['sha256']} {model.origin.get('dimensions')}",
    )


def points_into(box: np.ndarray | list[float] | None, true_boxes: np.ndarray) -> bool:
    """Whether the box's centre lies in any of the [objects, 4]."""
    if box is None:
        return False
    centre = np.reshape(box, (2, 2)).mean(0)
    return bool(((true_boxes[:, :2] <= centre) & (centre <= true_boxes[:, 2:])).all(1).any())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", type=Path, default=Path("siglip2"))
    parser.add_argument("--photos", type=int, help="only so many of the first")
    arguments = parser.parse_args()
    images = open_images(arguments.folder / "captions.json", Overrides(), None)
    collection = images.collection.head(arguments.photos or len(images.collection))
    objects_by_id = read_true_boxes(arguments.folder / "instances.json", collection)
    context = context_of(arguments.model, images, collection)
    reranker = load_reranker("phrases")
    classes = sorted({str(name) for objects in objects_by_id.values() for name in objects.classes})
    queries = reranker.encode_queries([RerankQuery(text=f"a {name}") for name in classes], context)
    query_of = dict(zip(classes, queries, strict=True))

    counts = np.zeros(len(collection))  # of each photo's classes
    boxed = 0
    hits = np.zeros((len(collection), len(WAYS)))
    for row, image in enumerate(collection.images):
        names, boxes = objects_by_id[image.id]
        is_large = (boxes[:, 2:] - boxes[:, :2]).prod(1) >= LEAST_AREA
        rows = np.array([row])
        for name in np.unique(names[is_large]):
            query = query_of[name]
            phrases = reranker.score(query, rows, np.zeros(1), context).reasons(0)["phrases"]
            box = phrases[0]["box"] if phrases else None
            best_window = PhraseMatches(query.encoding, context.encode_images(rows)).boxes(0, None)[0]
            hits[row] += [points_into(each, boxes[names == name]) for each in (box, best_window, [0, 0, 1, 1])]
            counts[row] += 1
            boxed += box is not None

    draws = np.random.default_rng(0).multinomial(len(counts), np.full(len(counts), 1 / len(counts)), RESAMPLES)
    resampled = 100 * (draws @ hits) / (draws @ counts)[:, None]  # [resamples, ways]
    percentages = 100 * hits.sum(0) / counts.sum()

    def with_interval(value: float, samples: np.ndarray) -> str:
        low, high = np.nanpercentile(samples, [2.5, 97.5])
        return f"{value:.1f} ({low:.1f} to {high:.1f})"

    table = []
    for column, way in enumerate(WAYS):
        lead = with_interval(percentages[0] - percentages[column], resampled[:, 0] - resampled[:, column])
        table.append([way, with_interval(percentages[column], resampled[:, column]), lead if column else ""])
    print(f"{counts.sum():.0f} classes over {len(collection)} photos. {100 * boxed / counts.sum():.1f}% get a box.\n")
    print_table(["points at the centre of", "in a true box, %", "the phrase's box leads by"], table)


if __name__ == "__main__":
    main()
