"""What Attribute-Graphs add to SigLIP 2 from image to image.

Usage: python benchmarks/graph_quality.py STORE RATINGS.csv [--true STORE]

The stores are made by `tern prepare --graphs`, and by `--boxes` for `--true`. Each weight is cross-validated: it is
chosen on four fifths of the query images and applied to the other fifth.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from measure import print_table
from scipy.stats import spearmanr

from tern.data.collection import Collection
from tern.data.store import Store
from tern.evaluation.image_to_image import ImageGroundTruth, image_relevance
from tern.evaluation.judgements import read_pairs
from tern.evaluation.relevance import relevance
from tern.evaluation.reranking import IMAGE_WEIGHTS, RerankerEvaluator, top_candidates
from tern.models.dual_encoder import DualEncoder
from tern.models.inference import score_images
from tern.models.saving import load_model
from tern.rerank.base import RerankContext
from tern.rerank.graph.nodes import Graphs
from tern.rerank.graph.reranker import GraphReranker
from tern.rerank.graph.settings import ABLATIONS
from tern.rerank.reranking import load_reranker

FOLDS = 5
IMAGE_WEIGHT = GraphReranker.default_image_weight


def evaluator(store: Store, **settings: object) -> RerankerEvaluator:
    """Reranks by the store's graphs, which need no model."""

    def context_of(collection: Collection) -> RerankContext:
        arrays = store.reranker_data.arrays["graph"][store.rows(collection.images)]
        return RerankContext(size=len(collection), arrays=arrays, image_ids=None, encode_images=None, encode_texts=None)

    return RerankerEvaluator("graph", load_reranker("graph", settings), {}, context_of)


def cross_validated(
    at: Callable[[float], np.ndarray],
    weights: Sequence[float],
    images: np.ndarray,
    merit: Callable[[np.ndarray, np.ndarray], float],
) -> np.ndarray:
    """Each query's weight, [queries]. `images` holds each query's image; `merit` gets scores and a mask of queries."""
    folds = images % FOLDS
    return np.array([max(weights, key=lambda w: merit(at(w), folds != fold)) for fold in range(FOLDS)])[folds]


def images(store: Store, model: DualEncoder, ratings: Path, true: Path | None) -> None:
    collection = store.collection
    rouge, rated = image_relevance(relevance("rouge_l", collection).matrix, collection), read_pairs(ratings, collection)
    task = ImageGroundTruth(relevances={"rouge_l": rouge}, judgements=None, ratings=rated, depth=25, gain="exponential")
    cosines = score_images(model, store, collection)
    stored = Graphs(store.reranker_data.arrays["graph"])
    candidates = np.arange(len(cosines))[:, None], np.stack(list(map(top_candidates, cosines)))

    def cells(scores: np.ndarray, pair_scores: np.ndarray | None = None) -> list[str]:
        ndcg, spearman = task.statistics(scores, pair_scores).values()
        return [
            "{:.3f} ({:.2f} to {:.2f})".format(spearman.value, *np.percentile(spearman.samples(), [2.5, 97.5])),
            f"{ndcg.value:.4f}",
        ]

    def blended(graphs: np.ndarray, weight: float | np.ndarray = IMAGE_WEIGHT) -> list[str]:
        # Pairs from all folds are ranked together, so each weight's scores are first put on one scale, without labels.
        pair_scores = np.empty_like(cosines)
        for chosen in np.unique(weight):
            blend, queries = cosines + chosen * graphs, np.broadcast_to(weight, (len(cosines), 1))[:, 0] == chosen
            on_pairs = blend[rated.queries, rated.images]
            pair_scores[queries] = (blend[queries] - on_pairs.mean()) / on_pairs.std()
        reranked = cosines.copy()
        reranked[candidates] += weight * graphs[candidates]
        return cells(reranked, pair_scores)

    def correlation(scores: np.ndarray, queries: np.ndarray) -> float:
        is_asked = queries[rated.queries]
        return spearmanr(scores[rated.queries, rated.images][is_asked], rated.values[is_asked]).statistic

    classes = np.unique(stored.classes, return_inverse=True)[1]
    holds = np.zeros((len(collection), classes.max() + 1))
    holds[np.repeat(np.arange(len(collection)), stored.counts), classes] = 1
    graphs = evaluator(store).scores_alone(collection)
    weights = cross_validated(lambda w: cosines + w * graphs, IMAGE_WEIGHTS, np.arange(len(collection)), correlation)
    rows = [
        ["count of common classes", *cells(holds @ holds.T)],
        ["SigLIP 2 cosine", *cells(cosines)],
        ["graph alone", *cells(graphs)],
        ["cosine + 0.4 x graph", *blended(graphs, 0.4)],
        [f"cosine + {IMAGE_WEIGHT} x graph", *blended(graphs)],
        [f"cosine + w x graph, w = {weights[:FOLDS].tolist()} by fold", *blended(graphs, weights[:, None])],
    ]
    print_table(["ranking", "Spearman", "nDCG@25"], rows)
    variants = {f"without {part}": evaluator(store, without=[part]) for part in ABLATIONS}
    variants |= {"true boxes": evaluator(Store(true))} if true else {}
    rows = []
    for name, variant in variants.items():
        scores = variant.scores_alone(collection)
        rows.append([name, *cells(scores), *blended(scores)])
    print_table(["graph", "alone: Spearman", "nDCG@25", "blended: Spearman", "nDCG@25"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("ratings", type=Path)
    parser.add_argument("--true", type=Path)
    arguments = parser.parse_args()
    store = Store(arguments.store)
    model = load_model(Path(store.spec.extractor), torch.device("cpu"))
    images(store, model, arguments.ratings, arguments.true)


if __name__ == "__main__":
    main()
